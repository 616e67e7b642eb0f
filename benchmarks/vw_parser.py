"""A seeded property-based test of the Vowpal Wabbit reader against that program's own parser.

python benchmarks/vw_parser.py [--examples 2000]

It needs the extra `benchmarks`. Vowpal Wabbit runs with `--hash all`, because the reader treats every name as text.
"""

import argparse
import math
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import mmh3
import vowpalwabbit
from hypothesis import given, settings
from hypothesis import strategies as st

from dlfm_jax import DlfmError
from dlfm_jax.data import open_log

from tables import print_table

_HASH_BITS = 30
_VW_ARGUMENTS = f"--quiet --strict_parse --hash all --noconstant --sgd --sparse_weights -b {_HASH_BITS}"
_MAX_LABEL = 3e38
"""Vowpal Wabbit represents a missing label as the largest float32."""

_EXTENSIONS = {
    "Text that starts like an exponent, NaN or infinity": r"(?i):[+-]?(\.?e-?\d*(\s|$)|nan|inf)",
    "A scale on the default namespace, or at the end of a line": r"\|:|\|[^ \t|]*:[^ \t|]*$",
    "An exponent of three or more digits": r"(?i)[\d.]e[+-]?\d{3}",
}
"""Patterns for the lines that the reader accepts, although Vowpal Wabbit rejects them or loses part of them."""
_LOST_HEADER_PATTERN = r"[^|]*\t|\s*[^|\s]+$"
"""Vowpal Wabbit finds no label before a tab or alone on a line. The reader does, and must find the same features."""


class Record(NamedTuple):
    """A parsed line.

    Attributes:
        label: The label, or None.
        weight: The row weight.
        tag: The tag, which may be empty.
        features: The sum of the values for each of Vowpal Wabbit's feature indices.
    """

    label: float | None
    weight: float
    tag: str
    features: dict[int, float]


def _join_words(words: st.SearchStrategy[str], max_size: int) -> st.SearchStrategy[str]:
    """Return a strategy for up to `max_size` of `words`, each preceded by whitespace."""
    spaced_words = st.builds(str.__add__, st.sampled_from([" ", " ", "  ", "\t"]), words)
    return st.lists(spaced_words, max_size=max_size).map("".join)


_NAMES = st.sampled_from(["a", "b", "A", "0", "1", "007", "é", "a=b", "#", "'", "%", "a\vb", "label", "x" * 40])
_NUMBERS = st.one_of(
    st.sampled_from(["1", "0", "-1", "+2", ".5", "5.", "-0", "1e3", "2.5E-2", "1e+2"]),
    st.decimals(-100, 100, places=4).map(str),
)
_TEXTS = st.sampled_from(["paris", "é", "b:c", "b:1", "NA", "-x", ".com", "s62", "ok", ":"])
_FEATURES = st.one_of(
    _NAMES,
    st.builds("{}:{}".format, _NAMES | st.just(""), _NUMBERS),
    st.builds("{}:{} ".format, _NAMES | st.just(""), _TEXTS),
)
_NAMESPACES = st.builds(
    "|{}{}".format, st.just("") | _NAMES | st.builds("{}:{} ".format, _NAMES, _NUMBERS), _join_words(_FEATURES, 8)
)
_HEADERS = st.builds(
    str.__add__,
    st.sampled_from(["", " ", "1 ", "-1 ", "0  ", " +1 ", "1.0 2 ", "-1 .5 ", "1 0 ", "1 2 0 ", "-1 1e1 -0.0 "]),
    st.sampled_from(["", "row7", "7", "'row7", "'7 ", "'", "''a ", "a:b", "é"]),
)
_VALID_LINES = st.builds(str.__add__, _HEADERS, st.lists(_NAMESPACES, min_size=1, max_size=4).map("".join))
_FRAGMENTS = st.sampled_from([*"   ||::'\t0125-+.eax#,é", "nan", "inf", "0x1", " |a ", "1 "])


@st.composite
def _draw_edited_line(draw: st.DrawFn) -> str:
    """Draw a valid line in which one span is replaced by arbitrary fragments."""
    line = draw(_VALID_LINES)
    start = draw(st.integers(0, len(line)))
    end = start + draw(st.sampled_from([0, 1, 3, len(line)]))
    return line[:start] + "".join(draw(st.lists(_FRAGMENTS, max_size=6))) + line[end:]


def parse_with_vw(workspace: vowpalwabbit.Workspace, line: str) -> Record | None:
    """Parse a line with Vowpal Wabbit.

    Args:
        workspace: A workspace with `_VW_ARGUMENTS`.
        line: The line, without its line feed.

    Returns:
        The record, or None if the line is malformed or has a base prediction other than 0.
    """
    try:
        example = vowpalwabbit.Example(workspace, line)
    except RuntimeError:
        return None
    features: dict[int, float] = defaultdict(float)
    for index, value in example.iter_features():
        features[index % (1 << _HASH_BITS)] += value
    label = example.get_simplelabel_label()
    record = Record(
        label if label < _MAX_LABEL else None, example.get_simplelabel_weight(), example.get_tag(), features
    )
    return None if example.get_simplelabel_initial() else record


