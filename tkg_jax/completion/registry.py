"""The parts of training by name, and how users add their own. `docs/plugins.md` has examples."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jaxtyping import Array, Int

from tkg_jax._util.errors import require
from tkg_jax._util.plugins import remember
from tkg_jax.completion.losses import LOSSES, Contrast, Loss
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.runs.registry import SCORING_MODELS

if TYPE_CHECKING:
    from tkg_jax.completion.examples import Examples, Negatives


class Sampling(NamedTuple):
    """What a user's sampler may read, beside its batch."""

    count: int  # type: ignore[assignment]
    """The negatives to draw for each query."""
    model: ScoringModel
    """Bound to its current weights. No gradient flows through the draw."""
    examples: Int[Array, "examples 4"] | None
    """The training facts and their inverses. Outside `train`, they are there if the step was given them."""


Sampler = Callable[[Array, "Examples", Sampling], "Int[Array, 'batch count'] | Negatives"]


BUILT_IN_SAMPLERS = "uniform", "frequency", "self-adversarial", "wgan", "none"
OWN_SAMPLERS: dict[str, Sampler] = {}
BACKBONES = {name: SCORING_MODELS[name] for name in ("ttranse", "ta-distmult", "de-simple")}
_BUILT_IN: dict[str, Collection[str]] = {
    "loss": tuple(LOSSES),
    "sampler": BUILT_IN_SAMPLERS,
    "backbone": (*BACKBONES, "critic"),
}


def register_loss(name: str, loss: Callable[[Contrast, float], Loss]) -> None:
    """Add a loss for completion models, as a value of the setting `loss`.

    Args:
        name: what the setting calls it.
        loss: from the scores of facts and their negatives, and the setting `margin`, to a loss per fact.
    """
    _register("loss", name, loss, LOSSES)


def register_sampler(name: str, sampler: Sampler) -> None:
    """Add a way to draw negatives, as a value of the setting `sampler`.

    Args:
        name: what the setting calls it.
        sampler: from a key, a batch and a `Sampling`, to entities' ids of shape [batch, count], or to `Negatives`.
    """
    _register("sampler", name, sampler, OWN_SAMPLERS)


def register_backbone(name: str, backbone: type[ScoringModel]) -> None:
    """Add a way for the generator to embed a query, as a value of the setting `backbone`.

    Args:
        name: what the setting calls it.
        backbone: a `ScoringModel` that makes `self.entity` and defines `features`. It need not score.
    """
    is_model = isinstance(backbone, type) and issubclass(backbone, ScoringModel)
    require(
        is_model and backbone.features is not ScoringModel.features,
        f"What was given for {name!r} is no backbone. Give a subclass of ScoringModel that defines features.",
    )
    _register("backbone", name, backbone, BACKBONES)


def put(table: dict[str, Any], name: str, part: Any) -> None:
    """Compiled code knows a part by its name, and so must be dropped when the name gets a new meaning."""
    if table.get(name, part) != part:
        jax.clear_caches()
    table[name] = part


def _register(kind: str, name: str, part: Any, table: dict[str, Any]) -> None:
    require(isinstance(name, str) and name, f"The name of a {kind} must be text, not {name!r}.")
    require(callable(part), f"What was given for the {kind} {name!r} cannot be called. Give a function.")
    require(name not in _BUILT_IN[kind], f"The name {name!r} belongs to a built-in {kind}. Choose another.")
    put(table, name, part)
    remember(kind, name, part)
