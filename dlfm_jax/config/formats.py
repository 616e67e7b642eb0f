"""The file, time and duration formats that a config can name. The readers import this without loading pydantic."""

import re
from typing import Literal

Format = Literal["csv", "parquet", "libffm", "libsvm", "vw", "criteo", "avazu"]
"""The format of a log file."""

TOKEN_FORMATS = ("libffm", "libsvm", "vw")
"""The formats without a header, in which each record names its own fields."""

TimeFormat = Literal["seconds", "day_first", "month_first", "year_first", "YYYYMMDD", "YYMMDDHH", "spreadsheet"]
"""The interpretation of an ambiguous time. An unambiguous time parses to the same value under all of them."""

MAX_FIELDS = 256
"""The maximum number of fields in a log or a model."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_duration(duration: str) -> float:
    """Convert a duration to seconds.

    Args:
        duration: A positive number and a unit, such as `15min`, `3h` or `30d`.

    Returns:
        The number of seconds.

    Raises:
        ValueError: If `duration` has another form, or is zero.
    """
    match = re.fullmatch(r"\s*(?P<amount>\d+\.?\d*)\s*(?P<unit>[a-z]+)\s*", duration)
    if not match or match["unit"] not in _SECONDS_PER_UNIT or not float(match["amount"]):
        raise ValueError(f"'{duration}' is not a length of time. Write it as 90s, 15min, 3h, 30d or 2w")
    return float(match["amount"]) * _SECONDS_PER_UNIT[match["unit"]]
