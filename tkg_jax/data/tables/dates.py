"""Reading a column of times. Everything is UTC."""

import datetime
import re
import shlex
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

UNKNOWN = np.iinfo(np.int64).min
PRECISIONS = ("minute", "day", "month", "year", "step")
MINUTE, DAY, MONTH, YEAR, STEP = range(5)
_SECONDS_PER_DAY = 86_400
_SERIAL_OF_1970 = 25_569

_NUMBER = re.compile(r"[-+]?\d{1,18}(?:\.0*)?|\d{9,10}\.\d+", re.ASCII)
_MOMENT = re.compile(r"([^:]*)(?:,? |T|t)(\d\d?:.*)")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?([ap]m)? ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?")
_YEAR_FIRST = re.compile(r"([-+]?[\d#]{3,4}|-\d\d?|\d\d?(?=-#))(?:[-/.]([\d#]{1,2})(?:[-/.]([\d#]{1,2}))?)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})")
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
"""A workbook's real dates arrive like this, whatever its other cells hold."""
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)?(\d\d)?(\d\d)?(\d\d)?")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")


class Moments(NamedTuple):
    value: Int[np.ndarray, " texts"]
    """Seconds since 1970 at which each begins, or a step number, or `UNKNOWN`."""
    precision: Int[np.ndarray, " texts"]


class BadDate(ValueError):
    def __init__(self, text: str, problem: str, remedy: str = "") -> None:
        super().__init__(f"{text!r} {problem}")
        self.text, self.remedy = text, remedy


def parse_times(texts: Sequence[str], date_format: str | None = None, *, month_first: bool = False) -> Moments:
    """The distinct texts of one column, which settle each other's meaning. `month_first` breaks a tie."""
    date_format = date_format or _number_format(texts)
    parse = _PLAIN.get(date_format or "")
    if parse is None:
        parse = _strptime(date_format) if date_format else _spelled(_is_day_first(texts, month_first))

    def checked(text: str) -> tuple[int, int]:
        try:
            return parse(text) if text.strip("#-") or text == "#" else (UNKNOWN, MINUTE)
        except (ValueError, OverflowError, re.error):
            raise BadDate(text, f"is no possible date{f' of the form {date_format}' * bool(date_format)}") from None

    return Moments(*np.fromiter(map(checked, texts), np.dtype((np.int64, 2)), len(texts)).T)


def is_time(text: str, date_format: str | None) -> bool:
    try:
        return bool(parse_times([text], date_format, month_first=True).value[0] != UNKNOWN) or text.startswith("####")
    except BadDate:
        return False


