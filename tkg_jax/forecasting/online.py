"""Online evaluation: a forecaster learns from each snapshot after it has been scored on it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import TIME, Facts
from tkg_jax.data.index import Ids
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.forecaster import Forecaster, ForecasterSettings
from tkg_jax.forecasting.scoring import IndexedHistory, NetworkScorer
from tkg_jax.forecasting.step import Carry, optimizer_of, train_steps
from tkg_jax.training.optimizers import evaluation_params
from tkg_jax.training.step import Hyperparameters, TrainState

_train_steps = jit(train_steps, static_argnames=("model", "shapes"))


class OnlineScorer(NetworkScorer):
    """A scorer that trains a copy of the weights on each snapshot after `last_trained`, once it is past."""

    def __init__(
        self,
        model: Forecaster,
        params: PyTree,
        history: IndexedHistory,
        facts: Facts,
        last_trained: int,
        settings: ForecasterSettings,
        known_since: Int[np.ndarray, " answers"] | None,
    ) -> None:
        super().__init__(model, params, settings, history, known_since)
        batches = Batches(facts[facts[:, TIME] > last_trained], model, history.index, online=True)
        self._shapes, self._hyperparameters = batches.shapes, Hyperparameters(settings, np.int32(batches.steps))
        plan = jax.tree.map(lambda stacked: stacked[0], batches.epoch(seed=0, number=0))
        self._times, self._plan = plan.batches.queries.time, jax.device_put(plan)

        state = self.state_at(last_trained) if model.carries_state() else None
        trained = TrainState(params, optimizer_of(model, self._hyperparameters).init(params))
        # A copy, since scoring consumes its own state.
        self._carry = Carry(trained, jax.tree.map(jnp.copy, state))
        self._steps_taken = 0

    def read(self, method: str, subject: Ids, relation: Ids, time: int, cutoff: int) -> Float[Array, "queries answers"]:
        due = int(np.searchsorted(self._times, min(cutoff, time)))
        assert due >= self._steps_taken, "an earlier query would be scored by weights that know its answer"
        if due > self._steps_taken:
            span = np.array([self._steps_taken, due], np.int32)
            arguments = self._history.tables, self._plan, self._hyperparameters, span
            self._carry, _ = _train_steps(self._carry, *arguments, model=self._model, shapes=self._shapes)
            self._params, self._steps_taken = evaluation_params(self._carry.trained), due
        return super().read(method, subject, relation, time, cutoff)
