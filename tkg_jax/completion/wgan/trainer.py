"""Adversarial training: the loop of rounds that `jax.pmap` runs on each device, and its host side."""

import math
import warnings
from functools import cached_property, partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import TkgWarning, require
from tkg_jax._util.progress import Report
from tkg_jax._util.settings import PASSED
from tkg_jax.completion.epoch import Plan, plan_epoch
from tkg_jax.completion.samplers import Examples
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import Sums, critic_optimizer
from tkg_jax.completion.trainer import CompletionTrainer, player
from tkg_jax.completion.wgan.generator import TrainingSet, training_set
from tkg_jax.completion.wgan.round import WganState, init_wgan, wgan_round
from tkg_jax.training import devices
from tkg_jax.training.step import Pace, TrainState

_LOGGED = "loss", "queries", "wasserstein", "entropy", "false_negatives"
_COLLAPSED = 0.2
"""A generator has collapsed when its entropy is below this share of the uniform distribution's.

One that follows a well-trained critic comes down to about 0.3.
"""


def train_rounds(
    state: WganState,
    data: TrainingSet,
    plan: Plan,
    pace: Pace,
    span: Int[Array, " 2"],
    *,
    critic: ScoringModel,
    settings: CompletionSettings,
    axis_name: str | None,
) -> tuple[WganState, Sums]:
    """Run the plan's rounds from `span[0]` to `span[1]`, and sum their diagnostics."""
    settings = settings.with_rates(**pace.rates)
    critic = critic.clone(dropout=pace.rates.get("dropout", critic.dropout))
    optimizer = critic_optimizer(settings, pace.all_steps)
    play = partial(wgan_round, critic=critic, settings=settings, axis_name=axis_name, optimizer=optimizer)

    def one_round(index: Int[Array, ""], carry: tuple[WganState, Sums]) -> tuple[WganState, Sums]:
        state, sums = carry
        rows, weight, seed = (values[index] for values in plan)
        subject, relation, answer, time = jnp.moveaxis(data.examples[rows], -1, 0)
        batches = Examples(subject, relation, answer, time, weight)
        state, info = play(state, jax.random.key(seed), batches, data.known.of(rows))
        return state, jax.tree.map(jnp.add, sums, info.sums)

    return jax.lax.fori_loop(span[0], span[1], one_round, (state, dict.fromkeys(_LOGGED, jnp.zeros(()))))


class WganTrainer(CompletionTrainer):
    """Trains the scoring model as the `critic` of a second player, the `generator`."""

    def prepare(self) -> None:
        require(
            self.settings.backbone != PASSED,
            "A run cannot open without its backbone's class. Register it with register_backbone, and pass its name.",
        )
        super().prepare()

    def init(self) -> TrainState:
        key = jax.random.key(self.settings.seed)
        return self._joined(_init(key, self.settings.rates(), self._static_critic, self._static_settings))

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        plan = plan_epoch(self._examples, self.settings, epoch, self.settings.critic_steps)
        start = WganState(player(state, "critic"), player(state, "generator"))
        static = dict(critic=self._static_critic.in_epoch(epoch), settings=self._static_settings)
        return [devices.Steps(train_rounds, start, (self._placed_data, *self._placed(plan)), len(plan.seed), static)]

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        state, figures = super().train_epoch(state, epoch, report)
        uniform = math.log(len(self.graph.entities))
        if figures["entropy"] < _COLLAPSED * uniform:
            # With no figure of this epoch, so that Python shows it only once.
            message = (
                f"The generator has collapsed: its entropy is below {_COLLAPSED * uniform:.1f} nats, "
                f"where uniform is {uniform:.1f}. Raise entropy_bonus, or lower generator_learning_rate."
            )
            warnings.warn(message, TkgWarning, stacklevel=1)
        return state, figures

    def _joined(self, state: WganState) -> TrainState:
        critic, generator = state
        return TrainState(
            {"critic": critic.params, "generator": generator.params},
            {"critic": critic.optimizer, "generator": generator.optimizer},
        )

    @cached_property
    def _placed_data(self) -> TrainingSet:
        return devices.replicate(training_set(self._examples))


@partial(jit, static_argnames=("critic", "settings"))
def _init(key: Array, rates: dict[str, float], critic: ScoringModel, settings: CompletionSettings) -> WganState:
    return init_wgan(key, critic=critic, settings=settings.with_rates(**rates))