def _number_format(texts: Sequence[str]) -> str | None:
    """What a column of bare numbers is. Most of them decide, so that a stray one is an error and changes nothing."""
    filled = [text for text in texts if text.strip("#-")]
    numbers = [text.partition(".")[0] for text in filled[:: len(filled) // 1000 + 1] if _NUMBER.fullmatch(text)]
    if 2 * len(numbers) <= min(len(filled), 500):
        return None
    middle = sorted(map(int, numbers), key=abs)[len(numbers) // 2]
    dated = sum(bool(re.fullmatch(r"(1[5-9]|2[01])\d\d(0[1-9]|1[0-2])([0-3]\d(\d\d){0,3})?", n)) for n in numbers)
    if 2 * dated > len(numbers) and (len(str(middle)) in (8, 12, 14) or (dated == len(numbers) and middle >= 1.9e9)):
        return "compact"
    if dated == len(numbers) and len(str(middle)) == 6:
        return "compact"
    if abs(middle) >= 10**7:
        return "unix" if abs(middle) < 10**11 else "unix-ms"
    # Steps that count up from 0 pass through the years too.
    return "year" if middle >= 1500 and all(1000 <= int(number) < 2200 for number in numbers) else "step"


def _whole(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise ValueError
    return int(text.partition(".")[0])


def _unix(seconds: int) -> tuple[int, int]:
    if abs(seconds) > 10**11:
        raise ValueError
    return seconds, MINUTE


def _serial(text: str) -> tuple[int, int]:
    """Days as spreadsheets count them, with the time of day as a fraction."""
    if not re.fullmatch(r"\d{1,7}(?:[.,]\d+)?", text, re.ASCII):
        if _ISO.match(text):
            return _spelled(day_first=False)(text)
        raise ValueError
    return _unix(round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * _SECONDS_PER_DAY))


def _date(year: int, month: int | None = None, day: int | None = None) -> tuple[int, int]:
    precision = YEAR if month is None else MONTH if day is None else DAY
    if abs(year) > 9999:
        raise ValueError
    text = f"{year:0{4 + (year < 0)}}-{1 if month is None else month:02}-{1 if day is None else day:02}"
    return int(np.datetime64(text, "s").astype(np.int64)), precision


def _compact(text: str) -> tuple[int, int]:
    if not (match := _COMPACT.fullmatch(str(_whole(text)))):
        raise ValueError
    year, month, day, *clock = (part and int(part) for part in match.groups())
    start, precision = _date(year, month, day)  # type: ignore[arg-type]
    if clock[0] is None:
        return start, precision
    return start + _clock("{}:{:02}:{:02}".format(*(part or 0 for part in clock))), MINUTE


_PLAIN: dict[str, Callable[[str], tuple[int, int]]] = {
    "step": lambda text: (_whole(text), STEP),
    "year": lambda text: _date(_whole(text)),
    "unix": lambda text: _unix(_whole(text)),
    "unix-ms": lambda text: _unix(_whole(text) // 1000),
    "compact": _compact,
    "excel": _serial,
}


def _strptime(date_format: str) -> Callable[[str], tuple[int, int]]:
    finest = [bool(re.search(pattern, date_format)) for pattern in ("%[HIXc]", "%[djx]", "%[mbB]", "")].index(True)
    spelled = _spelled(day_first=False)

    def parse(text: str) -> tuple[int, int]:
        try:
            moment = datetime.datetime.strptime(text, date_format)
        except ValueError:
            if _ISO.match(text) and not date_format.startswith("%Y-"):
                return spelled(text)
            raise
        return int(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() // 1), finest

    return parse


def _is_day_first(texts: Sequence[str], month_first: bool) -> bool:
    pairs = [(int(match[1]), int(match[3]), text) for text in texts if (match := _YEAR_LAST.match(text))]
    for_day, for_month = sum(a > 12 >= b for a, b, _ in pairs), sum(b > 12 >= a for a, b, _ in pairs)
    if not (for_day or for_month or month_first):
        for text in (text for a, b, text in pairs if a != b and a <= 12):
            forms = (_in_order(text, order) for order in (("%d", "%m"), ("%m", "%d")))
            remedy = "Add " + " or ".join(f"--date-format {shlex.quote(form)}" for form in forms)
            raise BadDate(text, "may begin with its day or its month", remedy)
    return for_day > for_month


def _in_order(text: str, order: tuple[str, str]) -> str:
    """The format of a text such as `03.04.2014 9:30 PM`, given what its first two numbers are."""
    has_noon = re.search(r"[ap]m$", text, re.IGNORECASE)
    codes = iter((*order, "%Y", "%I" if has_noon else "%H", "%M", "%S", "%f"))
    return re.sub(r"[ap]m$", "%p", re.sub(r"\d+", lambda number: next(codes, number[0]), text), flags=re.IGNORECASE)


def _spelled(day_first: bool) -> Callable[[str], tuple[int, int]]:
    day_of, clock_of = cache(lambda text: _day(text, day_first)), cache(_clock)

    def parse(text: str) -> tuple[int, int]:
        if not (match := _MOMENT.fullmatch(text)):
            return day_of(text)
        start, precision = day_of(match[1])
        return (start + clock_of(match[2]), MINUTE) if precision == DAY else (start, precision)

    return parse


def _day(text: str, day_first: bool) -> tuple[int, int]:
    text = _WEEKDAY.sub("", text.strip(" ,").lower())
    if text.startswith("####"):
        return UNKNOWN, MINUTE
    if match := _YEAR_FIRST.fullmatch(text):
        # `##` and Wikidata's 00 both mean unknown.
        month, day = (int(part) or None if part and "#" not in part else None for part in match.groups()[1:])
        return _date(int(match[1].replace("#", "0")), month, month and day)
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = (int(match[group]) for group in (1, 3, 4))
        return _date(year, second, first) if day_first else _date(year, first, second)
    if match := re.fullmatch(r"(\d\d?)[-/.](\d{4})", text):
        return _date(int(match[2]), int(match[1]))
    if re.fullmatch(r"\d{8}", text):
        return _compact(text)
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
    (name,), numbers = re.findall(r"[^\W\d]{3,}", text), sorted(re.findall(r"\d+", text), key=len, reverse=True)
    (number,) = (number for number, month in enumerate(_MONTHS, 1) if month.startswith(name))
    if len(numbers) not in (1, 2) or len(numbers[0]) != 4:
        raise ValueError
    return _date(int(numbers[0]), number, *map(int, numbers[1:]))


def _clock(text: str) -> int:
    """Seconds after midnight in UTC."""
    if not (match := _CLOCK.fullmatch(" ".join(text.lower().split()))):
        raise ValueError
    hour, minute, second, _, _, zone_hours, zone_minutes = (int(p) if p and p.isdigit() else 0 for p in match.groups())
    if hour > (12 if match[4] else 23) or minute > 59 or second > 60:
        raise ValueError
    hour = hour % 12 + 12 * (match[4] == "pm") if match[4] else hour
    offset = (60 * zone_hours + zone_minutes) * (-1 if match[5] == "-" else 1)
    return 3600 * hour + 60 * (minute - offset) + min(second, 59)


def at_nearest_midnight(moments: Moments) -> Moments:
    """Undo a time zone, where every moment is midnight in its summer or winter time."""
    clocks = np.unique(moments.value[moments.value != UNKNOWN] % _SECONDS_PER_DAY)
    apart = np.ptp(clocks) if clocks.size else 0
    if (moments.precision != MINUTE).any() or len(clocks) > 2 or apart not in (0, 3600, 82_800) or (clocks % 900).any():
        return moments
    nearest = (moments.value + _SECONDS_PER_DAY // 2 - 1) // _SECONDS_PER_DAY * _SECONDS_PER_DAY
    return Moments(np.where(moments.value == UNKNOWN, UNKNOWN, nearest), moments.precision)
