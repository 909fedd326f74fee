"""Optax objects among the settings. A manifest cannot hold them, so it holds a name that stands for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optax

from tkg_jax._util.errors import require
from tkg_jax.completion.registry import PASSED, SCHEDULES, put
from tkg_jax.training.optimizers import OPTIMIZERS

_KEYWORD_OF = {"optimizer": "optimizer", "schedule": "learning_rate"}
"""For each setting that can say `PASSED`, the keyword of `train` that takes the object."""


def with_objects_named(changes: Mapping[str, Any]) -> dict[str, Any]:
    changes, optimizer = dict(changes), changes.get("optimizer")
    require_objects_again(changes, changes)
    if isinstance(optimizer, optax.GradientTransformation):
        require(
            not changes.keys() & {"learning_rate", "schedule"},
            "The optimizer holds its own rate. Leave learning_rate and schedule out, or pass a function such as "
            "optax.adam, without calling it.",
        )
        optimizer = _Always(optimizer)
    if callable(optimizer):
        put(OPTIMIZERS, PASSED, optimizer)
        changes["optimizer"] = PASSED
    if callable(changes.get("learning_rate")):
        put(SCHEDULES, PASSED, _Always(changes.pop("learning_rate")))
        changes["schedule"] = PASSED
    return changes


def require_objects_again(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    for setting, keyword in _KEYWORD_OF.items():
        given = changes.get(keyword)
        require(
            settings.get(setting) != PASSED or callable(given) or isinstance(given, optax.GradientTransformation),
            f"The {setting} is an object that was passed to `train`. Pass it again, as `train(..., {keyword}=...)`.",
        )


@dataclass(frozen=True)
class _Always:
    """Makes the same object from any arguments. Two of them are equal if their objects are."""

    made: Any

    def __call__(self, *_: Any) -> Any:
        return self.made
