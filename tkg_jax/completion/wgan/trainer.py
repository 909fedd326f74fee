"""Adversarial training: the loop of rounds that `jax.pmap` runs on each device, and its host side."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import TkgWarning, require
from tkg_jax._util.settings import PASSED
from tkg_jax.completion.epoch import Plan, of_players, player
from tkg_jax.completion.samplers import Examples
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import Sums, critic_optimizer
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.completion.wgan.generator import TrainingSet, training_set
from tkg_jax.completion.wgan.round import WganState, init_wgan, wgan_round
from tkg_jax.training import devices
from tkg_jax.training.step import Hyperparameters, TrainState
from tkg_jax.training.trainer import Figures

_LOGGED = "loss", "queries", "wasserstein", "entropy", "false_negatives"
_COLLAPSED = 0.2
"""A generator has collapsed when its entropy is below this share of the uniform distribution's.

One that follows a well-trained critic comes down to about 0.3.
"""


def train_rounds(
    state: TrainState,
    data: TrainingSet,
    plan: Plan,
    hyperparameters: Hyperparameters,
    span: Int[Array, " 2"],
    *,
    critic: ScoringModel,
    axis_name: str | None,
) -> tuple[TrainState, Sums]:
    """Run the plan's rounds from `span[0]` to `span[1]`, and sum their diagnostics."""
    settings, total_steps = hyperparameters
    critic, optimizer = critic.clone(dropout=settings.dropout), critic_optimizer(settings, total_steps)
    play = partial(wgan_round, critic=critic, settings=settings, axis_name=axis_name, optimizer=optimizer)

    def one_round(index: Int[Array, ""], carry: tuple[WganState, Sums]) -> tuple[WganState, Sums]:
        state, sums = carry
        rows, weight, seed = (values[index] for values in plan)
        subject, relation, answer, time = jnp.moveaxis(data.examples[rows], -1, 0)
        batches = Examples(subject, relation, answer, time, weight)
        state, info = play(state, jax.random.key(seed), batches, data.known.of(rows))
        return state, jax.tree.map(jnp.add, sums, info.sums)

    start = WganState(player(state, "critic"), player(state, "generator")), dict.fromkeys(_LOGGED, jnp.zeros(()))
    players, sums = jax.lax.fori_loop(span[0], span[1], one_round, start)
    return of_players(**players._asdict()), sums


class WganTrainer(CompletionTrainer):
    """Trains the scoring model as the `critic` of a second player, the `generator`."""

    def prepare(self) -> None:
        require(
            self.settings.backbone != PASSED,
            "A run cannot open without its backbone's class. Register it with register_backbone, and pass its name.",
        )
        super().prepare()

    def init(self) -> TrainState:
        players = _init(jax.random.key(self.settings.seed), self.settings.for_steps(), self._static_critic)
        return of_players(**players._asdict())

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        return [self._epoch(train_rounds, state, epoch, self.settings.critic_steps)]

    def end_epoch(self, results: Sequence[tuple[TrainState, Figures]]) -> tuple[TrainState, Figures]:
        state, figures = super().end_epoch(results)
        uniform = math.log(len(self.graph.entities))
        if figures["entropy"] < _COLLAPSED * uniform:
            # With no figure of this epoch, so that Python shows it only once.
            message = (
                f"The generator has collapsed: its entropy is below {_COLLAPSED * uniform:.1f} nats, "
                f"where uniform is {uniform:.1f}. Raise entropy_bonus, or lower generator_learning_rate."
            )
            warnings.warn(message, TkgWarning, stacklevel=1)
        return state, figures

    @cached_property
    def _placed_data(self) -> TrainingSet:
        return self._on_devices(training_set(self._examples))


@partial(jit, static_argnames="critic")
def _init(key: Array, settings: CompletionSettings, critic: ScoringModel) -> WganState:
    return init_wgan(key, critic=critic, settings=settings)
