"""Reporting a field whose values a model has almost never seen, as after a change in how they are written."""

from collections.abc import Mapping, Sequence

import numpy as np

from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.fields import Categories, Field

_MIN_UNSEEN_FRACTION = 0.9
_MIN_ROWS = 20
"""Fewer rows may well be those of one new user."""
_MAX_QUOTED_LENGTH = 80


def check_unseen_values(fields: Sequence[Field], unseen_fractions: Mapping[str, float], chunk: Chunk) -> list[str]:
    """Find the fields that contributed almost nothing to a log's predictions.

    Args:
        fields: The model's fields.
        unseen_fractions: By field name, the fraction of the log's tokens that used the fallback.
        chunk: Records of the log, which supply the examples.

    Returns:
        A warning for each field whose values are nearly all unseen, with a seen and an unseen value.
    """
    if len(chunk) < _MIN_ROWS:
        return []
    warnings = []
    for field in fields:
        fraction = unseen_fractions[field.name]
        if not (isinstance(field, Categories) and len(field.values) and fraction >= _MIN_UNSEEN_FRACTION):
            continue
        names = field.read_tokens(chunk).names.cells
        unseen_names = names.take(np.flatnonzero(field.find_name_ids(names) == 0)[:2]).to_pylist()
        seen_names = field.values[:2].to_pylist() if field.hash_bits is None else []
        examples = [
            f"{subject} {(example_names[0] or example_names[-1])[:_MAX_QUOTED_LENGTH]!r}"
            for subject, example_names in (("training had", seen_names), ("this data has", unseen_names))
            if example_names
        ]
        clause = f": {', and '.join(examples)}" if examples else ""
        warnings.append(
            f"{fraction:.0%} of the values of the field '{field.name}' are unseen{clause}. "
            "If their format has changed, write them as in training."
        )
    return warnings
