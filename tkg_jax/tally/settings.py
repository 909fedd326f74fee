"""Tally's settings."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from tkg_jax._util.settings import Count, CountOrZero, Positive, Range, Settings, Weight
from tkg_jax.tally import evidence as e
from tkg_jax.training.optimizers import Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class TallySettings(Settings):
    """The same for both tasks."""

    epochs: CountOrZero = 2
    """With 0, the run keeps the weights that it starts from."""
    steps_per_epoch: Count = 300
    """Or as many as one pass over the training facts takes, in both directions, if that is fewer."""
    batch_size: Count = 256
    """Queries per step, over all devices."""
    learning_rate: Positive = 0.002
    weight_decay: Weight = 0.05
    leniency: Annotated[float, Range(0.01, 0.9)] = 0.15
    """See `tally_step`."""
    optimizer: Optimizer = "own"
    schedule: Schedule = "cosine"
    pretrained: bool = True
    """Start from the weights that ship with the package, and not from random ones."""
    validation_facts: Count = 10_000
    """Training validates on a fixed sample of at most so many facts."""
    predict_relations: bool = False
    """In completion: `evaluate` also ranks each fact's relation."""
    ties: e.Ties = "names"
    """Facts of one time are ordered by a hash of their names, or of their ids: a benchmark's ids never move."""
    without: Literal["nothing", e.Kind, "counts"] = "nothing"
    """A kind of evidence to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay", "leniency"
