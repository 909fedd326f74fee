"""Parsing texts as dates or step numbers, and the remedy for a text that is neither."""

import datetime
import re
import shlex
import zoneinfo
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import TkgError

UNKNOWN = np.iinfo(np.int64).min
"""The value of a blank time."""
PRECISIONS = ("minute", "day", "month", "year", "step")
MINUTE, DAY, MONTH, YEAR, STEP = range(5)
SECONDS_PER_DAY = 86_400

MARKER = re.compile(r"n\.?/?a\.?|nan|nat|null|none|nil|unknown|<na>|\\n|-+|\?+|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""What R, pandas, databases, spreadsheets and people write for a missing value."""
ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
"""A long number as a spreadsheet saves it."""
SERIAL_DAYS = range(10_000, 73_051)
"""A spreadsheet's numbers for the days from 1927 to 2099. Smaller ones are more likely steps."""

_INVALID = UNKNOWN + 1
"""The value of a text that does not fit the format."""
_SERIAL_OF_1970 = 25_569
_SAMPLE = 1000
"""The number of a column's texts that decide its format."""
_NEARLY_ALL = 0.9
_USUAL_YEARS = np.array(["1500", "2200"], "datetime64[s]").astype(np.int64)

_NUMBER = re.compile(r"[-+]?\d{1,19}(?:\.0*)?|\d{9,10}\.\d+", re.ASCII)
_DAY_AND_CLOCK = re.compile(r"([^:]*)(?:,? |T|t)(\d\d?:.*)|(\d{4}-\d\d-\d\d)[ Tt](\d\d.*)")
_YEAR_FIRST = re.compile(r"([-+]?[\d#]{3,4}|-\d\d?|\d\d?(?=-#))(?:[-/.]([\d#]{1,2})(?:[-/.]([\d#]{1,2}))?)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})")
_CODE = re.compile(r"-\d+|0|9+")
"""What a codebook may put among years, for one that is not known."""
_LAST_OFFSET = re.compile(r"[-+]\d\d:?\d\d(?!.*([-+]\d\d:?\d\d|\dZ))")
_ISO_WITH_SECONDS = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|\+00:00)?", re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d(?!\d)")
_DECORATION = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b|\bof\b")

_COMPACT_PATTERNS = "%Y%m%d", "%Y%m", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"
_OTHER_DIGIT_PATTERNS = [
    *(day + clock for day in ("%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y") for clock in ("", "%H%M", "%H%M%S")),
    *("%m%Y", "%Y%j"),
]
_DAY_PATTERNS = [
    *(form.format(month) for month in ("%B", "%b") for form in ("%d {} %Y", "{} %d %Y", "%Y {} %d", "{} %Y", "%Y {}")),
    *("%m %Y", "%Y%m%d", "%G w %V %u", "%G w %V"),
]
_CLOCK_PATTERNS = [
    clock + zone
    for zone in ("", "%z")
    for clock in ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p", "%I:%M:%S.%f%p", "%H")
]

_Parsed = Int[np.ndarray, "texts 2"]
"""Each text's value, or `_INVALID`, and its precision."""


class ParsedTimes(NamedTuple):
    """The times that some texts name."""

    value: Int[np.ndarray, " texts"]
    """Seconds since 1970 at which each begins, or a step number, or `UNKNOWN`."""
    precision: Int[np.ndarray, " texts"]
    """Each one's position in `PRECISIONS`."""


class BadDate(ValueError):
    """A text that cannot be read as a time. The caller adds its file and line."""

    def __init__(self, text: str, problem: str, remedy: str = "") -> None:
        super().__init__(f"{text!r} {problem}")
        self.text, self.remedy = text, remedy


class _AmbiguousDate(BadDate):
    def __init__(self, text: str, problem: str, formats: Iterable[str]) -> None:
        super().__init__(text, problem, f"Add {_format_options(formats)}")


