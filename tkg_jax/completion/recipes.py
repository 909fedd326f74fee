"""Choosing a scoring model's settings. A recipe changes the model's defaults, and the user changes the recipe.

The model's own fields join the trainer's settings, so that users see one flat list.
"""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, get_type_hints

from tkg_jax._util.errors import require, require_choice
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.scoring import Recipe, ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.wgan.registry import GENERATORS

_TRAINER_SETTINGS = {field.name for field in dataclasses.fields(CompletionSettings)}
_FIELDS_THAT_ARE_NO_SETTINGS = "sizes", "parent", "name"

_PAPER = dict(
    # Stated in the paper.
    dim=100,
    batch_size=512,
    epochs=500,
    validate_every=100,
    patience=5,
    optimizer="adagrad",
    learning_rate=1e-4,
    generator_learning_rate=1e-3,
    sampler="wgan",
    loss="wasserstein",
    # Our reconstruction.
    negatives=1,
    both_sides=False,
    batch_by_time=False,
    constraint="clip",
    bound=1.0,
    bounds="",
    mask="none",
    dropout=0.0,
    n3=0.0,
    smoothness=0.0,
)
_PAPER_ON_GDELT = dict(learning_rate=1e-3, generator_learning_rate=1e-2)

_WGAN = dict(
    sampler="wgan",
    loss="softmax",
    negatives=8,
    batch_size=512,
    both_sides=False,
    batch_by_time=False,
    optimizer="adagrad",
    learning_rate=0.1,
    generator_dim=32,
    entropy_bonus=1.0,
    uniform_share=0.25,
)

_WASSERSTEIN: Recipe = dict(
    # The paper's objective.
    sampler="wgan",
    loss="wasserstein",
    constraint="clip",
    generator_gradient="straight-through",
    # What makes it learn at any scale: `docs/wgan.md` gives the reason for each.
    lipschitz=3.0,
    standardise=True,
    entropy_bonus=0.3,
    backbone="critic",
    relaxation="drawn",
    temperature=10.0,
    mask="none",
    critic_steps=1,
    negatives=16,
    uniform_share=0.0,
    generator_candidates=1024,
    generator_optimizer="adam",
    generator_learning_rate=0.004,
    # The paper's sizes. Training ends when validation stops rising.
    dim=100,
    batch_size=512,
    both_sides=False,
    batch_by_time=False,
    schedule="constant",
    epochs=100,
    validate_every=3,
    patience=4,
)
"""The wasserstein recipe. The critic keeps the optimizer, the rate and the regularisers of its default recipe."""

_LOOSE_BOUND = 3.0
"""The wasserstein recipe clips the weights to this, if the critic's default recipe has no bound of its own."""

_FREQUENCY_SAMPLING = dict(correct_proposal=True, uniform_share=_WGAN["uniform_share"])
"""What the frequency and shared samplers add to a default recipe: importance weights, and some uniform negatives."""

_NO_EARLY_STOP = dict(patience=1000)
"""Published recipes do not stop early, since most authors train to the last epoch and then choose the best."""


def choose_settings(model: type[ScoringModel], data: str, changes: Mapping[str, Any]) -> CompletionSettings:
    """Return the model's settings under the chosen recipe, with the user's changes.

    Asking for the wgan sampler selects the wgan recipe, unless another is named. A generator may change the recipe.
    """
    recipe = changes.get("recipe", "wgan" if changes.get("sampler") == "wgan" else "default")
    sampler = changes.get("sampler", model.defaults.get("sampler"))
    recipes = {
        "published": _published(model, data) if recipe == "published" else {},
        "default": {**_FREQUENCY_SAMPLING, **model.defaults} if sampler in ("frequency", "shared") else {},
        "wasserstein": _wasserstein(model, changes) if recipe == "wasserstein" else {},
        "wgan": {**_WGAN, **model.wgan_defaults},
        "paper": _PAPER | (_PAPER_ON_GDELT if data == "gdelt500" else {}),
    }
    require_choice("recipe", recipe, recipes)
    ours = {} if recipe == "published" else model.defaults
    chosen = {**ours, **recipes[recipe], "recipe": recipe}
    if {**chosen, **changes}.get("sampler") == "wgan" and "generator" in changes:
        chosen |= getattr(GENERATORS.resolve(changes["generator"]).function, "defaults", {})
    return settings_class(model)().updated(**{**chosen, **changes})  # type: ignore[arg-type]


