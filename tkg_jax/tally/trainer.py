"""Training Tally, for either task. Threads count the next batches while the device takes a step."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from importlib import resources
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.errors import counted, require, warn_of
from tkg_jax._util.progress import Report, ignore_progress
from tkg_jax._util.settings import Count, CountOrZero, Positive, Range, Settings, Weight
from tkg_jax.data.graph import TIME, Facts, Graph, Side
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.times import TimeScorer
from tkg_jax.tally import evidence as e
from tkg_jax.tally.evidence import TallyBatch
from tkg_jax.tally.network import TallyScorer, tally_step
from tkg_jax.tally.scoring import Ranker, in_threads
from tkg_jax.training import devices
from tkg_jax.training.optimizers import MAX_NORM, Optimizer, Schedule, muon_and_adam
from tkg_jax.training.step import Pace, TrainState, descend, total
from tkg_jax.training.trainer import Explanation, Trainer

if TYPE_CHECKING:
    import pandas as pd

    from tkg_jax.tally.counter import Counter


FEWEST_FACTS = 200
"""With fewer, most rules rest on one or two examples, and training on them would only add noise."""
_LARGE_GRAPH, _STEPS_ON_A_LARGE_GRAPH = 250_000, 900
"""Past so many training facts, the validation MRR still rises after the usual number of steps."""
_RANKED_AT_ONCE = 2048
_QUERIES_IN_CACHE = 8
"""A CPU takes a gradient about twice as fast in parts of this size."""
_ONLINE_SHARE = 0.1
"""Of the run's learning rate."""


@dataclass(frozen=True, kw_only=True)
class TallySettings(Settings):
    """The same for both tasks, and for all graphs."""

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
    without: Literal["nothing", e.Kind] = "nothing"
    """A kind of evidence to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay", "leniency"


class TallyTrainer(Trainer[TallySettings]):
    """Tally as a forecaster. Its index and rules are counted from the run's facts, so only the scorer is saved."""

    gives_log_probabilities = True
    counts_evidence = True
    first_epoch = 0
    overlap_the_pretraining: ClassVar[tuple[str, ...]] = "gdelt", "tkgl-icews", "tkgl-smallpedia", "tkgl-wikidata"
    """Benchmarks from whose held-out periods the pretrained weights have seen events. They start from random ones."""

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> TallySettings:
        defaults = TallySettings(pretrained=graph.name not in cls.overlap_the_pretraining)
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
        if not self.settings.epochs and changes.get("epochs") != 0:
            facts = counted(len(self.graph.train), "training fact")
            warn_of([f"{facts} are too few to count rules on, so {self.model} keeps its pretrained weights."])

    def prepare(self) -> None:
        devices.require_divisible(self.settings.batch_size)

    @cached_property
    def counter(self) -> "Counter":
        from tkg_jax.tally.counter import Counter  # Numba is slow to import, and only Tally needs it.

        without = self.settings.without
        return Counter(self.graph, completes=not self.forecasts, training=self.training_facts, without=without)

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
        """It takes a step of Adam whenever the history has grown by a batch of queries."""
        rate = _ONLINE_SHARE * self.settings.learning_rate if rate is None else rate
        counter, ranker, size = self.counter, Ranker(self.counter, params), self.settings.batch_size
        settings = self.settings.updated(optimizer=lambda _: optax.adam(rate))
        state, rng = initial_state(jax.tree.map(jnp.copy, params), settings), np.random.default_rng(settings.seed)
        later = np.arange(len(counter.training), len(counter.facts))
        waiting = later[np.argsort(counter.facts[later, TIME], kind="stable")].repeat(2)

        def score(queries: Queries) -> Any:
            nonlocal state, waiting
            while len(waiting) >= size and counter.facts[waiting[size - 1], TIME] < min(queries.horizon, queries.time):
                batch = counter.batch_of(waiting[:size], np.arange(size) % 2 == 1, rng)
                state, _ = train_on([batch], state, settings, 1, ignore_progress)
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
    overlap_the_pretraining = "gdelt", "icews18", "tkgl-icews", "tkgl-polecat"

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


def weights_file(forecasts: bool) -> Any:
    return resources.files("tkg_jax.tally") / "weights" / ("forecasting.npz" if forecasts else "completion.npz")


def pretrained_weights(forecasts: bool) -> PyTree:
    with weights_file(forecasts).open("rb") as file, np.load(file) as arrays:
        return unflatten_dict(dict(arrays), sep=".")


def save_weights(params: PyTree, file: Any) -> None:
    np.savez_compressed(file, **flatten_dict(jax.device_get(params), sep="."))


@jax.jit
def random_weights(seed: int) -> PyTree:
    return TallyScorer().init(jax.random.key(seed), jnp.zeros((1, 2, e.COLUMNS)))


def initial_state(params: PyTree, settings: TallySettings) -> TrainState:
    return _initial_state(params, Pace(1, settings.rates()), settings.for_compiling())


@partial(jax.jit, static_argnames="settings")
def _initial_state(params: PyTree, pace: Pace, settings: TallySettings) -> TrainState:
    return TrainState(params, _optimizer(settings, pace).init(params))


def train_on(
    batches: Iterable[TallyBatch], state: TrainState, settings: TallySettings, all_steps: int, report: Report
) -> tuple[TrainState, float]:
    """A step on each batch, on all devices, consuming the state. Returns the last state and the mean loss.

    `all_steps` is the length of the whole training. `report` gets the number of steps taken.
    """
    update = _on_all_devices(settings.for_compiling())
    placed, pace = devices.replicate((state, Pace(np.int32(all_steps), settings.rates())))
    losses: list[Array] = []
    for batch in batches:
        shares = devices.place([rows.reshape(jax.device_count(), -1, *rows.shape[1:]) for rows in batch])
        placed, loss = update(placed, *shares, pace)
        # Stay one step ahead of the device, so that it is never idle and batches do not pile up.
        jax.block_until_ready(losses[-1:])
        losses.append(loss)
        report(len(losses))
    return devices.first_replica(placed), float(np.mean([loss.addressable_data(0) for loss in losses]))


@lru_cache(maxsize=8)
def _on_all_devices(settings: TallySettings) -> Any:
    return jax.pmap(partial(_update, settings=settings), axis_name=devices.AXIS, donate_argnums=0)


def _update(
    state: TrainState, evidence: Array, labels: Array, pace: Pace, *, settings: TallySettings
) -> tuple[TrainState, Float[Array, ""]]:
    size = math.gcd(len(labels), _QUERIES_IN_CACHE) if jax.default_backend() == "cpu" else len(labels)
    share = size / len(labels) / jax.device_count()

    @jax.value_and_grad
    def loss_and_gradient(params: PyTree, part: tuple[Array, Array]) -> Float[Array, ""]:
        return share * tally_step(params, *part, pace.rates["leniency"]).loss

    def add(summed: PyTree, part: tuple[Array, Array]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, summed, loss_and_gradient(state.params, part)), None

    parts = jax.tree.map(lambda rows: rows.reshape(-1, size, *rows.shape[1:]), (evidence, labels))
    summed, _ = jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, state.params)), parts)
    loss, gradients = total(summed, devices.AXIS)
    return descend(_optimizer(settings, pace), state, gradients), loss


def _optimizer(settings: TallySettings, pace: Pace) -> optax.GradientTransformation:
    rate = settings.schedule(pace.rates["learning_rate"], pace.all_steps)
    if settings.optimizer != "own":
        return settings.optimizer(rate)
    return optax.chain(optax.clip_by_global_norm(MAX_NORM), muon_and_adam(rate, pace.rates.get("weight_decay", 0)))
