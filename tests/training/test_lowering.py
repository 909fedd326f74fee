"""Every model's steps suit an accelerator, as far as can be told without one."""

import jax
import pytest
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from programs import ranking_program, training_program

from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax._util.compiler import recording_calls
from tkg_jax.models import FORECASTERS, SCORING_MODELS

GRAPH = graph_of(random_facts(0))
CASES = {name: (name, {"dim": 6}) for name in (*FORECASTERS, *SCORING_MODELS)} | {
    "recurrency": ("recurrency", {}),
    "the steps of tally": ("tally", {"batch_size": 8, "epochs": 1}),
    "dense cygnet": ("cygnet", {"dim": 6, "dense_history": True}),
    "frequency": ("distmult", {"dim": 6, "sampler": "frequency"}),
    "wgan": ("distmult", {"dim": 6, "sampler": "wgan", "mask": "any-time"}),
    "wasserstein": ("tcomplex", {"dim": 6, "recipe": "wasserstein"}),
    "paper": ("ttranse", {"dim": 6, "recipe": "paper"}),
}


def loops_of_unknown_length(jaxpr):
    """JAX writes those of known length as `scan`."""
    inner = (part for equation in jaxpr.eqns for part in jaxprs_in_params(equation.params))
    return sum(equation.primitive.name == "while" for equation in jaxpr.eqns) + sum(map(loops_of_unknown_length, inner))


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_steps_lower_for_cuda_and_tpu_and_hold_no_loop_of_unknown_length(case):
    model, changes = CASES[case]
    trainer = trainer_of(model, GRAPH, **changes)
    training = training_program(trainer)
    assert (training is None) == (model == "recurrency")
    for program in filter(None, [training, ranking_program(trainer) if case == model else None]):
        traced = program.trace(jax.devices()[0])
        assert loops_of_unknown_length(traced.jaxpr.jaxpr) == program.is_loop, "only the loop over the steps"
        text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
        assert "xf64>" not in text and "callback" not in text


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_tallys_ranking_lowers_for_cuda_and_tpu(graph):
    """It counts on the host between its programs, so they are found by running it."""
    trainer = trainer_of("tally", graph)
    params = trainer.init().params
    with recording_calls() as programs:
        trainer.validate(params)
    assert programs
    for program in set(programs):
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in program.in_avals]
        text = jax.jit(jaxpr_as_fun(program)).trace(*shapes).lower(lowering_platforms=("cuda", "tpu")).as_text()
        assert "xf64>" not in text and "callback" not in text
