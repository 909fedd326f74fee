"""Tally's settings."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tkg_jax._util.settings import Count, CountOrZero, Positive, Range, Settings, Weight
from tkg_jax.tally import columns as col
from tkg_jax.tally.added import ADDED_COLUMNS
from tkg_jax.tally.network import SCORERS
from tkg_jax.training.optimizers import Optimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class TallySettings(Settings):
    """The settings of `tally` and of `tally-completion`."""

    epochs: CountOrZero = 2
    """A run of 0 epochs keeps the weights that it starts from."""
    steps_per_epoch: Count = 300
    """An epoch ends sooner once it has drawn as many queries as there are: two for each training fact."""
    batch_size: Count = 256
    """Queries per step, over all devices."""
    learning_rate: Positive = 0.002
    weight_decay: Weight = 0.05
    leniency: Annotated[float, Range(0.01, 0.9)] = 0.15
    """How much less the loss minds answers that the evidence cannot predict. See `tally_step`."""
    optimizer: Optimizer = "own"
    schedule: Schedule = "cosine"
    pretrained: bool = True
    """Start from the weights that ship with the package, and not from random ones."""
    validation_facts: Count = 10_000
    """Training validates on a fixed sample of at most so many facts."""
    predict_relations: bool = False
    """Whether `evaluate` also ranks each fact's relation. Only completion can."""
    ties: col.Ties = "names"
    """Facts of one time are ordered by a hash of their names, or of their ids: a benchmark's ids never move."""
    without: Literal["nothing", col.Kind, "counts"] = "nothing"
    """A kind of evidence to leave out, for ablations."""
    scorer: Annotated[Any, SCORERS] = "tally"
    """The network that compares the candidates: the built-in one, or one from `register_scorer`."""
    columns: Annotated[Any, ADDED_COLUMNS] = "none"
    """The names of the columns to add to the evidence, joined by `+`. By default, those of the graph's features."""
    shortest_scale: Annotated[float, Range(1e-9, col.SCALES[0])] = col.SCALES[0]
    longest_scale: Annotated[float, Range(col.SCALES[-1])] = col.SCALES[-1]
    """The span of the scales, in units of time. By default it follows the data. A wider one adds a stream's columns."""

    traced: ClassVar = "learning_rate", "weight_decay", "leniency"

    @property
    def span(self) -> tuple[float, float]:
        return self.shortest_scale, self.longest_scale
