"""A check that added columns read only the facts that their queries may read. `tkg_jax.testing` exports it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.plugins import load_installed
from tkg_jax.data.graph import SPLITS, TIME, Facts, Graph, with_inverses
from tkg_jax.data.sample import sample_graph
from tkg_jax.tally.columns import CANDIDATES, NAMES
from tkg_jax.tally.trainer import counter_of

if TYPE_CHECKING:
    from tkg_jax.tally.evidence import EvidenceCounter

_ASKED, _LEFT_OUT = 32, 8
"""So many facts are asked for at once, and so many are taken out of the graph in turn."""
_TOLERANCE = 1e-4


def check_columns(columns: str, graph: Graph | None = None, model: str | None = None) -> None:
    """Check that columns of Tally's evidence read neither the future, nor a held-out fact, nor a query's own fact.

    It changes those facts, and raises an `AssertionError` that names the first column to change with them.

    Args:
        columns: the name under which they are registered.
        graph: a small one. By default it is made up, and has no features.
        model: `tally` or `tally-completion`, for columns that serve only that one.
    """
    load_installed()
    if model is not None:
        require_choice("model", model, ("tally", "tally-completion"))
    require(columns != "none", "There are no columns to check. Give the name under which yours are registered.")
    graph = graph or sample_graph(days=20, facts_per_day=15)
    if model != "tally-completion":
        _check_future(columns, graph)
    if model != "tally":
        _check_completion(columns, graph)


def _check_future(columns: str, graph: Graph) -> None:
    """The cutoff lies among the training facts, since a training query may not read the later ones either."""
    times = np.unique(graph.train[:, TIME])
    cutoff = int(times[len(times) // 2])
    changes: dict[str, Any] = {part: _rewritten(graph, getattr(graph, part), cutoff) for part in (*SPLITS, "observed")}
    counters = [counter_of(each, False, columns=columns) for each in (graph, replace(graph, **changes))]
    asked = graph.train[graph.train[:, TIME] == cutoff][:_ASKED]
    for lead in 0, 2:
        before, after = (_columns_for(counter, asked, lead=lead) for counter in counters)
        _assert_same(counters[0], before, after, f"reads the future: when the facts from time {cutoff} on change")


def _check_completion(columns: str, graph: Graph) -> None:
    counter = counter_of(graph, True, columns=columns)
    drawn = np.random.default_rng(0).permutation(len(counter.training))
    other = replace(graph, valid=_rewritten(graph, graph.valid), test=_rewritten(graph, graph.test))
    asked = np.vstack([counter.training[drawn[:_ASKED]], graph.valid[:_ASKED], graph.test[:_ASKED]])
    before, after = (_columns_for(each, asked) for each in (counter, counter_of(other, True, columns=columns)))
    _assert_same(counter, before, after, "reads held-out facts in completion: when they change")

    for fact in drawn[:_LEFT_OUT]:
        without = counter_of(replace(graph, train=np.delete(counter.training, fact, axis=0)), True, columns=columns)
        asked = counter.training[[fact]]
        before, after = _columns_for(counter, asked, hidden=fact), _columns_for(without, asked)
        _assert_same(counter, before, after, f"reads its own fact in completion: without {asked[0].tolist()}")


def _rewritten(graph: Graph, facts: Facts, cutoff: int = 0) -> Facts:
    """Return the earlier facts, and twice as many random ones in place of those from the cutoff on."""
    later = np.repeat(facts[facts[:, TIME] >= cutoff], 2, axis=0)
    later[:, :TIME] = np.random.default_rng(0).integers(graph.sizes("object"), size=(len(later), TIME))
    return np.vstack([facts[facts[:, TIME] < cutoff], later])


def _columns_for(
    counter: "EvidenceCounter", facts: Facts, lead: int = 0, hidden: int = -1
) -> Float[np.ndarray, "queries candidates columns"]:
    """Ask for both sides of each fact, `lead` steps after the history ends, with the answer among the candidates."""
    subject, relation, answer, time = with_inverses(facts, len(counter.graph.relations)).T
    queries = counter.queries(subject, relation, time + lead, time)
    queries["hidden"] = hidden
    entities = np.arange(min(len(counter.graph.entities), CANDIDATES - 1))
    candidates = np.column_stack([answer, np.tile(entities, (len(answer), 1))])
    return counter.added_columns(queries, candidates)


def _assert_same(counter: "EvidenceCounter", before: np.ndarray, after: np.ndarray, fault: str) -> None:
    for place in np.argwhere(~np.isclose(before, after, rtol=_TOLERANCE, atol=_TOLERANCE))[:1]:
        name, (old, new) = counter.columns[len(NAMES) + place[-1]], (each[tuple(place)] for each in (before, after))
        raise AssertionError(f"The column {name!r} {fault}, it goes from {old:.6g} to {new:.6g}.")
