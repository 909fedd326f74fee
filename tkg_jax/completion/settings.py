"""How a scoring model is trained. `docs/completion.md` explains the choices."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.settings import Count, Positive, Settings, Share, Weight
from tkg_jax.completion.losses import LOSSES
from tkg_jax.completion.registry import BACKBONES, BUILT_IN_SAMPLERS, OWN_SAMPLERS
from tkg_jax.training.optimizers import Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Settings):
    recipe: Literal["default", "published", "wasserstein", "wgan", "paper"] = "default"
    epochs: Count = 50
    validate_every: Count = 5
    batch_size: Count = 512
    """Queries per step, over all devices."""
    both_sides: bool = True
    """Ask for each fact's object and subject in an epoch, and not for one of them at random."""
    batch_by_time: bool = False
    """Fill each batch from one time, which lets a diachronic model score all entities in one product."""

    sampler: str = "none"
    negatives: Count = 64
    adversarial_scale: Weight = 1.0
    """The self-adversarial sampler weights its negatives by the softmax of their scores times this."""
    loss: str = "softmax"
    margin: Weight = 1.0
    n3: Weight = 0.0
    smoothness: Weight = 0.0
    constraint: Literal["none", "clip", "norm"] = "none"
    """After each step, keep every weight (clip) or every row's length (norm) within `bound`."""
    bound: Positive = 1.0
    bounds: str = ""
    """Tables with a bound of their own, as in `time:0.1,relation:2`."""
    optimizer: Optimizer = "adagrad"
    learning_rate: Positive = 0.1
    schedule: Schedule = "constant"

    critic_steps: Count = 5
    backbone: str = "ttranse"
    """Whose embeddings of the query the generator reads. With `critic`, it has none of its own."""
    generator_dim: Count = 100
    generator_optimizer: Optimizer = "same"
    generator_learning_rate: Positive = 0.1
    generator_gradient: Literal["straight-through", "exact"] = "straight-through"
    """`exact` differentiates the expected score, for which the critic must score all entities."""
    relaxation: Literal["all", "drawn"] = "all"
    """The entities that the Gumbel-Softmax spans: all, or the `negatives` with the highest noisy logits."""
    temperature: Positive = 1.0
    """Of the Gumbel-Softmax."""
    entropy_bonus: Weight = 0.0
    mask: Literal["none", "same-time", "any-time"] = "same-time"
    """The training answers that the generator may not propose."""
    uniform_share: Share = 0.0
    """The chance that a negative is drawn uniformly, in place of a generated or frequent one."""
    correct_proposal: bool = False
    """With the softmax loss, lower each score by the log of its chance of being drawn."""

    traced: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "generator_learning_rate", "n3", "smoothness"),
        *("margin", "bound", "temperature", "adversarial_scale"),
    )

    @property
    def relaxes_drawn(self) -> bool:
        return self.generator_gradient == "straight-through" and self.relaxation == "drawn"

    @property
    def bound_by_table(self) -> dict[str, float]:
        pairs = [entry.partition(":") for entry in self.bounds.split(",") if entry.strip()]
        return {name.strip(): float(bound) for name, _, bound in pairs}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("sampler", self.sampler, [*BUILT_IN_SAMPLERS, *OWN_SAMPLERS])
        require_choice("loss", self.loss, LOSSES)
        require_choice("backbone", self.backbone, [*BACKBONES, "critic"])
        require(
            self.optimizer.function,
            f"Only a generator or a forecaster takes the optimizer {self.optimizer!r}. Choose another, such as adam.",
        )
        require(
            self.generator_optimizer != "own", "A generator has no optimizer of its own. Choose another, such as same."
        )
        require(
            self._has_sound_bounds(),
            f"The setting bounds must give tables and numbers above 0, as in time:0.1,relation:2, not {self.bounds!r}.",
        )
        require(
            self.loss != "wasserstein" or self.constraint != "none",
            "The Wasserstein loss is unbounded without a constraint. Set constraint to clip or norm.",
        )
        require(
            not (self.sampler == "wgan" and self.relaxes_drawn and self.negatives == 1),
            "A Gumbel-Softmax over one drawn entity has no gradient. Raise negatives, or set relaxation to all.",
        )

    def _has_sound_bounds(self) -> bool:
        try:
            return isinstance(self.bounds, str) and all(0 < bound < math.inf for bound in self.bound_by_table.values())
        except ValueError:
            return False
