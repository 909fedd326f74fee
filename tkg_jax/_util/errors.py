"""The library's one error and one warning."""

import difflib
import warnings
from collections.abc import Collection, Hashable, Iterable
from importlib import import_module
from types import ModuleType

_LISTED = 25


class TkgError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class TkgWarning(UserWarning):
    """The work goes on, but its result may not mean what was intended."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise TkgError(message)


def warn_of(messages: Iterable[str]) -> None:
    for message in messages:
        # `warn` shows each text once per process, so `train` would not repeat a warning that `inspect` gave.
        warnings.warn_explicit(message, TkgWarning, "tkg_jax", 0)


def require_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, offering close spellings."""
    if not isinstance(name, Hashable) or name not in choices:
        raise TkgError(f"Unknown {kind} {name!r}. {suggest(name, choices)}")


def suggest(name: object, choices: Collection[str]) -> str:
    """Return a sentence that offers close spellings or names that contain this one, or else lists some choices."""
    wanted, folded = str(name).casefold(), {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(wanted, folded) or sorted((c for c in folded if wanted in c), key=len)[:3]
    if close:
        return f"Did you mean {' or '.join(folded[choice] for choice in close)}?"
    return f"Choose from {', '.join(list(choices)[:_LISTED])}{' and others' * (len(choices) > _LISTED)}."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise TkgError(f"This needs {module.partition('.')[0]}. Install tkg-jax with its extra [{extra}].") from None


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that the memory ran out. XLA reports that only in an error's text."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def counted(number: int, one: str, several: str = "") -> str:
    """Return a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {one if number == 1 else several or one + 's'}"
