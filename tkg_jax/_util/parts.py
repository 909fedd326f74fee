"""Parts of training that a setting names, such as an optimizer. A name is looked up once, when settings are made."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.plugins import remember

PASSED = "passed"
"""The name of a part that was given as an object."""


class Part(str):
    """A name that carries its function. Manifests and messages see the name, and steps call the function.

    Two parts are equal only if their functions are, so compiled code is never shared between two meanings of a name.
    """

    function: Any

    def __new__(cls, name: str, function: Any = None) -> Self:
        part = super().__new__(cls, name)
        part.function = function
        return part

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        same_name = super().__eq__(other) is True
        return same_name and (not isinstance(other, Part) or self.function == other.function)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Parts(dict[str, Any]):
    """The parts of one kind, by name. A setting that is `Annotated` with it takes a name or a function."""

    def __init__(self, kind: str, built_in: Mapping[str, Any]) -> None:
        super().__init__(built_in)
        self.kind = kind
        self._built_in = set(built_in)

    __hash__ = object.__hash__  # type: ignore[assignment]

    def resolve(self, value: str | Callable[..., Any]) -> Part:
        if isinstance(value, Part):
            return value
        if callable(value):
            return Part(PASSED, value)
        require_choice(self.kind, value, self)
        return Part(value, self[value])

    def register(self, name: str, function: Any) -> None:
        kind = self.kind
        require(isinstance(name, str) and name, f"The name of a {kind} must be text, not {name!r}.")
        require(callable(function), f"What was given for the {kind} {name!r} cannot be called. Give a function.")
        require(name not in self._built_in, f"The name {name!r} belongs to a built-in {kind}. Choose another.")
        self[name] = function
        remember(kind, name, function)
