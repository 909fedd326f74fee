"""The host side of a scoring model: its epochs of sampled steps, and its scores."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import TkgWarning, require, require_choice, warn_of
from tkg_jax._util.progress import Report
from tkg_jax._util.sharding import partitioned
from tkg_jax.completion import ranking, recipes
from tkg_jax.completion.epoch import Plan, plan_epoch, train_steps
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.objective import parse_bounds, share_at_bound
from tkg_jax.completion.scoring import ScoringModel, Sizes
from tkg_jax.completion.settings import CompletionSettings, unread
from tkg_jax.completion.step import critic_optimizer, init_sampled
from tkg_jax.data.graph import TIME, Graph, with_inverses
from tkg_jax.data.points import Points
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.times import TimeScorer
from tkg_jax.training import devices
from tkg_jax.training.step import Pace, TrainState
from tkg_jax.training.trainer import Trainer

_SATURATED = 0.9
"""The share of clipped weights above which a model has little left but their signs."""
_BYTES_PER_VALUE = 3 * 4
"""A step holds about three float32 arrays of each size: the values, their gradient and a temporary."""
_LARGER_FOR_INTERVALS = 8
"""A model that embeds all entities for each bucket of a batch gets batches this many times the usual size."""


class CompletionTrainer(Trainer[CompletionSettings]):
    """Its parameters and optimizer states are dictionaries by player. The scoring model is the `critic`."""

    forecasts = False

    def __init__(self, model: str, graph: Graph, settings: CompletionSettings) -> None:
        super().__init__(model, graph, settings)
        self.points = Points(graph)
        dates = self.points.dates()
        calendar = None if dates is None else tuple(map(tuple, dates.tolist()))
        sizes = Sizes(len(graph.entities), self.points.relations, self.points.times, calendar, features=graph.features)
        critic = SCORING_MODELS[model]
        own = {field: getattr(settings, setting) for field, setting in recipes.setting_names(critic).items()}
        with_edges = sizes.with_edges(self._examples) if critic.reads_graph else sizes
        self.critic = critic(with_edges, **own)
        self.reads_time = critic.reads_time
        self.shards_entities = settings.sampler == "none"
        self._static_settings = settings.for_compiling()
        self._static_critic = self.critic.clone(dropout=self._static_settings.dropout)  # type: ignore[attr-defined]

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> CompletionSettings:
        return recipes.choose_settings(SCORING_MODELS[model], graph.name, changes)

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        warn_of(self._warnings_about(changes))

    def _warnings_about(self, changes: Mapping[str, Any]) -> Iterator[str]:
        model, data = type(self.critic), self.graph.name
        for field, setting in recipes.setting_names(model).items():
            if field in changes and setting not in changes:
                yield f"The setting {field} is the trainer's. For the field of {model.__name__}, set {setting}."
        yield from unread(self.settings, changes).values()
        if self.settings.recipe == "published" and (other := recipes.published_for(model, data)) != data:
            yield f"The authors of {self.model} give no settings for {data}, so it gets those for {other}."

    def prepare(self) -> None:
        if not self.shards_entities:
            devices.require_divisible(self.settings.batch_size)
        params = jax.eval_shape(self.init).params["critic"]
        temporal_regulariser = jax.eval_shape(lambda params: self.critic.bind(params).roughness(), params)
        require(
            temporal_regulariser is not None or not self.settings.smoothness,
            f"{self.model} has no table of times to smooth. Leave the smoothness setting out.",
        )
        tables = sorted({path[-1].key for path, _ in jax.tree.leaves_with_path(params["params"])})
        for table in parse_bounds(self.settings.bounds):
            require_choice(f"table of {self.model} in bounds:", table, tables)

    @property
    def ranks_mixed_times(self) -> bool:
        return True

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        if self.critic.ranks_mixed_times():
            return Evaluator(self.graph, protocol, mixed_times=True, **options)
        if self.graph.calendar.is_ordered:
            return Evaluator(self.graph, protocol, **options)
        size = _LARGER_FOR_INTERVALS * default_batch_size(len(self.graph.entities))
        options.setdefault("batch_size", size)
        return Evaluator(self.graph, protocol, mixed_times=True, **options)

    def init(self) -> TrainState:
        key = jax.random.key(self.settings.seed)
        return self._joined(_init(key, self.settings.rates(), self._static_critic, self._static_settings))

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        plan = plan_epoch(self._examples, self.settings, epoch)
        logged: tuple[str, ...] = "loss", "queries"
        if self.settings.sampler != "none":  # Over all entities, it would cost another pass.
            logged += ("wasserstein",)
        static = dict(critic=self._static_critic.in_epoch(epoch), settings=self._static_settings, logged=logged)
        if self.shards_entities:
            entities, data = len(self.graph.entities), devices.whole_on_each((plan, self._pace(plan)))
        else:
            entities, data = None, self._placed(plan)
        start = player(state, "critic")
        return [devices.Steps(train_steps, start, (self._placed_data, *data), len(plan.seed), static, entities)]

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        if self.critic.restarts_optimizer(epoch):
            fresh = _fresh_optimizer(player(state, "critic"), self.settings.rates(), self._static_settings)
            state = state._replace(optimizer=state.optimizer | {"critic": fresh})
        (steps,) = self.steps(state, epoch)
        trained, sums = devices.run_steps(steps, report)
        state, settings, queries = self._joined(trained), self.settings, sums.pop("queries")
        figures = {name: value / queries for name, value in sums.items()}
        if settings.constraint != "none":
            share = _share_at_bound(state.params["critic"], settings.constraint, settings.bound, settings.bounds)
            figures["at_bound"] = float(share)
        # Rows of full length are healthy, since their directions are still free.
        if settings.constraint == "clip" and figures["at_bound"] > _SATURATED:
            message = (
                f"Over {_SATURATED:.0%} of the critic's weights sit at the bound, so only their signs can change. "
                f"Raise bound, or lower learning_rate."
            )
            warnings.warn(message, TkgWarning, stacklevel=1)
        return state, figures | {"devices": jax.device_count()}

    def _joined(self, state: Any) -> TrainState:
        """From the state of the loop to that of a checkpoint."""
        return TrainState({"critic": state.params}, {"critic": state.optimizer})

    def _placed(self, plan: Plan) -> tuple[Plan, Pace]:
        """On the devices, each with its share of every batch."""
        example, weight = devices.place([devices.split_last_axis(values) for values in (plan.example, plan.weight)])
        return Plan(example, weight, devices.replicate(plan.seed)), devices.replicate(self._pace(plan))

    def _pace(self, plan: Plan) -> Pace:
        all_steps = self.settings.epochs * np.count_nonzero(plan.weight.any(axis=-1))
        return Pace(np.int32(all_steps), self.settings.rates())

    def _variables(self, params: PyTree) -> PyTree:
        return ranking.ready_to_rank(params["critic"], self._static_critic)

    def scorer(self, params: PyTree) -> Scorer:
        variables = self._variables(params)

        def score(queries: Queries) -> Float[Array, "queries entities"]:
            relation = queries.directed(self.points.relations)
            distinct, which = np.unique(np.broadcast_to(queries.time, relation.shape), return_inverse=True)
            offsets, times = np.array([self._points_of(time) for time in distinct.tolist()])[which].T
            return ranking.score_points(variables, queries.subject, relation + offsets, times, self._static_critic)

        return score

    def time_scorer(self, params: PyTree) -> TimeScorer:
        if not self.reads_time:
            return super().time_scorer(params)
        offsets = np.array([offset for offset, _ in self.points.of_time(self.points.askable[0])])
        return partial(ranking.score_times, self._variables(params), offsets=offsets, model=self.critic)

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        point = np.flatnonzero(self.trained_times)[-1] if time is None else self._points_of(time)[0][1]
        return ranking.embed_all(self._variables(params), point, self.critic)

    def relation_vectors(self, params: PyTree) -> Float[Array, "rows features"]:
        tables = [table for path, table in jax.tree.leaves_with_path(params["critic"]) if path[-1].key == "relation"]
        return jnp.asarray(tables[0]) if tables else super().relation_vectors(params)

    def batch_bytes(self) -> tuple[int, str]:
        settings, width = self.settings, jax.eval_shape(self.init).params["critic"]["params"].get("entity")
        against_all = self.critic.sizes.entities * (settings.sampler in ("none", "wgan"))
        sampled = (settings.negatives + 2) * (settings.sampler != "none") * (0 if width is None else width.shape[-1])
        remedy = (
            "Lower --batch-size, or use --sampler uniform." if against_all else "Lower --batch-size or --negatives."
        )
        return _BYTES_PER_VALUE * settings.batch_size // jax.device_count() * (against_all + sampled), remedy

    def _points_of(self, time: int) -> list[tuple[int, int]]:
        if not self.reads_time:
            return self.points.of_time(time)
        label = self.graph.calendar.label
        require(
            time < self.points.askable.stop,
            f"{self.model} never saw time {time}: it knows 0 ({label(0)}) to {self.graph.num_times - 1} "
            f"({label(self.graph.num_times - 1)}). Ask within those, or use a forecaster.",
        )
        points = self.points.of_time(time)
        if not all(self.trained_times[point] for _, point in points):
            warnings.warn(self._untrained_warning, TkgWarning, stacklevel=1)
        return points

    @cached_property
    def trained_times(self) -> np.ndarray:
        return np.bincount(self._examples[:, TIME], minlength=self.points.times) > 0

    @cached_property
    def _untrained_warning(self) -> str:
        return (
            f"{self.model} is asked about times that it never saw: {np.sum(~self.trained_times)} of the "
            f"{self.points.times} have no training fact. Scores there rest on untrained weights; "
            f"to predict the future, use a forecaster."
        )

    @cached_property
    def _examples(self) -> Int[np.ndarray, "examples 4"]:
        return with_inverses(self.points.of_facts(self.training_facts), self.points.relations)

    @cached_property
    def _placed_data(self) -> PyTree:
        return (devices.whole_on_each if self.shards_entities else devices.replicate)(self._examples)


def player(state: TrainState, name: str) -> TrainState:
    return TrainState(state.params[name], state.optimizer[name])


_share_at_bound = jit(partitioned(axis=None)(share_at_bound), static_argnames=("constraint", "bounds"))


@partial(jit, static_argnames="settings")
@partitioned(axis=0)
def _fresh_optimizer(state: TrainState, rates: dict[str, float], settings: CompletionSettings) -> optax.OptState:
    """Return the optimizer's initial state, except that a schedule keeps its place."""

    def is_schedule(node: PyTree) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    fresh = critic_optimizer(settings.with_rates(**rates), steps=1).init(state.params)
    return jax.tree.map(lambda old, new: old if is_schedule(old) else new, state.optimizer, fresh, is_leaf=is_schedule)


@partial(jit, static_argnames=("critic", "settings"))
def _init(key: Array, rates: dict[str, float], critic: ScoringModel, settings: CompletionSettings) -> TrainState:
    return init_sampled(key, model=critic, settings=settings.with_rates(**rates))
