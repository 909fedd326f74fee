"""Training any `ScoringModel` against all entities, sampled negatives or a generator's."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import TkgWarning, require, require_choice, warn_of
from tkg_jax._util.plugins import REGISTERED
from tkg_jax._util.settings import PASSED
from tkg_jax._util.sharding import partitioned
from tkg_jax.completion import recipes
from tkg_jax.completion.epoch import Plan, join_states, plan_epoch, split_state, train_rounds
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.objective import parse_bounds
from tkg_jax.completion.predictor import ScoringPredictor, TemporalScoringPredictor
from tkg_jax.completion.samplers import is_corrected
from tkg_jax.completion.scoring import ScoringModel, Sizes
from tkg_jax.completion.settings import CompletionSettings, unread
from tkg_jax.completion.step import critic_optimizer, init_sampled
from tkg_jax.completion.wgan.known import TrainingSet, training_set
from tkg_jax.completion.wgan.round import generator_optimizer_of, init_wgan
from tkg_jax.data.graph import Graph, with_inverses
from tkg_jax.data.time_points import TimePoints
from tkg_jax.tasks import Completion, EmbeddingCompletion, StaticCompletion
from tkg_jax.training import devices
from tkg_jax.training.sharing import shared_on_devices, shared_property
from tkg_jax.training.step import Hyperparameters, TrainState
from tkg_jax.training.trainer import Figures, IsNewcomer, Trainer

_SATURATED = 0.9
"""The share of clipped weights above which a model has little left but their signs."""
_COLLAPSED = 0.2
"""A generator has collapsed when its entropy is below this share of the uniform distribution's.

