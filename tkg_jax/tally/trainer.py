"""Training Tally, for either task. Threads count the next batches while the device takes a step."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import PyTree

from tkg_jax._util.errors import counted, require, warn_of
from tkg_jax._util.progress import Report
from tkg_jax._util.settings import PASSED
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.data.graph import Graph
from tkg_jax.predictor import Predictor
from tkg_jax.tally.added import added_names, feature_columns
from tkg_jax.tally.columns import COLUMNS, STREAM_NAMES, USUAL_SPAN, TallyBatch
from tkg_jax.tally.epoch import as_plan, initial_state, train_steps
from tkg_jax.tally.guard import edge_list_of, overlapping_source, pretraining_sources
from tkg_jax.tally.network import tally_step, weight_shapes
from tkg_jax.tally.pretrained import fits, pretrained_weights, starting_weights
from tkg_jax.tally.scales import span_of_scales
from tkg_jax.tally.settings import TallySettings
from tkg_jax.tally.threads import in_threads
from tkg_jax.tasks import Completion
from tkg_jax.training import devices
from tkg_jax.training.sharing import shared_property
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Figures, IsNewcomer, Trainer

if TYPE_CHECKING:
    from tkg_jax.tally.evidence import EvidenceCounter


FEWEST_FACTS = 200
"""On fewer facts, most rules rest on one or two examples, and training on them would only add noise."""
_LARGE_GRAPH, _STEPS_ON_A_LARGE_GRAPH = 250_000, 900
"""Past so many training facts, the validation MRR still rises after the usual number of steps."""


class TallyTrainer(Trainer[TallySettings]):
    """Tally as a forecaster. Its index and rules are counted from the run's facts, so only the scorer is saved."""

    first_epoch = 0
    overlapping_tgb_sets: ClassVar[tuple[str, ...]] = "tkgl-icews", "tkgl-smallpedia", "tkgl-wikidata"
    """The pretraining has seen events that these hold out. Their files name no entity, so only the title tells."""

    def __init__(self, model: str, graph: Graph, settings: TallySettings) -> None:
        super().__init__(model, graph, settings)
        # A step draws its queries, of which a fact gives two.
        self.facts_per_epoch = min(self.facts_per_epoch, settings.steps_per_epoch * settings.batch_size / 2)

    @classmethod
    def overlap_with_pretraining(cls, graph: Graph) -> str | None:
        """Return the source, if any, in which the pretrained weights may have seen the graph's held-out facts."""
        if graph.name in cls.overlapping_tgb_sets:
            return graph.name
        return edge_list_of(graph) or overlapping_source(graph, pretraining_sources(cls.task_type.forecasts))

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> TallySettings:
        has_span = changes.keys() >= {"shortest_scale", "longest_scale"}
        shortest, longest = USUAL_SPAN if has_span else span_of_scales(graph)
        defaults = TallySettings(columns=feature_columns(graph), shortest_scale=shortest, longest_scale=longest)
        if graph.name in CATALOGUE or graph.reading.get("tgb"):
            defaults = defaults.updated(ties="ids")
        if len(graph.train) > _LARGE_GRAPH:
            defaults = defaults.updated(steps_per_epoch=_STEPS_ON_A_LARGE_GRAPH)
        settings = defaults.updated(**changes)
        require(settings.optimizer != "same", "Only a generator takes the optimizer 'same'. Choose another.")
        require(
            not (settings.predict_relations and cls.task_type.forecasts),
            "tally ranks relations by its forecasts. Leave predict_relations out.",
        )
        settings = settings.updated(pretrained=cls._starts_pretrained(graph, settings, "pretrained" in changes))
        is_tiny = len(graph.train) + len(graph.observed) < FEWEST_FACTS
        return settings.updated(epochs=0) if is_tiny and settings.pretrained else settings

    @classmethod
    def _starts_pretrained(cls, graph: Graph, settings: TallySettings, is_chosen: bool) -> bool:
        """Check the scorer, and return whether it starts from the pretrained weights. It does where it can."""
        require(settings.scorer != PASSED, "A run cannot open without its scorer. Register it with register_scorer.")
        columns = _count_columns(graph, settings)
        has_layers = settings.scorer == "tally" or fits(
            weight_shapes(settings.scorer.function, columns),
            pretrained_weights(settings, cls.task_type.forecasts, columns),
        )
        if not is_chosen:
            return has_layers and not cls.overlap_with_pretraining(graph)
        require(
            has_layers or not settings.pretrained,
            f"The scorer {settings.scorer!r} lacks the layers of the pretrained weights. Leave pretrained out.",
        )
        return settings.pretrained

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        is_by_default = not (self.settings.pretrained or "pretrained" in changes)
        if is_by_default and (source := self.overlap_with_pretraining(self.graph)):
            warn_of(
                [
                    f"The pretrained weights have seen events of {source} from the period that {self.graph.name} "
                    f"holds out, so {self.model} does not start from them."
                ]
            )
        if not self.settings.epochs and changes.get("epochs") != 0:
            facts = counted(len(self.graph.train), "training fact")
            warn_of([f"{facts} are too few to count rules on, so {self.model} keeps its pretrained weights."])

    def prepare(self) -> None:
        devices.require_divisible(self.settings.batch_size)
        if self.settings.columns.function:
            self._batch(0, 0)  # Computing the added columns checks them.

    @shared_property
    def counter(self) -> "EvidenceCounter":
        from tkg_jax.tally.evidence import EvidenceCounter  # Numba is slow to import, and only Tally needs it.

        settings = self.settings
        options = dict(
            without=settings.without, ties=settings.ties, added=settings.columns.function, span=settings.span
        )
        return EvidenceCounter(
            self.graph, completes=not self.task.forecasts, training=self.task.training_facts, **options
        )

    def init(self, params: PyTree = None) -> TrainState:
        if params is None:
            params = starting_weights(self.settings, self.task.forecasts, _count_columns(self.graph, self.settings))
        return initial_state(params, self.settings.for_steps())

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        settings, shares = self.settings, devices.count()
        length = min(settings.steps_per_epoch, math.ceil(2 * len(self.counter.training) / settings.batch_size))
        # Counting a batch takes longer than its step, so each goes to the devices as soon as it is ready.
        plans = in_threads(lambda step: as_plan(self._batch(epoch, step), shares), range(length))
        return [self._steps(train_steps, {}, state, None, plans, length)] if epoch else []

    def end_epoch(self, results: Sequence[tuple[TrainState, Figures]]) -> tuple[TrainState, Figures]:
        ((state, sums),) = results
        return state, {"loss": sums["loss"] / sums["steps"]}

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, Figures]:
        """Train an epoch, except that epoch 0 only measures the loss of the starting weights, on one batch."""
        if epoch:
            return super().train_epoch(state, epoch, report)
        settings = self.settings
        loss = tally_step(state.params, *self._batch(0, 0), settings.leniency, scorer=settings.scorer.function).loss
        return state, {"loss": float(loss)}

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> Predictor:
        from tkg_jax.tally.predictor import TallyCompletionPredictor, TallyPredictor

        kind = TallyPredictor if self.task.forecasts else TallyCompletionPredictor
        return kind(self.task, self.counter, params, self.settings)

    def _batch(self, epoch: int, step: int) -> TallyBatch:
        rng = np.random.default_rng([self.settings.seed, epoch, step])
        return self.counter.training_batch(rng, self.settings.batch_size)


class TallyCompletionTrainer(TallyTrainer):
    """Tally as a completion model. It reads the training facts and the observed ones."""

    task_type = Completion
    overlapping_tgb_sets = "tkgl-icews", "tkgl-polecat"


def _count_columns(graph: Graph, settings: TallySettings) -> int:
    further = len(STREAM_NAMES) if settings.span != USUAL_SPAN else 0
    return COLUMNS + len(added_names(settings.columns.function, graph)) + further


def counter_of(graph: Graph, completes: bool, **changes: Any) -> "EvidenceCounter":
    """Return the counter of a run with these settings."""
    trainer = TallyCompletionTrainer if completes else TallyTrainer
    return trainer("tally", graph, trainer.choose_settings("tally", graph, changes | {"pretrained": False})).counter
