from dataclasses import replace

import jax
import numpy as np
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts
from tkg_jax import TkgError
from tkg_jax.data import IntervalCalendar, orient
from tkg_jax.evaluation import Queries


def arguments_for(run, side, count):
    """Queries at several times, and for CyGNet their history."""
    facts = orient(run.graph.facts, side)
    subject, relation, _, time = facts[:: -len(facts) // count][:count].T
    if run.model != "cygnet":
        return subject, relation, time
    is_earlier = (facts[:, 0] == subject[:, None]) & (facts[:, 1] == relation[:, None]) & (facts[:, 3] < time[:, None])
    return subject, relation, time, is_earlier @ np.eye(len(run.graph.entities), dtype=bool)[facts[:, 2]]


def require_the_runs_scores(run, side):
    score, arguments = tkg_jax.scoring_function(run, side), arguments_for(run, side, 8)
    shapes = jax.export.symbolic_args_specs(arguments, "queries, ...")
    exported = jax.export.export(jax.jit(score))(run.params, *shapes)
    expected = run.score(Queries(side, *arguments[:3], arguments[2]))
    np.testing.assert_allclose(exported.call(run.params, *arguments), expected, atol=1e-4)
    return score, arguments


@pytest.mark.parametrize("model", ["cygnet", "tcomplex"])
def test_it_gives_the_runs_scores_and_takes_export_grad_and_vmap(runs, model):
    run = runs(model)
    score, arguments = require_the_runs_scores(run, "subject")

    def of_scaled_entities(factor):
        def scaled(path, leaf):
            return factor * leaf if path[-1].key == "entity" else leaf

        return score(jax.tree.map_with_path(scaled, run.params), *arguments)[:, 1].sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(of_scaled_entities)))(np.float32([0.99, 1, 1.01]))
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 0.02, rtol=0.02)
    assert slopes[1] != 0
    with pytest.raises(TkgError, match="for cygnet alone, the dense history"):
        score(run.params, *arguments, arguments[0])


@pytest.mark.filterwarnings("ignore:The run has ended at chance")
def test_an_interval_is_scored_at_both_its_ends(tmp_path):
    ends = ((0, 0), (0, 1), (1, -1)) * 4
    calendar = IntervalCalendar(tuple((str(n), str(n)) for n in range(12)), ((-40, 1900), (1901, 1950)), ends)
    graph = replace(graph_of(random_facts(0)), calendar=calendar)
    require_the_runs_scores(tkg_jax.train(graph, "tcomplex", out=tmp_path, dim=4, epochs=1, progress=False), "object")


def test_a_model_that_looks_facts_up_has_none(runs):
    with pytest.raises(TkgError, match=r"recurrency .* no pure function"):
        tkg_jax.scoring_function(runs("recurrency"))
