"""Named settings for scoring models. A recipe changes the model's defaults, and the user changes the recipe."""

from collections.abc import Mapping
from typing import Any

from tkg_jax._util.errors import require, require_choice
from tkg_jax.completion.model_settings import settings_class
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings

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

_WASSERSTEIN = dict(
    # The paper's objective.
    sampler="wgan",
    loss="wasserstein",
    constraint="clip",
    generator_gradient="straight-through",
    # What makes it learn: `docs/wgan.md` gives the reason for each.
    backbone="critic",
    relaxation="drawn",
    temperature=10.0,
    entropy_bonus=1.0,
    mask="none",
    critic_steps=1,
    negatives=16,
    generator_optimizer="adagrad",
    generator_learning_rate=0.1,
    # A budget of minutes on a CPU.
    dim=50,
    epochs=12,
    validate_every=2,
    batch_size=512,
    both_sides=False,
    batch_by_time=False,
    optimizer="adagrad",
    learning_rate=0.1,
)

_FREQUENCY = dict(correct_proposal=True, uniform_share=_WGAN["uniform_share"])
"""What the frequency sampler brings to a default recipe: the correction of the wgan recipe's generator."""

_NO_EARLY_STOP = dict(patience=1000)
"""Most authors train to the last epoch, and then choose the best."""


def choose_settings(model: type[ScoringModel], data: str, changes: Mapping[str, Any]) -> CompletionSettings:
    """Asking for the wgan sampler brings the wgan recipe, unless another is named."""
    recipe = changes.get("recipe", "wgan" if changes.get("sampler") == "wgan" else "default")
    sampler = changes.get("sampler", model.defaults.get("sampler"))
    recipes = {
        "published": _published(model, data) if recipe == "published" else {},
        "default": {**_FREQUENCY, **model.defaults} if sampler == "frequency" else {},
        "wasserstein": {**_WASSERSTEIN, **(model.wasserstein_defaults or {})},
        "wgan": {**_WGAN, **model.wgan_defaults},
        "paper": _PAPER | (_PAPER_ON_GDELT if data == "gdelt500" else {}),
    }
    require_choice("recipe", recipe, recipes)
    tuned = [name for name, other in SCORING_MODELS.items() if other.wasserstein_defaults is not None]
    require(
        recipe != "wasserstein" or model.wasserstein_defaults is not None,
        f"{model.__name__} has no wasserstein recipe. Leave the recipe out, or choose from {', '.join(tuned)}.",
    )
    ours = {} if recipe == "published" else model.defaults
    return settings_class(model)().updated(**{**ours, **recipes[recipe], "recipe": recipe, **changes})


def _published(model: type[ScoringModel], data: str) -> Mapping[str, Any]:
    others = [name for name, other in SCORING_MODELS.items() if other.published]
    require(
        model.published,
        f"{model.__name__} has no published recipe. Leave the recipe out, or choose from {', '.join(others)}.",
    )
    return _NO_EARLY_STOP | dict(model.published[published_for(model, data)])


def published_for(model: type[ScoringModel], data: str) -> str:
    """The benchmark whose published settings this data gets."""
    return data if data in model.published else next(iter(model.published))