def parse_with_reader(path: Path, lines: list[str]) -> list[Record]:
    """Parse lines with the reader.

    Args:
        path: The `.vw` file to write them to.
        lines: The lines, without their line feeds.

    Returns:
        Their records.

    Raises:
        DlfmError: The reader rejects a line.
    """
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    records = []
    for chunk in open_log(path).read_chunks():
        for row in chunk.table.to_pylist():
            label = row.pop("label")
            header = float(label) if label else None, float(row.pop("weight", 1)), row.pop("tag", "")
            features: dict[int, float] = defaultdict(float)
            for field, cell in row.items():
                tokens = cell if isinstance(cell, list) else [cell]
                values = dict(
                    (token["name"], token["value"]) if isinstance(token, dict) else (token, 1) for token in tokens
                )
                assert len(values) == len(tokens), f"{field} has a repeated name: {tokens}"
                for name, value in values.items():
                    features[_compute_vw_index(field, name)] += value
            records.append(Record(*header, features))
    return records


def _compute_vw_index(field: str, name: str) -> int:
    """Return Vowpal Wabbit's index for the reader's token `name` in `field`."""
    index = mmh3.hash(field.removeprefix("|"), signed=False)
    if re.fullmatch(r":\d+", name):
        index += int(name[1:]) - 1
    else:
        for part in name.split(":", 1):
            index = mmh3.hash(part, index, signed=False)
    return index % (1 << _HASH_BITS)


def _are_records_equal(actual: Record, expected: Record | None) -> bool:
    """Compare `actual` with `expected`, up to float32 rounding. An absent feature has the value 0."""
    if expected is None or actual.tag != expected.tag or (actual.label is None) != (expected.label is None):
        return False
    pairs = [(actual.label or 0, expected.label or 0), (actual.weight, expected.weight)]
    pairs += [
        (actual.features.get(key, 0), expected.features.get(key, 0)) for key in actual.features | expected.features
    ]
    return all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-4) for pair in pairs)


def _find_extensions(line: str) -> list[str]:
    """Return the names of the `_EXTENSIONS` that `line` uses."""
    return [name for name, pattern in _EXTENSIONS.items() if re.search(pattern, line)]


def check_valid_lines(workspace: vowpalwabbit.Workspace, path: Path, lines: list[str]) -> list[str]:
    """Assert that both parsers give the same records for a file of valid lines.

    Args:
        workspace: A workspace with `_VW_ARGUMENTS`.
        path: A temporary `.vw` file.
        lines: The lines.

    Returns:
        The outcome for each line.
    """
    for line, actual in zip(lines, parse_with_reader(path, lines), strict=True):
        expected = parse_with_vw(workspace, line)
        assert _are_records_equal(actual, expected), (line, actual, expected)
    return ["Valid line: equal"] * len(lines)


def check_edited_line(workspace: vowpalwabbit.Workspace, path: Path, line: str) -> list[str]:
    """Assert that the reader equals Vowpal Wabbit on a line, rejects it, or reads it as one of `_EXTENSIONS`.

    Args:
        workspace: A workspace with `_VW_ARGUMENTS`.
        path: A temporary `.vw` file.
        line: Any line.

    Returns:
        Its outcome, or an empty list if it is blank.
    """
    if not line.strip():
        return []
    expected = parse_with_vw(workspace, line)
    try:
        [actual] = parse_with_reader(path, [line])
    except DlfmError as error:
        if not str(error).startswith(f"{path}, line 1: "):
            raise
        return [f"Edited line: rejected by {'both' if expected is None else 'the reader'}"]
    if _are_records_equal(actual, expected):
        return ["Edited line: equal"]
    if expected and expected.label is None and re.match(_LOST_HEADER_PATTERN, line):
        assert _are_records_equal(expected._replace(features=actual.features), expected) or _find_extensions(line), line
        return ["Edited line: extension. A header before a tab, or a label alone on its line"]
    extensions = _find_extensions(line)
    assert extensions, (line, actual, expected)
    return [f"Edited line: extension. {extensions[0]}"]


def main() -> None:
    """Check both properties, and print the number of lines with each outcome."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=2000, help="the number of examples for each property")
    seeded = settings(max_examples=parser.parse_args().examples, derandomize=True, database=None, deadline=None)
    workspace = vowpalwabbit.Workspace(_VW_ARGUMENTS)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.vw")

        @seeded
        @given(st.lists(_VALID_LINES, min_size=1, max_size=4))
        def test_valid_lines(lines: list[str]) -> None:
            outcomes.update(check_valid_lines(workspace, path, lines))

        @seeded
        @given(_draw_edited_line())
        def test_edited_line(line: str) -> None:
            outcomes.update(check_edited_line(workspace, path, line))

        test_valid_lines()
        test_edited_line()
    rows = [[outcome, f"{count:,}"] for outcome, count in sorted(outcomes.items())]
    print_table(f"Against the parser of Vowpal Wabbit {vowpalwabbit.__version__}", ["Outcome", "Lines"], rows)


if __name__ == "__main__":
    main()
