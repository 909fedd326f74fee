"""Text that users type, and text that is shown to them."""

import re
from typing import Any

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters, separators of lines, and the marks that turn the direction of writing."""


def printable(text: object) -> str:
    """Spell out a text's control characters, so that a name cannot steer the program that shows it."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def parse_value(text: str) -> Any:
    """Read a setting's value as it is typed on the command line."""
    for parse in (int, float, {"true": True, "false": False}.__getitem__):
        try:
            return parse(text.strip().lower())
        except (ValueError, KeyError):
            continue
    return text.strip()
