"""Parsing the time column, and detecting its format.

A `TimeFormat` decides only the cells that have several interpretations, such as 01/02/2024 or 20101010. Any other
cell has the same time under every format. A time without a zone is UTC, and month names are English.
"""

import zlib
from contextlib import suppress
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dlfm_jax.config import TimeFormat
from dlfm_jax.data.cells import to_numpy_mask
from dlfm_jax.data.chunk import Chunk
from dlfm_jax.data.numbers import parse_numbers
from dlfm_jax.errors import DlfmError

type Floats = NDArray[np.float64]


class _DigitFormat(NamedTuple):
    """A date that is written as one integer.

    Attributes:
        pattern: Matches its digits, after zeros are appended to make 14.
        lengths: Its valid numbers of digits.
        iso_template: Rewrites a match of `pattern` in ISO 8601.
    """

    pattern: str
    lengths: tuple[int, ...]
    iso_template: str


_DIGIT_FORMATS = {
    "YYYYMMDD": _DigitFormat(r"^((?:19|20)\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)$", (8, 10, 12, 14), r"\1-\2-\3 \4:\5:\6"),
    "YYMMDDHH": _DigitFormat(r"^(\d\d)(\d\d)(\d\d)(\d\d)(00)(00)00$", (6, 8), r"20\1-\2-\3 \4:\5:\6"),
}
_SECONDS_PER_DAY = 86_400
_MAX_SECONDS = 1e11
"""The largest time, in seconds since 1970. Larger numbers count milliseconds, microseconds or nanoseconds."""
_SPREADSHEET_DAY_OF_1970 = 25_569
_SPREADSHEET_DAY_OF_1990 = 32_874
_SPREADSHEET_DAY_OF_2050 = 54_789
_INVALID_TIME_PROBLEM = "is not a time, or not in the form of the others. Use 2024-01-31 18:00 or seconds since 1970."

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    month_name[:length]: number
    for number, month_name in enumerate(_MONTH_NAMES.split(), 1)
    for length in range(3, len(month_name) + 1)
}
"""Maps the first three or more letters of each month's name to its number."""
_DATE_SEPARATOR = r"(?:st|nd|rd|th)?(?:[-/.]|\.?,? +)"
_DATE_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    rf"(?P<part1>\d{{1,4}}|[a-z]{{3,9}}){_DATE_SEPARATOR}"
    rf"(?P<part2>\d\d?|[a-z]{{3,9}}){_DATE_SEPARATOR}"
    r"(?P<part3>\d{1,4})"
    r"(?:(?:t|:|,? +(?:at )?)"
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?\pZ?(?P<meridiem>[ap]m)?)?"
    r" ?(?:z|utc|gmt)? ?(?:(?P<zone_sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
"""An optional weekday, the year, month and day in any order, an optional time of day, and an optional zone."""
_ISO_BASIC_PATTERN = r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)"
_ISO_EXTENDED_TEMPLATE = r"\1-\2-\3t\4:\5:\6"


def read_times(chunk: Chunk, name: str, time_format: TimeFormat | None = None) -> Floats:
    """Read a column of times.

    Args:
        chunk: The records.
        name: The time column.
        time_format: The format of ambiguous cells. None means "seconds".

    Returns:
        Each row's time in seconds since 1970, with shape (rows,).

    Raises:
        DlfmError: A cell is not a time in that format.
    """
    codes, cells = chunk.get_column(name)
    [times] = _parse_times(cells, [time_format or "seconds"]).values()
    chunk.check_cells(name, np.isfinite(times), _INVALID_TIME_PROBLEM)
    return times[codes]