def _wasserstein(model: type[ScoringModel], changes: Mapping[str, Any]) -> Recipe:
    if "bound" not in model.defaults:
        return {"bound": _LOOSE_BOUND, **_WASSERSTEIN, **model.wasserstein_defaults}
    return {**_WASSERSTEIN, "lipschitz": _lipschitz_under_clipping(model, changes), **model.wasserstein_defaults}


def _lipschitz_under_clipping(model: type[ScoringModel], changes: Mapping[str, Any]) -> float:
    """Return the setting `lipschitz` for a critic with clipped weights, whose scores grow with its width.

    Above the recipe's width it grows with the square of the width, which validated better than a linear rule. A
    Euclidean critic collapsed under that rule, and keeps the usual value. See `docs/results/adversarial.md`.
    """
    dim = changes.get("dim", model.wasserstein_defaults.get("dim", _WASSERSTEIN["dim"]))
    settings_class(model)().require_fitting("dim", dim)  # type: ignore[arg-type]
    is_euclidean = changes.get("norm", getattr(model, "norm", None)) == "l2"
    widening = 1 if is_euclidean else max(1, dim / _WASSERSTEIN["dim"])
    return widening**2 * _WASSERSTEIN["lipschitz"]


def _published(model: type[ScoringModel], data: str) -> Recipe:
    others = [name for name, other in SCORING_MODELS.items() if other.published]
    require(
        model.published,
        f"{model.__name__} has no published recipe. Leave the recipe out, or choose from {', '.join(others)}.",
    )
    return _NO_EARLY_STOP | dict(model.published[published_for(model, data)])


def published_for(model: type[ScoringModel], data: str) -> str:
    """Return the name of the benchmark whose published settings are used for this data."""
    return data if data in model.published else next(iter(model.published))


def setting_names(model: type[ScoringModel]) -> dict[str, str]:
    """Map each field of the model to its setting's name, which gets `model_` in front if the trainer has it too."""
    own = [field.name for field in dataclasses.fields(model) if field.name not in _FIELDS_THAT_ARE_NO_SETTINGS]
    return {name: f"model_{name}" if name in _TRAINER_SETTINGS else name for name in own}


@cache
def settings_class(model: type[ScoringModel]) -> type[CompletionSettings]:
    """Return a subclass of `CompletionSettings` that also has the model's own fields.

    It is made once per model, so that equal settings compare equal and share compiled code.
    """
    fields = {field.name: field for field in dataclasses.fields(model)}
    own = [
        (setting, _type_of(model, fields[name]), fields[name].default) for name, setting in setting_names(model).items()
    ]
    # Pickle cannot find a class that is made here, but it can find the model.
    namespace: dict[str, Any] = {"__reduce__": lambda settings: (_restore_settings, (model, vars(settings)))}
    # A user's model may branch on its dropout, as Flax's own layer does, so there it cannot be traced.
    if model.__module__.startswith("tkg_jax."):
        namespace["traced"] = (*CompletionSettings.traced, "dropout")
    return dataclasses.make_dataclass(
        f"{model.__name__}Settings", own, bases=(CompletionSettings,), namespace=namespace, frozen=True, kw_only=True
    )


def _restore_settings(model: type[ScoringModel], values: dict[str, Any]) -> CompletionSettings:
    """Restore settings for `pickle` and `copy`. It skips their checks, since a copy may hold JAX's tracers."""
    settings = object.__new__(settings_class(model))  # type: ignore[arg-type]
    vars(settings).update(values)
    return settings


def _type_of(model: type[ScoringModel], field: dataclasses.Field) -> Any:
    """Return a field's type. An annotation that is a string is resolved in the module that declared the field."""
    owner = next(base for base in model.__mro__ if field.name in inspect.get_annotations(base))
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    annotated = SimpleNamespace(__annotations__={field.name: field.type})
    return get_type_hints(annotated, scope, include_extras=True)[field.name]
