"""The spellings that programs use for a missing value and for a boolean.

A vocabulary stores the spelling that training had, and the others find its id. A name that is itself in the vocabulary
always keeps its own id.
"""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

NULL_NAMES = ("", "NULL", "null", "Null", "\\N", "NaN", "nan", "NAN", "<NA>", "NaT", "#N/A")
"""These always mean a missing value."""
MISSING_NAMES = (*NULL_NAMES, "NA", "N/A", "n/a", "None")
"""The additional names can be real values, so they stay distinct from an empty cell if training has both."""
BOOLEAN_SYNONYMS = (("true", "1"), ("false", "0"))
SYNONYM_NAMES = (*MISSING_NAMES, *(name for names in BOOLEAN_SYNONYMS for name in names))


def map_synonyms(ids_by_name: Mapping[str, int], vocabulary: pa.Array) -> dict[str, int]:
    """Give each spelling that a vocabulary lacks the id of a synonym.

    Args:
        ids_by_name: The id of each of `SYNONYM_NAMES` that the vocabulary has.
        vocabulary: Its names or hashes.

    Returns:
        The ids of the other names that have a synonym. Booleans have one only if the vocabulary has no other values.
    """
    missing_names = [name for name in MISSING_NAMES if name in ids_by_name]
    if "NA" in missing_names and has_region_codes(vocabulary):
        missing_names.remove("NA")
    synonym_ids = dict.fromkeys(MISSING_NAMES, ids_by_name[missing_names[0]]) if missing_names else {}
    if len(ids_by_name) >= len(vocabulary):
        for names in BOOLEAN_SYNONYMS:
            for name in filter(ids_by_name.__contains__, names):
                synonym_ids |= dict.fromkeys(names, ids_by_name[name])
    return {name: synonym_id for name, synonym_id in synonym_ids.items() if name not in ids_by_name}


def list_redundant_names(ids_by_name: Mapping[str, int], vocabulary: pa.Array, old_size: int) -> list[str]:
    """Find the new names in a vocabulary that should share the id of an earlier synonym.

    Args:
        ids_by_name: The id of each of `SYNONYM_NAMES` that the vocabulary has.
        vocabulary: Its names.
        old_size: The first new id. Lower ids have trained weights.

    Returns:
        The names to remove.
    """
    old_ids = {name: name_id for name, name_id in ids_by_name.items() if name_id < old_size}
    old_synonyms = map_synonyms(old_ids, vocabulary[: old_size - 1])
    is_boolean = len(ids_by_name) >= len(vocabulary)
    missing_names = list_missing_names(vocabulary)
    redundant_names = [
        name
        for name in old_synonyms
        if name in ids_by_name and (name in missing_names or (is_boolean and name not in MISSING_NAMES))
    ]
    for synonyms in (NULL_NAMES, *(BOOLEAN_SYNONYMS if is_boolean else ())):
        names = sorted(filter(ids_by_name.__contains__, synonyms), key=ids_by_name.__getitem__)
        redundant_names += [name for name in names[1:] if name not in old_ids]
    return redundant_names


def list_missing_names(vocabulary: pa.Array) -> list[str]:
    """List the names that are not added to a field that already has a way to encode a missing value.

    Args:
        vocabulary: The field's names.

    Returns:
        `NULL_NAMES`, and `NA` unless it is a region code.
    """
    return [*NULL_NAMES, *([] if has_region_codes(vocabulary) else ["NA"])]


def has_region_codes(vocabulary: pa.Array) -> bool:
    """Test whether `NA` is likely to mean Namibia or North America.

    Args:
        vocabulary: Names, or hashes, which give no evidence.

    Returns:
        Whether another of the first 1,000 names is two capital letters, or the name of a sales region.
    """
    if pa.types.is_integer(vocabulary.type):
        return False
    names = vocabulary[:1000]
    is_code = pc.match_substring_regex(names, r"^([A-Z]{2}|EMEA|APAC|LATAM)$")
    return bool(pc.any(pc.and_(is_code, pc.not_equal(names, "NA"))).as_py())
