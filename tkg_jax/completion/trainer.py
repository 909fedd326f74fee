"""The host side of every scoring model, with or without a generator."""

import warnings
from collections.abc import Mapping
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.errors import TkgWarning, require, require_choice
from tkg_jax._util.progress import Report
from tkg_jax.completion import health, model_settings, recipes
from tkg_jax.completion.constraints import constrain, share_at_bound, table_names
from tkg_jax.completion.epoch import Plan, TrainingSet, plan_epoch, train_rounds, training_set
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.registry import BACKBONES
from tkg_jax.completion.scoring import ScoringModel, Sizes
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import critic_optimizer
from tkg_jax.completion.wgan.generator import Follower, Generator
from tkg_jax.completion.wgan.round import WganState, optimizer_of_generator
from tkg_jax.data.graph import TIME, Graph, with_inverses
from tkg_jax.data.points import Points
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.evaluation.times import TimeScorer
from tkg_jax.training import devices
from tkg_jax.training.optimizers import Pace, TrainState
from tkg_jax.training.trainer import Trainer


class CompletionTrainer(Trainer[CompletionSettings]):
    """Its parameters and optimizer states are dictionaries with `critic`, and `generator` if there is one."""

    forecasts = False

    def __init__(self, model: str, graph: Graph, settings: CompletionSettings) -> None:
        super().__init__(model, graph, settings)
        self.points = Points(graph)
        dates = self.points.dates()
        calendar = None if dates is None else tuple(map(tuple, dates.tolist()))
        sizes = Sizes(len(graph.entities), self.points.relations, self.points.times, calendar)
        critic = SCORING_MODELS[model]
        own = {field: getattr(settings, setting) for field, setting in model_settings.names(critic).items()}
        with_edges = sizes.with_edges(self._examples) if critic.reads_graph else sizes
        self.critic = critic(with_edges, **own)
        self._compiled_critic = self.critic.clone(dropout=settings.for_compiling().dropout)  # type: ignore[attr-defined]
        self.generator = _generator(self._compiled_critic, sizes, settings) if settings.sampler == "wgan" else None

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> CompletionSettings:
        return recipes.choose_settings(SCORING_MODELS[model], graph.name, changes)

    @classmethod
    def saved_settings(cls, model: str, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """A setting that is newer than the run has its field's default, whatever today's recipes say."""
        names = model_settings.names(SCORING_MODELS[model])
        unchanged = vars(model_settings.settings_class(SCORING_MODELS[model])())
        # In the first release, one value served a model's field and the trainer's setting of the same name.
        shared = {setting: saved[field] for field, setting in names.items() if field in saved}
        return unchanged | shared | dict(saved)

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        for message in model_settings.mix_ups(type(self.critic), changes):
            warnings.warn(message, TkgWarning, stacklevel=1)
        for message in health.unread(self.settings, changes).values():
            warnings.warn(message, TkgWarning, stacklevel=1)
        if self.settings.recipe == "published":
            data, other = self.graph.name, recipes.published_for(type(self.critic), self.graph.name)
            if other != data:
                message = f"The authors of {self.model} give no settings for {data}, so it gets those for {other}."
                warnings.warn(message, TkgWarning, stacklevel=1)

    def prepare(self) -> None:
        size, count = self.settings.batch_size, jax.device_count()
        require(
            size % count == 0,
            f"A batch of {size} does not divide over {count} devices. Use --batch-size {size + -size % count}.",
        )
        params = jax.eval_shape(self.init).params["critic"]
        roughness = jax.eval_shape(lambda params: self.critic.bind(params).roughness(), params)
        require(
            roughness is not None or not self.settings.smoothness,
            f"{self.model} has no table of times to smooth. Leave the smoothness setting out.",
        )
        for table in self.settings.bound_by_table:
            require_choice(f"table of {self.model} in bounds:", table, table_names(params))

    @property
    def reads_time(self) -> bool:
        return self.critic.reads_time

    @property
    def ranks_mixed_times(self) -> bool:
        return self.critic.ranks_mixed_times()

    def init(self) -> TrainState:
        key, settings = jax.random.key(self.settings.seed), self.settings
        return _init(key, settings.rates(), self._compiled_critic, self.generator, settings.for_compiling())

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        players = {name: TrainState(state.params[name], state.optimizer[name]) for name in state.params}
        example, weight, seed = plan_epoch(self._examples, self.settings, epoch)
        all_steps = self.settings.epochs * np.count_nonzero(weight.any(axis=-1))
        example, weight = devices.place([devices.split_last_axis(values) for values in (example, weight)])
        plan = Plan(example, weight, devices.replicate(seed))
        data = self._training_set, plan, devices.replicate(Pace(np.int32(all_steps), self.settings.rates()))
        static = dict(critic=self._compiled_critic, generator=self.generator, settings=self.settings.for_compiling())
        start = WganState(**players) if self.generator else players["critic"]
        return [devices.Steps(train_rounds, start, data, len(seed), static)]

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        (steps,) = self.steps(state, epoch)
        result, totals = devices.run_steps(steps, report)
        queries = totals.pop("queries")
        figures = {name: value / queries for name, value in totals.items()}
        players = result._asdict() if self.generator else {"critic": result}
        state = TrainState(*({name: player[part] for name, player in players.items()} for part in range(2)))
        if self.settings.constraint != "none":
            at_bound = _share_at_bound(state.params["critic"], self.settings.rates(), self.settings.for_compiling())
            figures["at_bound"] = float(at_bound)
        health.warn_of_epoch(figures, self.settings, len(self.graph.entities))
        return state, figures | {"devices": jax.device_count()}

    def variables(self, params: PyTree) -> PyTree:
        """What the critic is bound to outside training."""
        if self.critic.reads_graph:
            return params["critic"] | {"encoded": {"entity": _encode(params["critic"], self._compiled_critic)}}
        return params["critic"]

    def scorer(self, params: PyTree) -> Scorer:
        variables = self.variables(params)

        def score(queries: Queries) -> Float[Array, "queries entities"]:
            relation = queries.directed(self.points.relations)
            distinct, which = np.unique(queries.time, return_inverse=True)
            offsets, times = np.array([self._points_of(time) for time in distinct.tolist()])[which.ravel()].T
            if not np.ndim(queries.time):
                times = times[:, 0]
            return _scores(variables, queries.subject, relation + offsets, times, self._compiled_critic)

        return score

    def time_scorer(self, params: PyTree) -> TimeScorer:
        return partial(self.scores_by_time, params) if self.critic.reads_time else super().time_scorer(params)

    def scores_by_time(self, params: PyTree, facts: Int[np.ndarray, "facts 3"]) -> Float[Array, "facts times"]:
        """Each triple's score at each of the model's times, as the mean of its two directions."""
        offsets = np.array([offset for offset, _ in self.points.of_time(self.points.askable[0])])
        return _scores_by_time(self.variables(params), facts, offsets, self.critic)

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        point = np.flatnonzero(self.trained_times)[-1] if time is None else self._points_of(time)[0][1]
        return _embed(self.variables(params), point, self.critic)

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
        return 3 * 4 * settings.batch_size // jax.device_count() * (against_all + sampled), remedy

    def _points_of(self, time: int) -> list[tuple[int, int]]:
        if not self.critic.reads_time:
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
    def _training_set(self) -> TrainingSet:
        return devices.replicate(training_set(self._examples) if self.generator else TrainingSet(self._examples, None))


@partial(jax.jit, static_argnames="settings")
def _share_at_bound(params: PyTree, rates: dict[str, float], settings: CompletionSettings) -> Float[Array, ""]:
    return share_at_bound(params, settings.with_rates(**rates))


def _generator(critic: ScoringModel, sizes: Sizes, settings: CompletionSettings) -> Generator:
    if settings.backbone == "critic":
        return Follower(critic, gain=1 / (settings.entropy_bonus or 1))
    return Generator(BACKBONES[settings.backbone](sizes, dim=settings.generator_dim))


@partial(jax.jit, static_argnames=("critic", "generator", "settings"))
def _init(
    key: Array, rates: dict[str, float], critic: ScoringModel, generator: Generator | None, settings: CompletionSettings
) -> TrainState:
    settings = settings.with_rates(**rates)
    (critic_key, generator_key), one = jax.random.split(key), jnp.zeros(1, int)
    params = {"critic": constrain(critic.init(critic_key, one, one, one, one[None]), settings)}
    optimizer = {"critic": critic_optimizer(settings, 1).init(params["critic"])}
    if generator:
        params["generator"] = generator.trained_part(generator.init(generator_key, one, one, one))
        optimizer["generator"] = optimizer_of_generator(settings).init(params["generator"])
    return TrainState(params, optimizer)


@partial(jax.jit, static_argnames="critic")
def _encode(params: PyTree, critic: ScoringModel) -> Float[Array, "entities width"]:
    with jax.default_matmul_precision("highest"):
        return critic.bind(params).entity_table()


@partial(jax.jit, static_argnames="critic")
def _embed(params: PyTree, time: Int[Array, ""], critic: ScoringModel) -> Float[Array, "entities features"]:
    model = critic.bind(params)
    return model.embed(model.entity_table(), jnp.full(critic.sizes.entities, time))


@partial(jax.jit, static_argnames="critic")
def _scores_by_time(
    params: PyTree, facts: Int[Array, "facts 3"], offsets: Int[Array, " points"], critic: ScoringModel
) -> Float[Array, "facts times"]:
    def at(time: Int[Array, ""]) -> Float[Array, " facts"]:
        model, (subject, relation, answer), times = critic.bind(params), facts.T, jnp.full(len(facts), time)
        forward = [model(subject, relation + offset, times, answer[:, None]) for offset in offsets]
        backward = [model(answer, model.inverse_of(relation + offset), times, subject[:, None]) for offset in offsets]
        return jnp.hstack(forward + backward).sum(axis=1) / 2

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(at, jnp.arange(critic.sizes.times)).T


@partial(jax.jit, static_argnames="critic")
def _scores(
    params: PyTree,
    subject: Int[np.ndarray, " queries"],
    relations: Int[np.ndarray, "points queries"],
    times: Int[np.ndarray, "points *queries"],
    critic: ScoringModel,
) -> Float[Array, "queries entities"]:
    model = critic.bind(params)
    with jax.default_matmul_precision("highest"):
        rows = model.lookup(jnp.asarray(subject))
        return reduce(
            jnp.add, (model.rank_all(rows, relation, time) for relation, time in zip(relations, times, strict=True))
        )
