"""Counting the floating-point operations of a program, from its jaxpr.

XLA's own count takes a loop for one turn and a switch for its largest branch, and some backends offer none.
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
    """Count the operations of all the steps on all devices, consuming the state."""
    counting = steps._replace(function=_count_steps, static=steps.static | {"counted": steps.function})
    ((_, operations),) = run_steps([counting], ignore_progress)
    return operations


def _count_steps(
    state: PyTree, *arguments: PyTree, counted: Callable[..., Any], axis_name: str | None, **static: Any
) -> tuple[PyTree, Float[Array, ""]]:
    program = jax.make_jaxpr(partial(counted, **static, axis_name=axis_name))(state, *arguments)
    return state, sum_over_devices(_as_run(program, *jax.tree.leaves((state, arguments))), axis_name)


def _as_run(program: ClosedJaxpr, *arguments: ArrayLike) -> Float[Array, ""]:
    """Count by the turns and branches that these arguments take. The compiler drops all that decides neither."""
    jaxpr = _without_dead_code(program.jaxpr)
    total = jnp.float32(sum(_of_equation(equation) for equation in jaxpr.eqns if not _decides(equation)))
    for equation in filter(_decides, jaxpr.eqns):
        up_to_it = _without_dead_code(jaxpr.replace(outvars=equation.invars))
        operands, params = jaxpr_as_fun(ClosedJaxpr(up_to_it, program.consts))(*arguments), equation.params
        if equation.primitive.name == "cond":
            total += jax.lax.switch(operands[0], [partial(_as_run, way) for way in params["branches"]], *operands[1:])
        elif equation.primitive.name == "while":
            total += _of_loop(operands, **params)
        else:
            total += _as_run(params["jaxpr"], *operands)
    return total


def _decides(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in ("cond", "while") or (name == "jit" and any(map(_decides, equation.params["jaxpr"].eqns)))


def _of_loop(
    operands: list[Array], cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, cond_nconsts: int, body_nconsts: int
) -> Float[Array, ""]:
    of_test, of_body = operands[:cond_nconsts], operands[cond_nconsts:][:body_nconsts]

    def goes_on(so_far: tuple[list[Array], Array]) -> Array:
        return jaxpr_as_fun(cond_jaxpr)(*of_test, *so_far[0])[0].any()

    def turn(so_far: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        carry, total = so_far
        return jaxpr_as_fun(body_jaxpr)(*of_body, *carry), total + _as_run(body_jaxpr, *of_body, *carry)

    return jax.lax.while_loop(goes_on, turn, (operands[cond_nconsts + body_nconsts :], jnp.float32(0)))[1]


def operations_of(jaxpr: Jaxpr) -> int:
    """Count without the arguments: a switch as its largest branch, and a loop of unknown length as one turn."""
    return sum(map(_of_equation, _without_dead_code(jaxpr).eqns))


def _of_equation(equation: JaxprEqn) -> int:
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
