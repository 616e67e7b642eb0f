"""The Avazu preset: a table whose column `hour` has the format YYMMDDHH."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.formats.csv import open_csv
from dlfm_jax.data.source import NumberedTable, Source, SourceOptions
from dlfm_jax.data.times import read_times

COLUMNS = [
    *("id", "hour", "C1", "banner_pos", "site_id", "site_domain", "site_category", "app_id", "app_domain"),
    *("app_category", "device_id", "device_ip", "device_model", "device_type", "device_conn_type"),
    *(f"C{number}" for number in range(14, 22)),
]
"""All columns except the label, `click`."""

_HOUR_OF_DAY_COLUMN = "hour_of_day"
_WEEKDAY_COLUMN = "weekday"
_WEEKDAY_OF_1970_01_01 = 3


def open_avazu(path: Path, options: SourceOptions) -> Source:
    """Open a CSV file with Avazu's columns.

    Args:
        path: The file.
        options: The reader options.

    Returns:
        Its source, for `add_calendar_columns`.

    Raises:
        DlfmError: The file is empty or unreadable.
    """
    return open_csv(path, options._replace(expected_columns=(*options.expected_columns, *COLUMNS)))


def is_avazu(lines: Sequence[str]) -> bool:
    """Test for Avazu's header.

    Args:
        lines: The first lines of a file.

    Returns:
        Whether one of them names all of `COLUMNS`, in any order and letter case.
    """
    expected_names = set(map(str.casefold, COLUMNS))
    return any(expected_names <= set(re.findall(r"\w+", line.casefold())) for line in lines)


def add_calendar_columns(source: Source) -> Source:
    """Derive `hour_of_day` and `weekday`, which is 0 on Mondays, from the column `hour`.

    Args:
        source: A CSV file, a Parquet file or a data frame. If it has either column already, that column is kept.

    Returns:
        A source in the format "avazu".
    """
    added_names = [
        name for name in (_HOUR_OF_DAY_COLUMN, _WEEKDAY_COLUMN) if not source.match_columns(name, source.columns)
    ]

    def read_tables() -> Iterator[NumberedTable]:
        for start, table in source.read_tables():
            chunk = Chunk(source, start, table)
            is_empty = chunk.find_empty_records()
            hours = np.zeros(len(chunk), np.int32)
            if not is_empty.all():
                hours[~is_empty] = read_times(chunk.filter_rows(~is_empty), "hour", "YYMMDDHH") // 3600
            calendar = {_HOUR_OF_DAY_COLUMN: hours % 24, _WEEKDAY_COLUMN: (hours // 24 + _WEEKDAY_OF_1970_01_01) % 7}
            for name in added_names:
                table = table.append_column(name, pa.array(calendar[name], mask=is_empty if is_empty.any() else None))
            yield start, table

    return replace(source, format="avazu", columns=[*source.columns, *added_names], read_tables=read_tables)
