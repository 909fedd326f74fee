"""Settings: frozen dataclasses that check themselves against their annotations."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from tkg_jax.errors import require, require_choice

Filter = Literal["time-aware", "static", "raw"]
History = Literal["single-step", "multi-step", "train-only"]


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


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the training loop needs of every model."""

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
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the products with all entities in training. Weights, softmaxes and ranking stay in float32."""

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self), include_extras=True).items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), hint))

    def updated(self, /, **changes: Any) -> Self:
        for name in changes:
            require_choice("setting", name, [field.name for field in fields(self)])
        return replace(self, **changes)


def _checked(name: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        require_choice(name, value, get_args(hint))
    elif hint is bool:
        require(isinstance(value, bool), f"The setting {name} must be true or false, not {value!r}.")
    elif get_origin(hint) is Annotated:
        kind, allowed = get_args(hint)
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        noun = "a whole number" if kind is int else "a number"
        require(is_number and value in allowed, f"The setting {name} must be {noun} {allowed}, not {value!r}.")
        return kind(value)
    return frozen(value)


def frozen(value: Any) -> Any:
    """JSON turns tuples into lists, but compiled code needs settings that can be hashed."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value
