"""Training Tally, for either task. Threads count the next batches while the device takes a step."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
import optax
from jaxtyping import Bool, Int, PyTree

from tkg_jax._util.errors import counted, require, warn_of
from tkg_jax._util.progress import Report
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.data.graph import TIME, Facts, Graph, Side
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.times import TimeScorer
from tkg_jax.tally.evidence import TallyBatch
from tkg_jax.tally.network import tally_step
from tkg_jax.tally.pretrained import pretrained_weights, random_weights
from tkg_jax.tally.scoring import Ranker, in_threads
from tkg_jax.tally.sources import overlapping_source, pretraining_sources
from tkg_jax.tally.update import TallySettings, initial_state, train_on, update_on_one_device
from tkg_jax.training import devices
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Explanation, Trainer

if TYPE_CHECKING:
    import pandas as pd

    from tkg_jax.tally.counter import Counter


FEWEST_FACTS = 200
"""With fewer, most rules rest on one or two examples, and training on them would only add noise."""
_LARGE_GRAPH, _STEPS_ON_A_LARGE_GRAPH = 250_000, 900
"""Past so many training facts, the validation MRR still rises after the usual number of steps."""
_RANKED_AT_ONCE = 2048
_ONLINE_SHARE = 0.1
"""Of the run's learning rate."""


