"""Where a search looks: a range or a list of values for each setting."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args, get_type_hints

import optax
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.settings import Settings
from tkg_jax._util.text import parse_value
from tkg_jax.completion.settings import CompletionSettings, unread
from tkg_jax.forecasting.cygnet import CyGNetSettings

Space = dict[str, BaseDistribution]
Values = BaseDistribution | str | Sequence[Any]
"""One of Optuna's distributions, a list of choices, or text: `a,b,c`, `LOW:HIGH` or `LOW:HIGH:log`."""

_FACTOR = 10
"""The default space reaches this far above and below each default."""
_DROPOUT = 0.05, 0.5
"""Not down to 0, where the step has no dropout and is compiled anew."""


def default_space(settings: Settings, fixed: Mapping[str, Any]) -> Space:
    """Return a range for each traced hyperparameter that the run uses. Trials can then share their compiled code."""
    rates = settings.traced_values()
    ignored = unread(settings, rates) if isinstance(settings, CompletionSettings) else {}
    if isinstance(fixed.get("optimizer"), optax.GradientTransformation):
        rates.pop("learning_rate")  # That optimizer holds its own.
    space: Space = {}
    for name, default in rates.items():
        if name == "dropout":
            space[name] = FloatDistribution(min(_DROPOUT[0], default), max(_DROPOUT[1], default))
        elif name == "alpha" and isinstance(settings, CyGNetSettings):
            space[name] = FloatDistribution(0, 1)
        elif default and name not in ignored:
            allowed = get_args(get_type_hints(type(settings), include_extras=True)[name])[-1:]
            low, high = (allowed[0].low, allowed[0].high) if allowed else (0, math.inf)
            space[name] = FloatDistribution(max(default / _FACTOR, low), min(default * _FACTOR, high), log=True)
    return {name: values for name, values in space.items() if name not in fixed}


def own_space(wanted: Mapping[str, Values], settings: Settings, fixed: Mapping[str, Any]) -> Space:
    space: Space = {}
    for name, values in wanted.items():
        require(name not in fixed, f"{name} is both set and searched. Leave one of them out.")
        require(
            name not in ("seed", "train_on") and not name.startswith("validation_"),
            f"Trials must share {name}. Set it instead.",
        )
        is_whole = type(getattr(settings, name, None)) is int
        space[name] = _distribution(name, values, is_whole)
        for value in _extremes(space[name]):
            settings.require_fitting(name, value)
    return space


def _distribution(name: str, values: Values, is_whole: bool) -> BaseDistribution:
    if isinstance(values, BaseDistribution):
        return values
    try:
        if not isinstance(values, str):
            return CategoricalDistribution(list(values))
        if ":" not in values:
            return CategoricalDistribution([parse_value(choice) for choice in values.split(",")])
        low, high, *scale = (part.strip().lower() for part in values.split(":"))
        is_log = {(): False, ("log",): True}[tuple(scale)]
        if is_whole:
            return IntDistribution(int(low), int(high), log=is_log)
        return FloatDistribution(float(low), float(high), log=is_log)
    except (ValueError, KeyError, TypeError):
        raise TkgError(
            f"{values!r} is no range for {name}. Write choices as 32,64, or LOW:HIGH, or above 0 also LOW:HIGH:log."
        ) from None


def _extremes(values: BaseDistribution) -> Sequence[Any]:
    if isinstance(values, FloatDistribution | IntDistribution):
        return values.low, values.high
    return values.choices if isinstance(values, CategoricalDistribution) else ()
