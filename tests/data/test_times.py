"""Parsing times and durations, and detecting the time format."""

from datetime import UTC, date, datetime

import pytest

from dlfm_jax import DlfmError
from dlfm_jax.config import parse_duration
from dlfm_jax.data.times import TimeFormatDetector, read_times

from logs import make_chunk

EXAMPLE_TIME = datetime(2024, 1, 31, 18, 30, tzinfo=UTC)


def parse_times(*cells, time_format=None):
    """Parse `cells` as one column. Without `time_format`, detect it from one chunk for each cell."""
    if time_format is None:
        detector = TimeFormatDetector("t")
        for cell in cells:
            detector.add_chunk(make_chunk({"t": [cell]}))
        time_format = detector.select_format()
    return read_times(make_chunk({"t": list(cells)}), "t", time_format).tolist()


@pytest.mark.parametrize(
    "cell",
    [
        *(1_706_725_800 * unit for unit in (1, 1.0, 10**3, 10**6, 10**9)),
        "2024-01-31 18:30",
        "2024-01-31T18:30:00.000Z",
        "2024-01-31 18:30:00 UTC",
        "2024-02-01T00:00:00+05:30",
        "2024-01-31 10:30:00-0800",
        "2024/01/31 18:30",
        "2024/1/31 6:30:00 PM",
        "20240131T183000Z",
        202401311830,
        20240131183000,
        "31.01.2024 18:30",
        "31/01/2024 18:30:00",
        "1/31/2024 6:30 pm",
        "1/31/24 18:30",
        "31-Jan-24 18:30",
        "31/Jan/2024:18:30:00 +0000",
        "January 31st, 2024 at 6:30\u202fPM",
        "Wed, 31 Jan 2024 19:30:00 GMT+0100",
        EXAMPLE_TIME,
        EXAMPLE_TIME.replace(tzinfo=None),
    ],
)
def test_time_notations_give_same_timestamp(cell):
    assert parse_times(cell) == [EXAMPLE_TIME.timestamp()]


def test_date_is_midnight_and_small_numbers_are_seconds():
    assert parse_times(date(2024, 1, 1)) == parse_times("2024-01-01") == [1_704_067_200]
    assert parse_times(0, 90) == [0, 90]
    assert parse_times(1_701_040_000) == [1_701_040_000]


@pytest.mark.parametrize(
    "cell", ["", "soon", "2024-02-30", "13/13/2024", "Jam 3 2024", "2024-01-31 13:00 pm", "2024-01-31 25:00", "inf"]
)
def test_invalid_time_is_reported_with_its_row(cell):
    with pytest.raises(DlfmError, match=r"row 1, column 't'.* is not a time"):
        parse_times("2024-01-01", cell)


def make_timestamp(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def test_digit_date_is_not_read_as_seconds():
    assert parse_times(20240131, 20240201) == [make_timestamp(2024, 1, 31), make_timestamp(2024, 2, 1)]
    assert parse_times(14102100, 14102123) == [make_timestamp(2014, 10, 21), make_timestamp(2014, 10, 21, 23)]
    assert parse_times(2024013118) == [make_timestamp(2024, 1, 31, 18)]
    assert parse_times(20240131, 20240199) == [20240131, 20240199]


def test_12_am_is_midnight_and_12_pm_is_noon():
    assert parse_times("1/31/2024 12:00 AM", "1/31/2024 12:00 PM") == [
        make_timestamp(2024, 1, 31),
        make_timestamp(2024, 1, 31, 12),
    ]


def test_later_date_determines_day_and_month_order():
    assert parse_times("01/02/2024", "13/02/2024") == [make_timestamp(2024, 2, 1), make_timestamp(2024, 2, 13)]
    assert parse_times("01/02/2024", "01/13/2024") == [make_timestamp(2024, 1, 2), make_timestamp(2024, 1, 13)]
    with pytest.raises(DlfmError, match="not in the form of the others"):
        parse_times("13/02/2024", "02/13/2024")


@pytest.mark.parametrize(
    ("cell", "formats", "expected"),
    [
        ("01/02/2024", ["day_first", "month_first"], [(2024, 2, 1), (2024, 1, 2)]),
        ("24-01-31", ["day_first", "year_first"], [(2031, 1, 24), (2024, 1, 31)]),
        (20101010, ["YYYYMMDD", "YYMMDDHH"], [(2010, 10, 10), (2020, 10, 10, 10)]),
        (45322.75, ["seconds", "spreadsheet"], [(1970, 1, 1, 12, 35, 22, 750_000), (2024, 1, 31, 18)]),
    ],
)
def test_ambiguous_column_requires_time_format(cell, formats, expected):
    with pytest.raises(DlfmError, match=f"row 1, column 't': '{cell}' .*data.time_format to {' or '.join(formats)}\\."):
        parse_times(cell)
    assert [parse_times(cell, time_format=name) for name in formats] == [[make_timestamp(*parts)] for parts in expected]


def test_durations_are_parsed_to_seconds():
    durations = ["90s", "15min", "15m", "1.5h", "30 d", "2w"]
    assert list(map(parse_duration, durations)) == [90, 900, 900, 5400, 2_592_000, 1_209_600]
