"""Settings: frozen dataclasses that check themselves against their annotations, and the parts that they name."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from enum import Enum
from functools import cache, partial
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

import jax

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.plugins import remember

Filter = Literal["time-aware", "static", "raw"]
History = Literal["single-step", "multi-step", "train-only"]

_Structure = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]
"""The names of the traced settings, and the other settings with their values."""

PASSED = "passed"
"""The name of a part that was given as an object."""


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    exclusive: bool = False

    def __contains__(self, value: float) -> bool:
        inside = self.low < value < self.high if self.exclusive else self.low <= value <= self.high
        return inside and math.isfinite(value)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"above {self.low}" if self.exclusive else f"of at least {self.low}"
        return f"between {self.low} and {self.high}" if self.exclusive else f"from {self.low} to {self.high}"


Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, exclusive=True)]
Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Dropout = Annotated[float, Range(0, 0.99)]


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

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # `asdict` copies every setting, and a function such as a bridged NNX module cannot be copied.


class Parts(dict[str, Any]):
    """The parts of one kind, by name. A setting that is `Annotated` with it takes a name or a function.

    A name is looked up once, when settings are made.
    """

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


class Placeholder(Enum):
    """Stands for a traced setting where compiled code must not depend on its value. Arithmetic with it fails."""

    TRACED = "traced"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of the training loop, to which each model adds its own.

    Settings are a pytree whose leaves are the `traced` numbers, so a compiled function takes them as one argument.
    """

    epochs: Count = 30
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    validate_from: Count = 1
    """The first epoch that is validated. The last epoch always is."""
    validate_every: Count = 1
    patience: Count = 4
    """Stop after this many validations without a better MRR."""
    validation_filter: Filter = "time-aware"
    validation_history: History = "single-step"
    validation_exclude_self: bool = False
    train_on: Literal["train", "all"] = "train"
    """The facts to train on. With `all`, none is held out and nothing is validated. `finish` sets that."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of the products with all entities in training. Weights, softmaxes and ranking stay in float32."""

    traced: ClassVar[tuple[str, ...]] = ()
    """The numbers that compiled code takes as arguments, so that another value compiles nothing."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        hints = _hints_of(type(self))
        for name in (field.name for field in fields(self)):
            if getattr(self, name) is not Placeholder.TRACED:
                object.__setattr__(self, name, _checked(name, getattr(self, name), hints[name]))

    def updated(self, /, **changes: Any) -> Self:
        for name in changes:
            require_choice("setting", name, [field.name for field in fields(self)])
        return replace(self, **changes)

    def require_fitting(self, name: str, value: Any) -> None:
        """Check one value on its own, whatever the other settings are."""
        require_choice("setting", name, [field.name for field in fields(self)])
        _checked(name, value, _hints_of(type(self))[name])

    def traced_values(self) -> dict[str, Any]:
        """Return the `traced` settings by name, except those that are 0: compiled code leaves their terms out."""
        return {name: getattr(self, name) for name in self.traced if not is_zero(getattr(self, name))}

    def for_steps(self) -> Self:
        """Reset what only the training loop reads, such as the seed, so that runs share their compiled steps."""
        return self.updated(**asdict(Settings()))

    def for_modules(self) -> Self:
        """Also put placeholders for the traced numbers, since a Flax module is compiled with all its attributes."""
        return jax.tree.map(lambda _: Placeholder.TRACED, self.for_steps())

    def with_rates(self, /, **rates: Any) -> Self:
        """Change `traced` settings as `updated` does, to values that may be JAX's tracers and are not checked."""
        for name in rates:
            require_choice("traced setting", name, self.traced)
        return self._unflatten((tuple(rates), tuple(vars(self).items())), rates.values())

    def _flatten(self) -> tuple[Iterable[Any], _Structure]:
        numbers = self.traced_values()
        static = tuple((name, value) for name, value in sorted(vars(self).items()) if name not in numbers)
        return numbers.values(), (tuple(numbers), static)

    @classmethod
    def _unflatten(cls, structure: _Structure, numbers: Iterable[Any]) -> Self:
        """Build settings without their checks, since JAX puts tracers and other objects in place of the numbers."""
        (names, static), settings = structure, object.__new__(cls)
        vars(settings).update(static, **dict(zip(names, numbers, strict=True)))
        return settings


def is_zero(rate: Any) -> bool:
    """Tell whether a number is known to be 0. A tracer never is, so its term is computed whatever its value."""
    return isinstance(rate, Real) and rate == 0


_hints_of: Callable[[type], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def _checked(name: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        require_choice(name, value, get_args(hint))
    elif hint is bool:
        require(isinstance(value, bool), f"The setting {name} must be true or false, not {value!r}.")
    elif get_origin(hint) is Annotated:
        kind, allowed = get_args(hint)
        if isinstance(allowed, Parts):
            return allowed.resolve(value)
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        noun = "a whole number" if kind is int else "a number"
        require(is_number and value in allowed, f"The setting {name} must be {noun} {allowed}, not {value!r}.")
        return kind(value)
    return frozen(value)


def frozen(value: Any) -> Any:
    """Turn JSON's lists back into tuples, since compiled code needs settings that can be hashed."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value
