"""The library's one error and one warning."""

import difflib
from collections.abc import Collection


class TkgError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class TkgWarning(UserWarning):
    """The work goes on, but its result may not mean what was intended."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise TkgError(message)


def require_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, offering close spellings."""
    if name not in choices:
        close = difflib.get_close_matches(str(name).lower(), list(choices))
        remedy = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {', '.join(choices)}."
        raise TkgError(f"Unknown {kind} {name!r}. {remedy}")