One that follows a well-trained critic comes down to about 0.3.
"""
_BYTES_PER_VALUE = 3 * 4
"""A step holds about three float32 arrays of each size: the values, their gradient and a temporary."""


class CompletionTrainer(Trainer[CompletionSettings]):
    """Trains a scoring model. The state holds it as the `critic`, beside a `generator` if the sampler is wgan."""

    task_type = Completion

    def __init__(self, model: str, graph: Graph, settings: CompletionSettings) -> None:
        super().__init__(model, graph, settings)
        critic = SCORING_MODELS[model]
        self.task = (EmbeddingCompletion if critic.reads_time else StaticCompletion)(model, graph, self.task.holds_out)
        self.points = TimePoints(graph)
        dates = self.points.dates()
        calendar = None if dates is None else tuple(map(tuple, dates.tolist()))
        sizes = Sizes(len(graph.entities), self.points.relations, self.points.times, calendar, features=graph.features)
        own = {field: getattr(settings, setting) for field, setting in recipes.setting_names(critic).items()}
        with_edges = sizes.with_edges(self._examples) if critic.reads_graph else sizes
        self.critic = critic(with_edges, **own)
        self.shards_entities = settings.sampler == "none"
        self._static_critic = self.critic.clone(dropout=settings.for_modules().dropout)  # type: ignore[attr-defined]
        self._next_plan: dict[int, Plan] = {}

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> CompletionSettings:
        return recipes.choose_settings(SCORING_MODELS[model], graph.name, changes)

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        warn_of(self._warnings_about_settings(changes))

    def _warnings_about_settings(self, changes: Mapping[str, Any]) -> Iterator[str]:
        model, data = type(self.critic), self.graph.name
        for field, setting in recipes.setting_names(model).items():
            if field in changes and setting not in changes:
                yield f"The setting {field} is the trainer's. For the field of {model.__name__}, set {setting}."
        yield from unread(self.settings, changes).values()
        if self.settings.recipe == "published" and (other := recipes.published_for(model, data)) != data:
            yield f"The authors of {self.model} give no settings for {data}, so it gets those for {other}."

    def prepare(self) -> None:
        for part in ("generator", "backbone") if self.settings.sampler == "wgan" else ():
            require(
                getattr(self.settings, part) != PASSED,
                f"A run cannot open without its {part}'s class. Register it with register_{part}, and pass its name.",
            )
        if not self.shards_entities:
            devices.require_divisible(self.settings.batch_size)
        params = self.shapes().params["critic"]
        require(
            not self.settings.smoothness
            or jax.eval_shape(lambda params: self.critic.bind(params).roughness(), params) is not None,
            f"{self.model} has no table of times to smooth. Leave the smoothness setting out.",
        )
        tables = sorted({path[-1].key for path, _ in jax.tree.leaves_with_path(params["params"])})
        for table in parse_bounds(self.settings.bounds):
            require_choice(f"table of {self.model} in bounds:", table, tables)
        is_registered = ("generator", self.settings.generator) in REGISTERED
        if self.settings.sampler == "wgan" and (is_registered or self.settings.generator_gradient == PASSED):
            self._trace_rounds()

    def _trace_rounds(self) -> None:
        """Let the loop check the shapes that a user's generator or gradient returns, without computing anything."""
        examples, settings = self._examples[:2], self.settings.for_steps()
        arguments = (
            training_set(examples),
            plan_epoch(examples, settings, 1),
            Hyperparameters(settings, 1),
            np.arange(2),
        )
        jax.eval_shape(partial(train_rounds, critic=self._static_critic, axis_name=None), self.shapes(), *arguments)

    def init(self, params: PyTree = None) -> TrainState:
        if params is None:
            return _init(np.int32(self.settings.seed), self.settings.for_steps(), self._static_critic)
        optimizers = {"critic": critic_optimizer(self.settings, 1), "generator": generator_optimizer_of(self.settings)}
        return TrainState(params, {name: optimizers[name].init(params[name]) for name in params})

    def shapes(self) -> TrainState:
        return self._shapes

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        settings = self.settings
        if self.critic.restarts_optimizer(epoch):
            fresh = _fresh_optimizer(split_state(state)["critic"], settings.for_steps())
            state = state._replace(optimizer=state.optimizer | {"critic": fresh})
        plan = self._next_plan.pop(epoch, None) or self._plan(epoch)
        shares = plan.by_device(1 if self.shards_entities else devices.count())

        def plans() -> Iterator[Plan]:
            yield shares
            if epoch < settings.epochs:  # The devices are still busy with this epoch's last steps.
                self._next_plan = {epoch + 1: self._plan(epoch + 1)}

        static, updates = {"critic": self._static_critic.in_epoch(epoch)}, int(plan.weight.any(axis=-1).sum())
        return [self._steps(train_rounds, static, state, self._placed_data, plans(), len(plan.seed), updates)]

    def _plan(self, epoch: int) -> Plan:
        steps = self.settings.critic_steps if self.settings.sampler == "wgan" else 1
        return plan_epoch(self._examples, self.settings, epoch, steps)

    def end_epoch(self, results: Sequence[tuple[TrainState, Figures]]) -> tuple[TrainState, Figures]:
        ((state, sums),) = results
        queries = sums.pop("queries")
        figures = {name: value if name == "at_bound" else value / queries for name, value in sums.items()}
        for message in self._warnings_about_epoch(figures):
            warnings.warn(message, TkgWarning, stacklevel=1)
        return state, figures

    def _warnings_about_epoch(self, figures: Figures) -> Iterator[str]:
        """Yield messages that quote none of the figures, so that Python shows each only once."""
        # Rows of full length are healthy, since their directions are still free.
        if self.settings.constraint == "clip" and figures["at_bound"] > _SATURATED:
            yield (
                f"Over {_SATURATED:.0%} of the critic's weights sit at the bound, so only their signs can change. "
                f"Raise bound, or lower learning_rate."
            )
        uniform = math.log(len(self.graph.entities))
        if figures.get("entropy", uniform) < _COLLAPSED * uniform:
            yield (
                f"The generator has collapsed: its entropy is below {_COLLAPSED * uniform:.1f} nats, "
                f"where uniform is {uniform:.1f}. Raise entropy_bonus, or lower generator_learning_rate."
            )

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> ScoringPredictor:
        kind = TemporalScoringPredictor if self.critic.reads_time else ScoringPredictor
        return kind(self.task, self.points, self._static_critic, params["critic"])

    def batch_bytes(self) -> tuple[int, str]:
        settings, width = self.settings, self.shapes().params["critic"]["params"].get("entity")
        all_scores = self.critic.sizes.entities * (settings.sampler in ("none", "wgan"))
        if settings.sampler == "wgan" and settings.generator_candidates and not is_corrected(settings):
            all_scores = min(all_scores, settings.generator_candidates)
        sampled = (settings.negatives + 2) * (settings.sampler != "none") * (0 if width is None else width.shape[-1])
        remedy = "Lower --batch-size, or use --sampler uniform." if all_scores else "Lower --batch-size or --negatives."
        return _BYTES_PER_VALUE * settings.batch_size // devices.count() * (all_scores + sampled), remedy

    @shared_property
    def _shapes(self) -> TrainState:
        return super().shapes()

    @shared_property
    def _examples(self) -> Int[np.ndarray, "examples 4"]:
        return with_inverses(self.points.of_facts(self.task.training_facts), self.points.relations)

    @shared_on_devices
    def _placed_data(self) -> TrainingSet:
        has_generator = self.settings.sampler == "wgan"
        return self._on_devices(training_set(self._examples) if has_generator else TrainingSet(self._examples, None))


@jit
@partitioned(axis=0)
def _fresh_optimizer(state: TrainState, settings: CompletionSettings) -> optax.OptState:
    """Return the optimizer's initial state, except that a schedule keeps its place."""

    def is_schedule(node: PyTree) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    fresh = critic_optimizer(settings, steps=1).init(state.params)
    return jax.tree.map(lambda old, new: old if is_schedule(old) else new, state.optimizer, fresh, is_leaf=is_schedule)


@partial(jit, static_argnames="critic")
def _init(seed: Int[Array, ""], settings: CompletionSettings, critic: ScoringModel) -> TrainState:
    key = jax.random.key(seed)
    if settings.sampler == "wgan":
        return join_states(init_wgan(key, critic=critic, settings=settings)._asdict())
    return join_states({"critic": init_sampled(key, model=critic, settings=settings)})
