"""Seeded mutation fuzzing of the text parsers: any input is read consistently, or rejected with a `DlfmError`."""

import random
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest

from dlfm_jax import DlfmError
from dlfm_jax.data.formats import text, tokens
from dlfm_jax.data.numbers import read_labels, read_weights
from dlfm_jax.data.times import TimeFormatDetector, read_times

from logs import make_chunk, write_and_open_log

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SAMPLES = {
    "ffm": "1 0:a:1 1:b%20c:0.5%id7\n-1 1:é:1e-3 1:12345678901:2 # note\n\n0 %id8\n0:a:1\n",
    "svm": "# note\n1 qid:3 1:1 20:0.25\n0\n-1 qid:4 7:-2e3 12345678901:1 # note\n",
    "vw": "1 2 0 'r0 |u:2 a a b:0.5 :3 town:paris |é x\n-1 r1| a:1e-3 :x |u\n\n1\n|tag b\n",
    "csv": 'label,x,y\n1,a,"b,""c"""\n0, é ,"d\ne"\n\n1,,0.5\n',
    "tsv": 'Title\nlabel\tx\ty\n1\t15"\t0,5\n0\t"a"\t\n',
    "dat": 'label::x::y\n1::a:b::"c::d"\n0::::é\n',
}
TIME_SAMPLES = [
    "2024-01-31T18:30:00.5+01:00",
    "Wed, Jan 31, 2024 6:30 PM",
    "31/01/2024 23:59",
    "31-Jan-24",
    "20240131T183000Z",
    "24013118",
    "1706725800000",
    "45322.75",
]
FRAGMENTS = [
    *" \t\n\r\v\0:|%#'\",;.-+e019/TZ\x1f\x85\xa0\u2028\ufeffé٣",
    *["\r\n", "nan", "inf", "1e999", "3e38", "1e-999", "0000", "9" * 20, "qid:", "label", "true", "x" * 33, " " * 33],
]


def mutate_text(content, rng):
    """Replace a few spans of `content` by a fragment, by nothing, by another span or by repeats of themselves."""
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        start = rng.randint(0, len(content))
        end = start + rng.choice([0, 0, 1, 1, 2, 8, 64])
        other_start = rng.randint(0, len(content))
        spans = ["", content[other_start : other_start + 8], content[start:end] * rng.choice([2, 40])]
        content = content[:start] + rng.choice(rng.choice([FRAGMENTS, spans])) + content[end:]
    return content


def read_rows(directory, content, name, options, block_size):
    """Return each row's non-empty raw cells as text, or None if the file is rejected."""
    rows = []
    try:
        with patch.object(text, "BLOCK_SIZE", block_size), patch.object(tokens, "MAX_BLOCK_LINES", block_size // 7):
            chunks = list(write_and_open_log(directory, content, name, **options).read_chunks())
    except DlfmError as error:
        assert name in str(error)  # noqa: PT017
        return None
    for chunk in chunks:
        chunk.table.validate(full=True)
        assert "line" in chunk.locate_row(len(chunk) - 1)
        columns = {}
        for column_name in chunk.table.column_names:
            try:
                columns[column_name] = chunk.get_raw_column(column_name).to_arrow().to_pylist()
            except DlfmError:  # A header has this name twice.
                continue
            chunk.get_column(column_name).cells.validate(full=True)
            if chunk.source.has_tokens and column_name not in chunk.source.columns:
                values = chunk.get_tokens(column_name).values
                assert values is None or np.isfinite(values).all()
        with suppress(DlfmError):
            read_labels(chunk, "label")
        with suppress(DlfmError):
            read_weights(chunk, "weight")
        if chunk.source.format == "vw":
            columns.setdefault("weight", ["1"] * len(chunk))
        rows += [{key: cells[row] for key, cells in columns.items() if cells[row]} for row in range(len(chunk))]
    return rows


def check_mutated_file(directory, suffix, seed):
    """Check that the result does not depend on the block size, and return whether the file was accepted."""
    rng = random.Random(seed)
    content = mutate_text(SAMPLES[suffix], rng).encode()
    if rng.random() < 0.05:
        content = content.replace(b"\xa9", b"", 1)  # Truncates a UTF-8 sequence.
    name = rng.choice([f"log.{suffix}"] * 4 + ["log.txt"])
    options = {
        "index_fields": rng.choice([None, "position", {"user": [0, 9], "ad": [10, 10**15]}]),
        "separator": "::" if suffix == "dat" else None,
    }
    rows = read_rows(directory, content, name, options, 1 << 16)
    assert read_rows(directory, content, name, options, rng.choice([7, 33, 100])) == rows, content
    if rows is not None and name in ("log.ffm", "log.svm", "log.vw"):
        lines = content.removeprefix("\ufeff".encode()).splitlines()
        records = lines if suffix == "vw" else [line.partition(b"#")[0] for line in lines]
        assert len(rows) == sum(bool(record.strip()) for record in records), content
    return rows is not None


def check_mutated_times(seed):
    """Check that a detected format reads its column, and return whether the column was accepted."""
    rng = random.Random(seed)
    sample = rng.choice(TIME_SAMPLES)
    cells = [mutate_text(sample, rng), *[sample] * rng.randint(0, 1)]
    chunk = make_chunk({"time": cells})
    detector = TimeFormatDetector("time")
    try:
        detector.add_chunk(chunk)
        time_format = detector.select_format()
    except DlfmError as error:
        assert "column 'time'" in str(error)  # noqa: PT017
        return False
    assert np.isfinite(read_times(chunk, "time", time_format)).all(), cells
    return True


@pytest.mark.parametrize("suffix", SAMPLES)
def test_mutated_file_is_read_or_rejected(tmp_path, suffix):
    assert {check_mutated_file(tmp_path, suffix, seed) for seed in range(40)} == {True, False}


def test_mutated_time_is_read_or_rejected():
    assert {check_mutated_times(seed) for seed in range(60)} == {True, False}


def test_block_of_short_lines_is_split_into_chunks_that_keep_their_line_numbers(tmp_path):
    content = "1 |a x\n" * (2 * tokens.MAX_BLOCK_LINES) + "\n1 |b y\n"
    chunks = list(write_and_open_log(tmp_path, content, "log.vw").read_chunks())
    assert list(map(len, chunks)) == [tokens.MAX_BLOCK_LINES, tokens.MAX_BLOCK_LINES, 1]
    assert chunks[2].locate_row(0).endswith(f"line {2 * tokens.MAX_BLOCK_LINES + 2}")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [("svm", ":\n" * 100_000), ("ffm", "%" + "x" * 200_000), ("vw", "|a t:" + "x" * 200_000 + "|")],
    ids=["three_tokens_in_two_bytes", "long_invalid_id", "long_invalid_text"],
)
def test_invalid_words_do_not_overflow_token_buffers(tmp_path, suffix, content):
    with pytest.raises(DlfmError, match=r"line 1: .* is not"):
        len(write_and_open_log(tmp_path, content + "\n", f"log.{suffix}"))