class TallyTrainer(Trainer[TallySettings]):
    """Tally as a forecaster. Its index and rules are counted from the run's facts, so only the scorer is saved."""

    gives_log_probabilities = True
    counts_evidence = True
    first_epoch = 0
    overlapping_tgb_sets: ClassVar[tuple[str, ...]] = "tkgl-icews", "tkgl-smallpedia", "tkgl-wikidata"
    """The pretraining has seen events that these hold out. Their files name no entity, so only the title tells."""

    @classmethod
    def overlap_with_pretraining(cls, graph: Graph) -> str | None:
        """Return the source, if any, in which the pretrained weights may have seen the graph's held-out facts."""
        if graph.name in cls.overlapping_tgb_sets:
            return graph.name
        return overlapping_source(graph, pretraining_sources(cls.forecasts))

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> TallySettings:
        defaults = TallySettings(pretrained="pretrained" in changes or not cls.overlap_with_pretraining(graph))
        if graph.name in CATALOGUE or graph.reading.get("tgb"):
            defaults = defaults.updated(ties="ids")
        if len(graph.train) > _LARGE_GRAPH:
            defaults = defaults.updated(steps_per_epoch=_STEPS_ON_A_LARGE_GRAPH)
        settings = defaults.updated(**changes)
        require(settings.optimizer != "same", "Only a generator takes the optimizer 'same'. Choose another.")
        require(
            not (settings.predict_relations and cls.forecasts),
            "tally ranks relations by its forecasts. Leave predict_relations out.",
        )
        is_tiny = len(graph.train) + len(graph.observed) < FEWEST_FACTS
        return settings.updated(epochs=0) if is_tiny and settings.pretrained else settings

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

    @cached_property
    def counter(self) -> "Counter":
        from tkg_jax.tally.counter import Counter  # Numba is slow to import, and only Tally needs it.

        without, ties = self.settings.without, self.settings.ties
        return Counter(
            self.graph, completes=not self.forecasts, training=self.training_facts, without=without, ties=ties
        )

    def init(self) -> TrainState:
        settings = self.settings
        params = pretrained_weights(self.forecasts) if settings.pretrained else random_weights(settings.seed)
        return initial_state(params, settings)

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Epoch 0 takes no step. It only measures the loss of the starting weights, on one batch."""
        settings, counter = self.settings, self.counter
        steps = min(settings.steps_per_epoch, math.ceil(2 * len(counter.training) / settings.batch_size))

        def batch(step: int) -> TallyBatch:
            return counter.training_batch(np.random.default_rng([settings.seed, epoch, step]), settings.batch_size)

        if epoch == 0:
            loss = float(tally_step(state.params, *batch(0), settings.leniency).loss)
        else:
            batches = in_threads(batch, range(steps))
            state, loss = train_on(batches, state, settings, settings.epochs * steps, lambda done: report(done / steps))
        return state, {"loss": loss, "devices": jax.device_count()}

    @property
    def ranks_mixed_times(self) -> bool:
        return True

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        options |= {"relations": self.settings.predict_relations and options.get("relations", False)}
        is_mixed = protocol.history != "online"
        return Evaluator(self.graph, protocol, mixed_times=is_mixed, batch_size=_RANKED_AT_ONCE, **options)

    def validator(self) -> Evaluator:
        return self.evaluator(self.validation_protocol(), sample=self.settings.validation_facts)

    def scorer(self, params: PyTree) -> Scorer:
        return Ranker(self.counter, params).score

    def online_scorer(self, params: PyTree, rate: float | None) -> Scorer:
        """Return a scorer that takes a step of Adam, on one device, whenever the history has grown by a batch."""
        rate = _ONLINE_SHARE * self.settings.learning_rate if rate is None else rate
        counter, ranker, size = self.counter, Ranker(self.counter, params), self.settings.batch_size
        settings = self.settings.updated(optimizer=lambda _: optax.adam(rate))
        state, rng = initial_state(params, settings), np.random.default_rng(settings.seed)
        later = np.arange(len(counter.training), len(counter.facts))
        waiting = later[np.argsort(counter.facts[later, TIME], kind="stable")].repeat(2)

        def score(queries: Queries) -> Any:
            nonlocal state, waiting
            while len(waiting) >= size and counter.facts[waiting[size - 1], TIME] < min(queries.horizon, queries.time):
                batch = counter.batch_of(waiting[:size], np.arange(size) % 2 == 1, rng)
                state = update_on_one_device(state, batch, settings)
                ranker.params, waiting = state.params, waiting[size:]
            return ranker.score(queries)

        return score

    def evidence(self, fact: Int[np.ndarray, " 4"], meetings: Facts) -> Bool[np.ndarray, " facts"]:
        return np.ones(len(meetings), bool)

    def explain(self, params: PyTree, facts: Facts, side: Side) -> list[Explanation]:
        from tkg_jax.tally.explaining import explain

        return explain(Ranker(self.counter, params), facts, side)

    def strongest_rules(self, relation: int | None) -> "pd.DataFrame":
        from tkg_jax.tally.explaining import strongest_rules

        return strongest_rules(self.counter, relation)


class TallyCompletionTrainer(TallyTrainer):
    """Tally as a completion model. It reads the training facts and the observed ones."""

    forecasts = False
    overlapping_tgb_sets = "tkgl-icews", "tkgl-polecat"

    @property
    def predicts_relations(self) -> bool:
        return True

    def scorer(self, params: PyTree) -> Scorer:
        from tkg_jax.tally.meetings import score_relations

        of_entities = super().scorer(params)
        return lambda queries: (
            score_relations(self.counter, queries) if queries.side == "relation" else of_entities(queries)
        )

    def time_scorer(self, params: PyTree) -> TimeScorer:
        from tkg_jax.tally.meetings import score_times

        return partial(score_times, self.counter)


def tally_batches(
    graph: Graph, *, completes: bool = False, batch_size: int = 256, seed: int = 0
) -> Iterator[TallyBatch]:
    """Batches of randomly drawn training queries without end, as `tally_step` takes them. All have one shape.

    Args:
        graph: the data.
        completes: count the evidence for completion, and not for forecasting.
        batch_size: queries in a batch.
        seed: of the draws.

    Returns:
        An iterator over the evidence and the labels.
    """
    from tkg_jax.tally.counter import Counter

    counter = Counter(graph, completes=completes)
    return in_threads(lambda step: counter.training_batch(np.random.default_rng([seed, step]), batch_size), count())
