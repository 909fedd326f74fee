"""What to tell a user whose date cannot be read."""

import re
import shlex
from collections.abc import Iterator, Sequence

from tkg_jax.data.tables.dates import BadDate, parse_times
from tkg_jax.data.tables.suspects import MARKER, ROUNDED, SERIAL_DAYS

_TRIED = 1000
"""A format is offered if it reads this many of the column's texts."""
_ORDERS = ("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%y", "%m", "%d"), ("%m", "%y")
_CLOCK = "%H", "%M", "%S"


def advise(text: str, column: Sequence[str]) -> str:
    if MARKER.fullmatch(text):
        return f"If it means no date, add --missing={shlex.quote(text)}"
    if ROUNDED.fullmatch(text):
        return "A spreadsheet has rounded it: use the file as it was published"
    if re.fullmatch(r"\d{5}(\.\d+)?", text, re.ASCII) and int(text[:5]) in SERIAL_DAYS:
        return "If it is a spreadsheet's day number, add --date-format excel"
    sample = [text, *column[:_TRIED]]
    fitting = [f"--date-format {shlex.quote(form)}" for form in _short_year_formats(text) if _reads(form, sample)]
    if fitting:
        return f"If its year has two digits, add {' or '.join(fitting)}"
    return "Correct it, or say how to read it with --date-format"


def _short_year_formats(text: str) -> Iterator[str]:
    """Each way to read the text's numbers and words as a date with a year of two digits, and then a clock."""
    fields = re.findall(r"\d+|[^\W\d]{3,}", text)
    pattern = re.sub(r"\d+|[^\W\d]{3,}", "{}", text)
    for order in _ORDERS:
        if len(fields) == len(order) or (len(order) == 3 and ":" in text and len(fields) <= len(order + _CLOCK)):
            codes = [
                _month_code(field) if code == "%m" else code
                for code, field in zip(order + _CLOCK, fields, strict=False)
            ]
            yield "".join(part + code for part, code in zip(pattern.split("{}"), [*codes, ""], strict=False))


def _month_code(field: str) -> str:
    return "%m" if field.isdecimal() else "%b" if len(field) == len("Jan") else "%B"


def _reads(date_format: str, texts: Sequence[str]) -> bool:
    try:
        parse_times(texts, date_format)
    except BadDate:
        return False
    return True
