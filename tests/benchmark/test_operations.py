import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tkg_jax.benchmark.operations import operations_of, operations_of_steps
from tkg_jax.training.devices import Steps, copy_to_devices
from tkg_jax.training.step import Hyperparameters

ROWS = np.ones((3, 5), np.float32)


def unused_product(rows):
    return jax.jit(lambda rows: (rows @ rows.T, -rows))(rows)[1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rows: rows @ rows.T, 2 * 3 * 5 * 3),
        (lambda rows: jnp.exp(rows).sum(axis=0), 15 + 15),
        (lambda rows: jax.lax.conv(rows[None], jnp.ones((7, 3, 2)), (1,), "VALID"), 2 * (7 * 4) * (3 * 2)),
        (lambda rows: rows.at[jnp.arange(2) + 1].add(rows[:2]), 10),
        (lambda rows: jax.lax.scan(lambda rows, _: (2 * rows, None), rows, length=4)[0], 4 * 15),
        (unused_product, 15),
    ],
)
def test_a_program_counts_as_on_paper(function, expected):
    assert operations_of(jax.make_jaxpr(function)(ROWS).jaxpr) == expected


def take_steps(state, rows, plan, hyperparameters, span, *, axis_name):
    @jax.jit
    def step(index, state):
        return jax.lax.switch(plan[index], [jnp.tanh, lambda state: state @ rows.T @ rows], state)

    return jax.lax.fori_loop(span[0], span[1], step, state), {}


@pytest.mark.parametrize("entities", [None, 3])
def test_steps_count_by_the_branches_that_their_plan_takes(entities):
    plan = np.array([[0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 1]])
    rows, numbers = copy_to_devices(ROWS, sharded=bool(entities)), Hyperparameters(None, np.int32(1))
    steps = Steps(take_steps, {}, jnp.array(ROWS), rows, [plan], numbers, 10, entities)
    assert operations_of_steps(steps) == 7 * 15 + 3 * 2 * (2 * 3 * 5 * 3)
