"""Test helpers that open a log, read its cells and tokens, and fit and encode fields."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dlfm_jax.data import Categories, ColumnRoles, EncodedChunk, SourceOptions, encode_chunk, open_log
from dlfm_jax.data.fields.counting import Histogram
from dlfm_jax.data.fields.fitters import CategoryFitter, NumberFitter


def write_and_open_log(directory, content, name="log.csv", **source_options):
    """Write the text or bytes `content` to the file `name` in `directory`, and open it."""
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_log(path, SourceOptions(**{"expected_columns": ("label",), "records": "valid", **source_options}))


def make_chunk(columns):
    """Return the dict `columns` as one chunk."""
    [chunk] = open_log(columns).read_chunks()
    return chunk


def read_cells(log, name):
    """Return each row's canonical text in the column `name`."""
    return [cell for chunk in log.read_chunks() for cell in chunk.get_column(name).to_arrow().to_pylist()]


def read_tokens(log, name):
    """Return each row's (name, value) pairs in the field `name`."""
    rows = []
    for chunk in log.read_chunks():
        names, offsets, values = chunk.get_tokens(name)
        if values is None:
            values = np.ones(len(names.codes))
        if offsets is None:
            offsets = np.arange(len(chunk) + 1)
        pairs = list(zip(names.to_arrow().to_pylist(), values, strict=True))
        rows += [pairs[offsets[row] : offsets[row + 1]] for row in range(len(chunk))]
    return rows


def fit_field(fitter, column):
    """Return the field that `fitter` builds from `column`, which is named x."""
    for chunk in open_log({"x": column}).read_chunks():
        fitter.add_chunk(chunk)
    return fitter.build_field().field


def fit_categories(column, separator=None, min_count=1, hash_bits=None, *, weighted=False):
    """Fit a categorical field named x to `column`."""
    empty_field = Categories.create_empty("x", separator, hash_bits)
    if weighted:
        return fit_field(CategoryFitter(replace(empty_field, unit=1.0), min_count, Histogram()), column)
    return fit_field(CategoryFitter(empty_field, min_count), column)


def fit_numeric(column, create_field):
    """Fit a numeric field named x to `column`. `create_field` builds it from its name and histogram."""
    return fit_field(NumberFitter("x", create_field), column)


def encode_columns(fields, columns, negative_rate=1.0, **roles):
    """Encode the dict `columns` with `fields`, as one chunk."""
    tables = [encode_chunk(fields, chunk, ColumnRoles(**roles)) for chunk in open_log(columns).read_chunks()]
    return EncodedChunk(pa.concat_tables(tables), negative_rate)
