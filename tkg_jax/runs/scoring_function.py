"""A run's scores as a pure function of its weights and some queries, for JAX's transformations and for export."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.errors import require, require_choice
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data.graph import ENTITY_SIDES, Side
from tkg_jax.forecasting.cygnet import CyGNet, CyGNetSettings
from tkg_jax.forecasting.history.answers import SnapshotQueries
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer

_Id = Int[Array, ""]
_Row = Float[Array, " answers"]


def scoring_function(run: RunOrPath, side: Side = "object") -> Callable[..., Float[Array, "queries answers"]]:
    """Return the pure function by which a run of CyGNet or of an embedding model scores all answers.

    `jax.jit`, `jax.grad`, `jax.vmap` and `jax.export` take it, the last with a symbolic number of queries.

    Args:
        run: a run, or its folder.
        side: what the queries ask for: object or subject, or for a CyGNet that predicts them, relation.

    Returns:
        `score(params, subject, relation, time)`, which for CyGNet also takes the dense `history` of the queries.
        `params` is a tree like the run's. The ids are in the columns of `orient(facts, side)`, and are not checked.
        `time` is one for all queries, or one for each.
    """
    run = ready_to_answer(run)
    require(
        run.model == "cygnet" or run.model in SCORING_MODELS,
        f"{run.model} looks its evidence up on the host, so its scores are no pure function. "
        f"Use `run.score`, or a run of cygnet or of an embedding model.",
    )
    score_one = _of_cygnet(run, side) if run.model == "cygnet" else _of_embeddings(run, side)

    def score(
        params: PyTree,
        subject: Int[ArrayLike, " queries"],
        relation: Int[ArrayLike, " queries"],
        time: Int[ArrayLike, "*#queries"],
        *history: Float[ArrayLike, "queries answers"],
    ) -> Float[Array, "queries answers"]:
        require(
            len(history) == (run.model == "cygnet"),
            "Give the weights, the subjects, the relations and the time; and for cygnet alone, the dense history.",
        )
        # Mapping over single queries keeps their number out of the models' code, so that it may be symbolic.
        axes = None, 0, 0, 0 if jnp.ndim(time) else None, *[0] * len(history)
        with jax.default_matmul_precision("highest"):
            return jax.vmap(score_one, axes)(params, *map(jnp.asarray, (subject, relation, time, *history)))

    return score


def _of_cygnet(run: Run, side: Side) -> Callable[..., _Row]:
    require_choice("side", side, run.predictor.sides)
    network = CyGNet(run.graph.sizes(side), cast(CyGNetSettings, run.settings))

    def score_one(params: PyTree, subject: _Id, relation: _Id, time: _Id, history: _Row) -> _Row:
        query = SnapshotQueries(subject[None], jnp.zeros(1, int), relation[None], time)
        return network.bind(params[side]).scores(query, history[None])[0]

    return score_one


def _of_embeddings(run: Run, side: Side) -> Callable[..., _Row]:
    require_choice("side", side, ENTITY_SIDES)
    trainer = cast(CompletionTrainer, run.trainer)
    points, inverse = trainer.points, trainer.points.relations * (side == "subject")

    def at_point(params: PyTree, subject: _Id, relation: _Id, time: _Id) -> _Row:
        model = trainer.critic.bind(params["critic"])
        return model.rank_all(model.lookup(subject[None]), (relation + inverse)[None], time)[0]

    if run.graph.calendar.is_ordered:
        return at_point
    ends = np.array([points.of_time(time) for time in range(points.askable.stop)], np.int32)

    def over_interval(params: PyTree, subject: _Id, relation: _Id, time: _Id) -> _Row:
        start, end = (at_point(params, subject, relation + offset, point) for offset, point in jnp.asarray(ends)[time])
        return start + end

    return over_interval