def parse_times(
    texts: Sequence[str], date_format: str | None = None, *, month_first: bool = False, utc: bool = False
) -> ParsedTimes:
    """Read the distinct texts of one column, which settle each other's meaning.

    Args:
        texts: stripped of spaces.
        date_format: a `strptime` pattern, or the name of a kind of number.
        month_first: the publisher writes `3/2/2017` for a day in March.
        utc: convert a time with an offset to UTC. Otherwise it keeps the date and the clock that it names.
    """
    is_filled = np.array([bool(text.strip("#-")) or text == "#" for text in texts], bool)
    filled = np.array(texts, object)[is_filled].tolist()
    date_format = date_format or _number_format(filled)
    parsed = np.full((len(texts), 2), (UNKNOWN, MINUTE))
    parsed[is_filled] = (
        _in_format(filled, date_format, utc) if date_format else _in_any_spelling(filled, month_first, utc)
    )
    for position in np.flatnonzero(parsed[:, 0] == _INVALID)[:1]:
        raise BadDate(texts[position], f"is no possible date{f' of the form {date_format}' * bool(date_format)}")
    return ParsedTimes(*parsed.T)


def is_time(text: str, date_format: str | None) -> bool:
    """Tell whether one text could be a time, even an ambiguous one."""
    try:
        return bool(parse_times([text], date_format).value[0] != UNKNOWN) or text.startswith("####")
    except BadDate as error:
        return isinstance(error, _AmbiguousDate)