class TimeFormatDetector:
    """Finds the format in which a whole column is valid. For example, a later 13/02/2024 decides 01/02/2024.

    It keeps a checksum of the times under each remaining format. Formats with equal checksums are interchangeable.

    Args:
        name: The time column.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._ambiguous_cell = ""
        self._checksums: dict[TimeFormat, int] = dict.fromkeys(get_args(TimeFormat), 0)

    def add_chunk(self, chunk: Chunk) -> None:
        """Eliminate the formats in which a cell of a chunk is invalid.

        Args:
            chunk: The next records.

        Raises:
            DlfmError: No format remains. The message names the first invalid cell of the format that lasted longest.
        """
        codes, cells = chunk.get_column(self._name)
        all_times = _parse_times(cells, list(self._checksums))
        valid_times = {time_format: times for time_format, times in all_times.items() if np.isfinite(times).all()}
        if not valid_times:
            is_valid = max(map(np.isfinite, all_times.values()), key=np.argmin)
            chunk.check_cells(self._name, is_valid, _INVALID_TIME_PROBLEM)
        self._checksums = {
            time_format: zlib.crc32(times.tobytes(), self._checksums[time_format])
            for time_format, times in valid_times.items()
        }
        is_ambiguous = np.ptp(list(valid_times.values()), axis=0) > 0
        if is_ambiguous.any() and not self._ambiguous_cell:
            self._ambiguous_cell = chunk.describe_cell(self._name, int(np.argmax(is_ambiguous[codes])))

    def select_format(self) -> TimeFormat | None:
        """Select among the remaining formats. Numbers that are all valid dates are read as dates, not as seconds.

        Returns:
            The format, or None if the column needs none.

        Raises:
            DlfmError: The remaining formats give different times.
        """
        candidates = self._checksums
        digit_candidates = {name: checksum for name, checksum in candidates.items() if name in _DIGIT_FORMATS}
        if digit_candidates and len(set(candidates.values())) > 1:
            candidates = digit_candidates
        if len(set(candidates.values())) > 1:
            choices = ["seconds", "spreadsheet"] if "spreadsheet" in candidates else list(candidates)
            raise DlfmError(
                f"{self._ambiguous_cell} can be read in several ways. Set data.time_format to {' or '.join(choices)}."
            )
        return None if "seconds" in candidates else next(iter(candidates))


def _parse_times(cells: pa.Array, time_formats: list[TimeFormat]) -> dict[TimeFormat, Floats]:
    """Return the seconds since 1970 of `cells` under each of `time_formats`, with NaN for an invalid cell."""
    numbers, _ = parse_numbers(cells)
    is_text = np.isnan(numbers)
    dates_by_order = _parse_dates(cells.filter(is_text))
    times_by_format = {}
    for time_format in time_formats:
        times = _convert_numbers_to_times(cells, numbers, time_format)
        times[is_text] = dates_by_order.get(time_format, dates_by_order[None])
        times_by_format[time_format] = np.where(np.abs(times) <= _MAX_SECONDS, times, np.nan)
    return times_by_format


def _convert_numbers_to_times(cells: pa.Array, numbers: Floats, time_format: TimeFormat) -> Floats:
    """Return the seconds since 1970, or NaN, that `cells` mean in `time_format`. `numbers` has their parsed values."""
    if time_format == "spreadsheet":
        is_plausible = (numbers >= _SPREADSHEET_DAY_OF_1990) & (numbers < _SPREADSHEET_DAY_OF_2050)
        return np.where(is_plausible, np.round((numbers - _SPREADSHEET_DAY_OF_1970) * _SECONDS_PER_DAY, 2), np.nan)
    if time_format in _DIGIT_FORMATS:
        pattern, lengths, iso_template = _DIGIT_FORMATS[time_format]
        padded = pc.ascii_rpad(cells, 14, "0")
        has_valid_length = np.isin(pc.binary_length(cells).to_numpy(), lengths)
        is_date = has_valid_length & to_numpy_mask(pc.match_substring_regex(padded, pattern))
        times = np.full(len(cells), np.nan)
        times[is_date] = _parse_dates(pc.replace_substring_regex(padded.filter(is_date), pattern, iso_template))[None]
        return times
    excess_digits = np.log10(np.maximum(np.abs(np.nan_to_num(numbers)) / _MAX_SECONDS, 1))
    units_per_second = 1000.0 ** np.ceil(excess_digits / 3).clip(max=3)
    return numbers / units_per_second


def _parse_dates(cells: pa.Array) -> dict[str | None, Floats]:
    """Return the seconds since 1970 of `cells`, or NaN, by the order that is assumed for year, month and day.

    The key None, which is always present, assumes no order and so has times for unambiguous dates only.
    """
    for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):  # Arrow's cast is fast, but needs ISO 8601, with a zone in all cells or none.
            cells[:16].cast(timestamp_type)  # Fail early on other text.
            return {None: cells.cast(timestamp_type).cast(pa.int64()).to_numpy() / 1e6}
    texts = pc.replace_substring_regex(pc.ascii_lower(cells), _ISO_BASIC_PATTERN, _ISO_EXTENDED_TEMPLATE)
    matches = pc.extract_regex(texts, _DATE_PATTERN)
    groups = {field.name: group.fill_null("") for field, group in zip(matches.type, matches.flatten(), strict=True)}
    time_of_day = _compute_time_of_day(groups)
    return {order: days * _SECONDS_PER_DAY + time_of_day for order, days in _compute_days_by_order(groups).items()}


def _compute_days_by_order(groups: dict[str, pa.Array]) -> dict[str | None, Floats]:
    """Return the days since 1970 under each order, from the `groups` of `_DATE_PATTERN`."""
    part1, part2, part3 = (_parse_date_part(groups[name]) for name in ("part1", "part2", "part3"))
    part1_length = pc.binary_length(groups["part1"]).to_numpy()
    part3_length = pc.binary_length(groups["part3"]).to_numpy()
    day_first = _compute_days_since_1970(year=part3, year_length=part3_length, month=part2, day=part1)
    month_first = _compute_days_since_1970(year=part3, year_length=part3_length, month=part1, day=part2)
    year_first = _compute_days_since_1970(year=part1, year_length=part1_length, month=part2, day=part3)

    # A month's name or a leading four-digit year determines the order, whichever order is assumed.
    starts_with_month_name = to_numpy_mask(pc.ascii_is_alpha(groups["part1"]))
    has_middle_month_name = to_numpy_mask(pc.ascii_is_alpha(groups["part2"]))
    conditions = [starts_with_month_name, part1_length == 4, has_middle_month_name]
    determined_days = [month_first, year_first, day_first]
    return {
        "day_first": np.select(conditions, determined_days, day_first),
        "month_first": np.select(conditions, determined_days, month_first),
        "year_first": np.select(conditions, determined_days, year_first),
        None: np.select(conditions, determined_days, np.nan),
    }


def _parse_date_part(texts: pa.Array) -> Floats:
    """Return the number in each of `texts`, the number of the month that it names, or NaN."""
    month_indices = pc.index_in(texts, pa.array(list(_MONTH_NUMBERS), texts.type))
    months = pa.array(list(_MONTH_NUMBERS.values()), pa.float64()).take(month_indices)
    numbers, _ = parse_numbers(texts)
    return np.fmin(numbers, months.to_numpy(zero_copy_only=False))


def _compute_days_since_1970(year: Floats, year_length: NDArray[np.integer], month: Floats, day: Floats) -> Floats:
    """Return the days since 1970, or NaN for an invalid date. A `year` whose `year_length` is 2 is in 1970 to 2069."""
    century = np.where(year < 70, 2000, 1900)
    year = np.select([year_length == 4, year_length == 2], [year, year + century], np.nan)
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    month_start = months.astype("datetime64[D]").astype(np.int64)
    month_end = (months + np.timedelta64(1, "M")).astype("datetime64[D]").astype(np.int64)
    is_valid = np.isfinite(year) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_end - month_start)
    return np.where(is_valid, month_start + day - 1, np.nan)


def _compute_time_of_day(groups: dict[str, pa.Array]) -> Floats:
    """Return the seconds after the date's midnight in UTC, or NaN, from the `groups` of `_DATE_PATTERN`."""
    hour, minute, second, zone_hour, zone_minute = (
        np.nan_to_num(parse_numbers(groups[name])[0])
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    is_pm = to_numpy_mask(pc.equal(groups["meridiem"], "pm"))
    is_12_hour = to_numpy_mask(pc.equal(groups["meridiem"], "am")) | is_pm
    max_hour = np.where(is_12_hour, 12, 23)
    hour = np.select([hour > max_hour, is_12_hour], [np.nan, hour % 12], hour)
    is_zone_negative = to_numpy_mask(pc.equal(groups["zone_sign"], "-"))
    zone_offset = np.where(is_zone_negative, -60, 60) * (zone_hour * 60 + zone_minute)
    return (hour + 12 * is_pm) * 3600 + minute * 60 + second - zone_offset
