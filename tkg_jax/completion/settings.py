"""How a scoring model is trained. `docs/completion.md` explains the choices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal

from tkg_jax._util.errors import require
from tkg_jax._util.plugins import REGISTERED
from tkg_jax._util.settings import PASSED, Count, CountOrZero, Positive, Settings, Share, Weight
from tkg_jax.completion.objective import CONSTRAINTS, LOSSES, parse_bounds
from tkg_jax.completion.samplers import SAMPLERS
from tkg_jax.completion.wgan.gradients import GRADIENTS, RELAXATIONS
from tkg_jax.completion.wgan.known import MASKS
from tkg_jax.completion.wgan.registry import BACKBONES, GENERATORS
from tkg_jax.training.optimizers import Optimizer, Schedule

_PLUGIN = "a plug-in"
# A field's metadata names the settings on which its effect depends, each with the values under which it has one.
_SAMPLED = {"sampler": ("uniform", "frequency", "shared", "self-adversarial", "wgan", _PLUGIN)}
_NOT_UNIFORM = {"sampler": ("frequency", "shared", "wgan")}
_CONSTRAINED = {"constraint": ("clip", "norm", _PLUGIN)}
_WGAN = {"sampler": ("wgan",)}
_OWN_BACKBONE = _WGAN | {"backbone": ("ttranse", "ta-distmult", "de-simple", "distmult", _PLUGIN)}
_STRAIGHT_THROUGH = _WGAN | {"generator_gradient": ("straight-through", _PLUGIN)}


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Settings):
    """How a scoring model is trained: its parts, and their numbers.

    A part, such as `sampler`, `loss`, `generator` or `generator_gradient`, takes a name or the object itself, as in
    `CompletionSettings(loss=my_loss)`. A name is looked up here, once, and the steps get the object.
    """

    recipe: Literal["default", "published", "wasserstein", "wgan", "paper"] = "default"
    epochs: Count = 50
    validate_every: Count = 5
    batch_size: Count = 512
    """The number of queries in a step, over all devices."""
    both_sides: bool = True
    """Ask for each fact's object and subject in an epoch, and not for one of them at random."""
    batch_by_time: bool = False
    """Fill each batch from one time, which lets a diachronic model score all entities in one product."""

    sampler: Annotated[Any, SAMPLERS] = "none"
    negatives: Count = field(default=64, metadata=_SAMPLED)
    hard_negatives: Count = field(default=4, metadata={"sampler": ("shared",)})
    """How many of the batch's shared `negatives` each query draws, by their scores, to take the gradient."""
    adversarial_scale: Weight = field(default=1.0, metadata={"sampler": ("self-adversarial",)})
    """The self-adversarial sampler weights its negatives by the softmax of their scores times this."""
    loss: Annotated[Any, LOSSES] = "softmax"
    margin: Weight = field(default=1.0, metadata={"loss": ("margin", "logistic", _PLUGIN)})
    lipschitz: Weight = field(default=0.0, metadata={"loss": ("wasserstein",)})
    """Under the Wasserstein loss, a fact that leads a negative by more than this is penalised. 0 sets no limit."""
    n3: Weight = 0.0
    smoothness: Weight = 0.0
    constraint: Annotated[Any, CONSTRAINTS] = "none"
    """After each step, keep every weight (clip) or every row's length (norm) within `bound`."""
    bound: Positive = field(default=1.0, metadata=_CONSTRAINED)
    bounds: str = field(default="", metadata=_CONSTRAINED)
    """The tables with a bound of their own, as in `time:0.1,relation:2`."""
    optimizer: Optimizer = "adagrad"
    learning_rate: Positive = 0.1
    schedule: Schedule = "constant"

    generator: Annotated[Any, GENERATORS] = field(default="linear", metadata=_WGAN)
    """The model that proposes negatives: `linear`, which is the paper's, or `kbgan`."""
    critic_steps: Count = field(default=5, metadata=_WGAN)
    backbone: Annotated[Any, BACKBONES] = field(default="ttranse", metadata=_WGAN)
    """The model whose embeddings of the query the generator reads. Under `critic`, it has none of its own."""
    generator_dim: Count = field(default=100, metadata=_OWN_BACKBONE)
    generator_candidates: CountOrZero = field(default=0, metadata=_WGAN)
    """Each batch, or under KBGAN each query, draws its negatives among at most so many random entities. 0 takes all."""
    generator_optimizer: Optimizer = field(default="same", metadata=_WGAN)
    generator_learning_rate: Positive = field(default=0.1, metadata=_WGAN)
    generator_gradient: Annotated[Any, GRADIENTS] = field(default="straight-through", metadata=_WGAN)
    """Also `reinforce`, or `exact`, which differentiates the expected score and so scores all candidates."""
    relaxation: Annotated[Any, RELAXATIONS] = field(default="all", metadata=_STRAIGHT_THROUGH)
    """The entities that the Gumbel-Softmax spans: all candidates, or the `negatives` with the highest noisy logits."""
    temperature: Positive = field(default=1.0, metadata=_STRAIGHT_THROUGH)
    """The temperature of the Gumbel-Softmax."""
    entropy_bonus: Weight = field(default=0.0, metadata=_WGAN)
    standardise: bool = field(default=False, metadata=_STRAIGHT_THROUGH | {"relaxation": ("drawn",)})
    """Give the generator the critic's scores, and its query vector, on a scale of 1."""
    mask: Annotated[Any, MASKS] = field(default="same-time", metadata=_WGAN)
    """The training answers that the generator may not propose."""
    uniform_share: Share = field(default=0.0, metadata=_NOT_UNIFORM)
    """The probability that a negative is drawn uniformly, in place of a generated or frequent one."""
    correct_proposal: bool = field(default=False, metadata=_NOT_UNIFORM | {"loss": ("softmax",)})
    """Lower each score in the softmax loss by the log of its probability of being drawn."""

    traced: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "generator_learning_rate", "n3", "smoothness"),
        *("margin", "lipschitz", "bound", "temperature", "adversarial_scale", "entropy_bonus"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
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
            self.loss != "wasserstein" or self.constraint != "none" or self.lipschitz,
            "The Wasserstein loss is unbounded without a constraint. Set constraint to clip or norm, or set lipschitz.",
        )
        relaxes_drawn = self.generator_gradient == "straight-through" and self.relaxation == "drawn"
        require(
            not (self.sampler == "wgan" and relaxes_drawn and self.negatives == 1),
            "A Gumbel-Softmax over one drawn entity has no gradient. Raise negatives, or set relaxation to all.",
        )

    def _has_sound_bounds(self) -> bool:
        try:
            return isinstance(self.bounds, str) and all(
                0 < bound < math.inf for bound in parse_bounds(self.bounds).values()
            )
        except ValueError:
            return False


def unread(settings: CompletionSettings, given: Iterable[str]) -> dict[str, str]:
    """Return each of the given settings that has no effect, with a message that says why."""
    conditions = {setting.name: setting.metadata for setting in fields(settings)}
    messages: dict[str, str] = {}
    for name in given:
        for switch, values in conditions.get(name, {}).items():
            value = getattr(settings, switch)
            is_own = value == PASSED or (switch, value) in REGISTERED
            if name not in messages and (_PLUGIN if is_own else value) not in values:
                messages[name] = (
                    f"The setting {name} has no effect while {switch} is {value}. "
                    f"Leave it out, or set {switch} to {' or '.join(values)}."
                )
    return messages