def _number_format(texts: Sequence[str]) -> str | None:
    """Return the format of a column of bare numbers, or None for any other column.

    The majority decides, so that one odd number is an error and does not change how the others are read.
    """
    sample = texts[:: len(texts) // _SAMPLE + 1]
    numbers = [text for text in sample if _NUMBER.fullmatch(text)]
    if 2 * len(numbers) <= len(sample):
        return None
    middle = sorted(map(_integer, numbers), key=abs)[len(numbers) // 2]
    digits = len(str(middle))
    if digits > len("2014"):
        share = _share_of_dates(numbers, "compact")
        # Six digits may also be steps, and ten Unix seconds up to the year 2030.
        if (share > 0.5 and digits in (8, 12, 14)) or (share == 1 and (digits == 6 or middle >= 1.9e9)):
            return "compact"
        as_long = (form for form in _OTHER_DIGIT_PATTERNS if _digit_count(form) - digits in (0, 1))
        shares = {form: _share_of_dates(numbers, form) for form in as_long}
        fitting = [form for form, share in shares.items() if share >= _NEARLY_ALL and share == max(shares.values())]
        if fitting in (["%d%m%Y"], ["%m%d%Y"]):
            return fitting[0]
        if fitting:
            others = ["excel"] * (middle in SERIAL_DAYS) + [_plain_number_format(middle)]
            raise _AmbiguousDate(numbers[0], "can be read in several ways", fitting + others)
        if np.mean([_integer(number) in SERIAL_DAYS for number in numbers]) >= _NEARLY_ALL:
            raise _AmbiguousDate(numbers[0], "may be a spreadsheet's number for a day, or a step", ["excel", "step"])
    return "year" if _are_years(numbers) else _plain_number_format(middle)


def _are_years(numbers: Sequence[str]) -> bool:
    """Tell years from steps, which may also pass through 2014 as they count up from 0."""
    codes = [number for number in numbers if _CODE.fullmatch(number)]
    others = sorted(_integer(number) for number in numbers if number not in codes)
    are_years = bool(others) and others[0] >= 1000 and others[len(others) // 2] >= 1500 and others[-1] < 2200
    if are_years and codes:
        remedy = f"If it means no date, add --missing={codes[0]}; else {_format_options(['year', 'step'])}"
        raise BadDate(codes[0], "stands apart from the years in its column", remedy)
    return are_years


def _plain_number_format(typical: int) -> str:
    """Choose between steps and the units of Unix time, by the size of a typical number."""
    limits = {"step": 10**7, "unix": 10**11, "unix-ms": 10**14, "unix-us": 10**17}
    return next((form for form, limit in limits.items() if abs(typical) < limit), "unix-ns")


def _share_of_dates(texts: Sequence[str], date_format: str) -> float:
    """Return the share of the texts that this format reads as dates from 1500 to 2199."""
    return float(np.mean(np.searchsorted(_USUAL_YEARS, _in_format(texts, date_format)[:, 0], "right") == 1))


def _in_format(texts: Sequence[str], date_format: str, utc: bool = False) -> _Parsed:
    """Parse texts by a `strptime` pattern, or by one of the `_NUMBER_FORMATS`."""
    if date_format == "compact":
        return _by_patterns([text.partition(".")[0] for text in texts], _COMPACT_PATTERNS)
    if date_format in _NUMBER_FORMATS:
        parsed = _parse_each(_NUMBER_FORMATS[date_format], texts)
    elif "%" not in date_format:
        raise TkgError(
            f"Unknown --date-format {date_format!r}. Give one like %d/%m/%Y, or {', '.join(_NUMBER_FORMATS)}."
        )
    elif width := _digit_count(date_format):
        # Saved as a number, a date loses its leading zero.
        digits = (text.removesuffix(".0") for text in texts)
        parsed = _by_patterns([text.zfill(width) if len(text) == width - 1 else text for text in digits], [date_format])
    else:
        parsed = _by_patterns(texts if utc else _moved_to_utc(texts, date_format), [date_format])
    # A run prints its times as ISO text, and a workbook's real dates arrive so, whatever its other cells hold.
    if date_format not in ("step", "year") and not date_format.startswith("%Y-%d"):
        iso = [row for row in np.flatnonzero(parsed[:, 0] == _INVALID).tolist() if _ISO.match(texts[row])]
        parsed[iso] = _in_any_spelling([texts[row] for row in iso], False, utc)
    return parsed


def _moved_to_utc(texts: Sequence[str], pattern: str) -> Sequence[str]:
    """Replace each text's zone by UTC, so that pandas leaves its date and its clock as they are written."""
    if "%Z" in pattern:
        zones = zoneinfo.available_timezones()
        return [re.sub(r"[A-Za-z][\w/+-]*", lambda word: "UTC" if word[0] in zones else word[0], t) for t in texts]
    return [_LAST_OFFSET.sub("+0000", text) for text in texts] if "%z" in pattern else texts


def _parse_each(parse: Callable[[str], tuple[int, int]], texts: Sequence[str]) -> _Parsed:
    def guarded(text: str) -> tuple[int, int]:
        try:
            return parse(text)
        except (ValueError, OverflowError):
            return _INVALID, MINUTE

    return np.fromiter(map(guarded, texts), np.dtype((np.int64, 2)), len(texts))


def _by_patterns(texts: Sequence[str], patterns: Iterable[str]) -> _Parsed:
    """Parse each text by the first `strptime` pattern that fits it."""
    parsed, cells = np.full((len(texts), 2), (_INVALID, MINUTE)), np.array(texts, object)
    lengths = np.fromiter(map(len, texts), np.int32, len(texts))
    is_left = (cells != "now") & (cells != "today")  # pandas reads these under any pattern.
    for pattern in patterns:
        width = _digit_count(pattern)
        rows = np.flatnonzero(is_left & (lengths == width) if width else is_left)
        if len(rows):
            seconds = _to_seconds(cells[rows], pattern)
            rows, seconds = rows[seconds != UNKNOWN], seconds[seconds != UNKNOWN]
            finest = [bool(re.search(codes, pattern)) for codes in ("%[HIXc]", "%[djxUVW]", "%[mbB]", "")]
            parsed[rows, 0], parsed[rows, 1], is_left[rows] = seconds, finest.index(True), False
    return parsed


def _to_seconds(texts: np.ndarray, pattern: str) -> Int[np.ndarray, " texts"]:
    if re.search("%[UVW]", pattern) and not re.search("%[uwaAdj]", pattern):
        texts, pattern = texts + " 1", pattern + " %w"  # Without a weekday, the week would be ignored.
    try:
        moments = pd.to_datetime(texts, format=pattern, utc=True, errors="coerce", cache=False)
    except (ValueError, re.error) as error:
        raise TkgError(f"--date-format {pattern} cannot be used: {error}") from None
    return moments.to_numpy("datetime64[s]").astype(np.int64)


def _digit_count(pattern: str) -> int:
    """Return how many digits a pattern without separators has, such as 8 for `%Y%m%d`. Any other pattern gives 0."""
    return len(datetime.date(2000, 1, 1).strftime(pattern)) if re.fullmatch("(%[YymdjHMS]){2,}", pattern) else 0


def _integer(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise ValueError
    return int(text.partition(".")[0])


def _step(text: str) -> tuple[int, int]:
    if abs(step := _integer(text)) >= 10**18:
        raise ValueError
    return step, STEP


def _seconds(seconds: float) -> tuple[int, int]:
    if abs(seconds) > 10**11:
        raise ValueError
    return int(seconds // 1), MINUTE


def _date(year: int, month: int | None = None, day: int | None = None) -> tuple[int, int]:
    """Return a date's seconds since 1970, and its precision. NumPy also knows the years before Christ."""
    precision = YEAR if month is None else MONTH if day is None else DAY
    if abs(year) > 9999:
        raise ValueError
    text = f"{year:0{4 + (year < 0)}}-{month or 1:02}-{day or 1:02}"
    return int(np.datetime64(text, "s").astype(np.int64)), precision


_NUMBER_FORMATS: dict[str, Callable[[str], tuple[int, int]]] = {
    "step": _step,
    "year": lambda text: _date(_integer(text)),
    "seconds": lambda text: _seconds(float(text)),
    "unix": lambda text: _seconds(float(text)),
    "unix-ms": lambda text: _seconds(_integer(text) // 10**3),
    "unix-us": lambda text: _seconds(_integer(text) // 10**6),
    "unix-ns": lambda text: _seconds(_integer(text) // 10**9),
    "excel": lambda text: _seconds(round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * SECONDS_PER_DAY)),
}


def _in_any_spelling(texts: Sequence[str], month_first: bool, utc: bool) -> _Parsed:
    """Parse dates without a given format. Days and clocks repeat, so each distinct one is parsed once."""
    if texts and all(map(_ISO_WITH_SECONDS.fullmatch, texts)):  # Logs have a time for each row, so speed matters here.
        with suppress(ValueError):  # An impossible date is found and named below.
            value = np.array([text[:19] for text in texts], "datetime64[s]").astype(np.int64)
            return np.column_stack([value, np.full(len(value), MINUTE)])
    days: dict[str, int] = {}
    clocks = {"00:00": 0}
    day_of, clock_of, has_clock = np.zeros((3, len(texts)), np.int32)
    for position, text in enumerate(texts):
        if match := _DAY_AND_CLOCK.fullmatch(text):
            text, has_clock[position] = match[3] or match[1], True
            clock_of[position] = clocks.setdefault(match[2] or match[4], len(clocks))
        day_of[position] = days.setdefault(text, len(days))
    value, precision = _days(list(days), _is_day_first(texts, month_first))[day_of].T
    seconds = _clocks(list(clocks), utc)[clock_of] if has_clock.any() else clock_of
    is_timed = (has_clock == 1) & (precision == DAY)
    value = np.where(is_timed, np.where(seconds == _INVALID, _INVALID, value + seconds * is_timed), value)
    return np.column_stack([value, np.where(is_timed, MINUTE, precision)])


def _days(texts: Sequence[str], day_first: bool) -> _Parsed:
    """Parse dates that have no time of day."""
    texts = [_DECORATION.sub("", text.lower()).strip(" ,.") for text in texts]
    parsed = _parse_each(_year_first, texts)
    others = [position for position in np.flatnonzero(parsed[:, 0] == _INVALID) if re.search(r"\d{4}", texts[position])]
    fields = [" ".join(re.findall(r"\d+|[^\W\d]+|[^-/., ]", texts[position])) for position in others]
    parsed[others] = _by_patterns(fields, ["%d %m %Y" if day_first else "%m %d %Y", *_DAY_PATTERNS])
    return parsed


def _year_first(text: str) -> tuple[int, int]:
    """Parse a date that begins with its year. It may be partial: `##` and Wikidata's `00` both mean unknown."""
    if text.startswith("####"):
        return UNKNOWN, MINUTE
    if not (match := _YEAR_FIRST.fullmatch(text)):
        raise ValueError
    month, day = (int(part) or None if part and "#" not in part else None for part in match.groups()[1:])
    return _date(int(match[1].replace("#", "0")), month, month and day)


def _clocks(texts: Sequence[str], utc: bool) -> Int[np.ndarray, " texts"]:
    """Return each clock's seconds after midnight, in UTC or as written."""
    # Java adds the zone's name to its offset: `+01:00[Europe/Berlin]`.
    plain = (re.sub(r"\s|UTC|GMT|(?:(?<=[-+]\d\d:\d\d)|(?<=Z))\[.*\]$", "", text.upper()) for text in texts)
    on_day_0 = ["1970 " + re.sub(r"([-+]\d\d)$", r"\1:00", text.replace(",", ".")) for text in plain]
    on_day_0 = on_day_0 if utc else [_LAST_OFFSET.sub("", text) for text in on_day_0]
    return _by_patterns(on_day_0, [f"%Y {clock}" for clock in _CLOCK_PATTERNS])[:, 0]


def _is_day_first(texts: Sequence[str], month_first: bool) -> bool:
    """Tell from a column's dates whether `03/04/2014` begins with its day. Refuse it if they do not settle that."""
    dates = (_YEAR_LAST.search(text) for text in texts if not _ISO.match(text))
    pairs = [(int(date[1]), int(date[3]), date.string) for date in dates if date]
    for_day, for_month = sum(a > 12 >= b for a, b, _ in pairs), sum(b > 12 >= a for a, b, _ in pairs)
    if not (for_day or for_month):
        for text in (text for a, b, text in pairs if a != b and a <= 12):
            # Another spelling than the publisher's shows that a program has saved the file, in its own order.
            if not (month_first and re.fullmatch(r"[1-9]\d?/[1-9]\d?/\d{4}", text)):
                formats = (_pattern_of(text, order) for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y")))
                raise _AmbiguousDate(text, "may begin with its day or its month", formats)
    return for_day > for_month


def _pattern_of(text: str, order: Sequence[str]) -> str:
    """Return the pattern of a text such as `03.04.2014 9:30 PM`, given the order of its date's fields."""
    has_noon = re.search(r"[ap]m$", text, re.IGNORECASE)
    codes = iter((*order, "%I" if has_noon else "%H", "%M", "%S", "%f"))

    def code_of(field: re.Match[str]) -> str:
        code = next(codes, field[0])
        return code if code != "%m" or field[0].isdecimal() else "%b" if len(field[0]) == len("Jan") else "%B"

    return re.sub(r"[ap]m$", "%p", re.sub(r"\d+|[^\W\d]{3,}", code_of, text), flags=re.IGNORECASE)


def remedy_for_date(text: str, column: Sequence[str]) -> str:
    """Return what to tell the user about a text of this column that is no date."""
    if MARKER.fullmatch(text) or _CODE.fullmatch(text):
        return f"If it means no date, add --missing={shlex.quote(text)}"
    if ROUNDED.fullmatch(text):
        return "A spreadsheet has rounded it: use the file as it was published"
    if re.fullmatch(r"\d{5}(\.\d+)?", text, re.ASCII) and int(text[:5]) in SERIAL_DAYS:
        return "If it is a spreadsheet's day number, add --date-format excel"
    if fitting := _format_options(_short_year_formats(text, column)):
        return f"If its year has two digits, add {fitting}"
    if re.fullmatch(r"\d+\.\d+", text, re.ASCII):
        return "If it counts seconds, add --date-format seconds"
    return "Correct it, or say how to read it with --date-format"


def _short_year_formats(text: str, column: Sequence[str]) -> Iterator[str]:
    """Yield the patterns with a two-digit year that fit the text and its column."""
    for order in ("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%y", "%m", "%d"), ("%m", "%y"):
        if "%y" in (pattern := _pattern_of(text, order)) and ("%H" not in pattern or ":" in text):
            with suppress(BadDate, TkgError):
                parse_times([text, *column[:_SAMPLE]], pattern)
                yield pattern


def _format_options(formats: Iterable[str]) -> str:
    return " or ".join(f"--date-format {shlex.quote(form)}" for form in dict.fromkeys(formats))
