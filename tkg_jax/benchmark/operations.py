"""Counting the floating-point operations of a program, from its jaxpr.

XLA's own count treats a loop as one iteration and a switch as its largest branch, and some backends offer none.
A term of a matrix product counts as two operations, and other arithmetic as one for each element.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, ArrayLike, Float, PyTree

from tkg_jax._util.progress import ignore_progress
from tkg_jax.training.devices import Steps, run_steps
from tkg_jax.training.step import sum_over_devices

_ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "exp2", "expm1", "log", "log1p"),
    *("tanh", "logistic", "erf", "erfc", "sin", "cos"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin", "cumsum"),
}


def operations_of_steps(steps: Steps) -> float:
    """Count the operations of all the steps on all devices. The state is donated, so it cannot be used again."""
    counting = steps._replace(function=_count_steps, static=steps.static | {"counted": steps.function})
    ((_, operations),) = run_steps([counting], ignore_progress)
    return operations


def _count_steps(
    state: PyTree, *arguments: PyTree, counted: Callable[..., Any], axis_name: str | None, **static: Any
) -> tuple[PyTree, Float[Array, ""]]:
    program = jax.make_jaxpr(partial(counted, **static, axis_name=axis_name))(state, *arguments)
    return state, sum_over_devices(_count_executed(program, *jax.tree.leaves((state, arguments))), axis_name)


def _count_executed(program: ClosedJaxpr, *arguments: ArrayLike) -> Float[Array, ""]:
    """Count the operations of the loop iterations and branches that these arguments lead to.

    Only the values that control flow depends on are computed. XLA removes the rest as dead code.
    """
    jaxpr = _without_dead_code(program.jaxpr)
    total = jnp.float32(sum(_count_equation(equation) for equation in jaxpr.eqns if not _has_control_flow(equation)))
    for equation in filter(_has_control_flow, jaxpr.eqns):
        operands_jaxpr = _without_dead_code(jaxpr.replace(outvars=equation.invars))
        operands, params = jaxpr_as_fun(ClosedJaxpr(operands_jaxpr, program.consts))(*arguments), equation.params
        if equation.primitive.name == "cond":
            branches = [partial(_count_executed, branch) for branch in params["branches"]]
            total += jax.lax.switch(operands[0], branches, *operands[1:])
        elif equation.primitive.name == "while":
            total += _count_loop(operands, **params)
        else:
            total += _count_executed(params["jaxpr"], *operands)
    return total


def _has_control_flow(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in ("cond", "while") or (name == "jit" and any(map(_has_control_flow, equation.params["jaxpr"].eqns)))


def _count_loop(
    operands: list[Array], cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, cond_nconsts: int, body_nconsts: int
) -> Float[Array, ""]:
    cond_consts, body_consts = operands[:cond_nconsts], operands[cond_nconsts:][:body_nconsts]

    def condition(so_far: tuple[list[Array], Array]) -> Array:
        return jaxpr_as_fun(cond_jaxpr)(*cond_consts, *so_far[0])[0].any()

    def iterate(so_far: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        carry, total = so_far
        return jaxpr_as_fun(body_jaxpr)(*body_consts, *carry), total + _count_executed(body_jaxpr, *body_consts, *carry)

    return jax.lax.while_loop(condition, iterate, (operands[cond_nconsts + body_nconsts :], jnp.float32(0)))[1]


def operations_of(jaxpr: Jaxpr) -> int:
    """Count without the arguments: a switch as its largest branch, and a loop of unknown length as one iteration."""
    return sum(map(_count_equation, _without_dead_code(jaxpr).eqns))


def _count_equation(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        (summed_axes, _), _ = params["dimension_numbers"]
        return 2 * arrays[-1].size * math.prod(arrays[0].shape[axis] for axis in summed_axes)
    if name == "conv_general_dilated":
        kernel, output_axis = arrays[1], params["dimension_numbers"].rhs_spec[0]
        return 2 * arrays[-1].size * kernel.size // kernel.shape[output_axis]
    if name.startswith("scatter"):
        return 0 if name == "scatter" else arrays[2].size
    if name in _ARITHMETIC:
        return max(array.size for array in arrays) if jnp.issubdtype(arrays[0].dtype, jnp.inexact) else 0
    inner = list(map(operations_of, jaxprs_in_params(params)))
    if name == "shard_map":
        return math.prod(params["mesh"].shape[axis] for axis in params["manual_axes"]) * sum(inner)
    return max(inner) if name == "cond" else params.get("length", 1) * sum(inner)


def _without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
