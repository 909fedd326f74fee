"""A graph that goes on: new events join or correct its history, and later its splits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import SPLITS, TIME, Facts, Graph, distinct_rows
from tkg_jax.data.kinds import ids_of
from tkg_jax.data.occurrences import Occurrences, moment_of, sort_keys
from tkg_jax.data.tables.events import MAX_EXPANDED, Events
from tkg_jax.data.tables.splits import split_in_time, with_observed_beside_twins
from tkg_jax.data.tables.times import Stretch


def with_events(graph: Graph, events: Events, replacing: bool = False) -> tuple[Graph, dict[str, Any]]:
    """The graph with the facts that it lacked, and an account of them. It is the same object if nothing changes.

    New names get the next ids. The graph's open intervals hold on to the new end of its history. A fact on a date that
    the graph already has it for is the same event again, and keeps the larger weight. With `replacing`, whatever the
    graph has in the dates of the events goes first.
    """
    known, given = (list(zip_longest(part.entities, part.kinds)) for part in (graph, events))
    entities, entity_id = _appended(known, given)
    relations, relation_id = _appended(graph.relations, events.relations)

    def renumbered(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([entity_id[rows[:, 0]], relation_id[rows[:, 1]], entity_id[rows[:, 2]], rows[:, TIME:]])

    facts, opened = renumbered(events.facts_of(events.spans)), renumbered(events.open_triples)
    stretches = events.stretches() if replacing else []
    dated = Occurrences(renumbered(events.occurrences.rows), events.occurrences.weights).in_full(facts)
    occurrences, removed, had = _recounted(graph, dated, stretches)

    is_open = _is_among(opened, graph.open_triples) | ~_lies_in(stretches, moment_of(np.array(graph.num_times - 1), 0))
    continued = _continued(graph, graph.open_triples[is_open], last=int(facts[:, TIME].max(initial=0)))
    lacking = _not_among(graph.facts, facts)
    new = np.vstack([lacking, _not_among(lacking, continued)])
    parts = _with_facts(graph, new[np.argsort(new[:, TIME], kind="stable")], removed, joins_splits=replacing)
    changed = replace(
        graph,
        entities=tuple(name for name, _ in entities),
        kinds=tuple(kind for _, kind in entities) if graph.kinds else (),
        relations=tuple(relations),
        open_triples=np.vstack([graph.open_triples[is_open], _not_among(graph.open_triples, opened)]),
        occurrences=occurrences,
        **parts,  # type: ignore[arg-type]
    )
    staying = _not_among(removed, had)
    is_recounted = graph.occurrences.counts_of(staying) != occurrences.counts_of(staying)
    counts = {
        "rows": events.rows,
        "new_facts": len(new),
        "known_facts": len(facts) - len(lacking),
        "recounted_facts": int(is_recounted.sum()),
        "new_entities": len(changed.entities) - len(graph.entities),
        "new_relations": len(changed.relations) - len(graph.relations),
        "last": changed.calendar.label(changed.num_times - 1),
    }
    if replacing:
        counts |= {"removed_facts": len(removed), "replaced": [list(stretch.labels) for stretch in stretches]}
    is_same = not (len(new) or len(removed) or is_recounted.any())
    is_same &= np.array_equal(changed.open_triples, graph.open_triples)
    is_same &= np.array_equal(occurrences.rows, graph.occurrences.rows)
    return graph if is_same else changed, counts


def _recounted(graph: Graph, given: Occurrences, replaced: Sequence[Stretch]) -> tuple[Occurrences, Facts, Facts]:
    """The graph's new occurrences, the facts that are left without any, and those it had in the periods at stake."""
    ends = [moment >> 32 for stretch in replaced for moment in (stretch.first, stretch.last)]
    times = np.append(given.facts[:, TIME], ends)
    first, last = times.min(initial=graph.num_times), times.max(initial=-1)
    had = graph.facts[(first <= graph.facts[:, TIME]) & (graph.facts[:, TIME] <= last)]
    own, time = graph.occurrences, graph.occurrences.facts[:, TIME]
    old = own.keeping((first <= time) & (time <= last)).in_full(had)
    merged = old.keeping(~_lies_in(replaced, old.moments)).beside(given).merged(np.maximum)
    occurrences = own.keeping(time < first).beside(merged.shortened()).beside(own.keeping(time > max(first - 1, last)))
    return occurrences, _not_among(merged.facts, had), had


def _lies_in(stretches: Sequence[Stretch], moments: Int[np.ndarray, "*n"]) -> Bool[np.ndarray, "*n"]:
    inside = np.zeros(moments.shape, bool)
    for first, last, _ in stretches:
        inside |= (first <= moments) & (moments <= last)
    return inside


def _with_facts(graph: Graph, new: Facts, removed: Facts, joins_splits: bool) -> dict[str, Facts]:
    """The splits and the observed facts. A correction within splits in time goes to the split of its date."""
    parts = {part: getattr(graph, part) for part in (*SPLITS, "observed")}
    ends = [int(parts[split][:, TIME].max()) for split in SPLITS]
    is_by_date = joins_splits and graph.is_chronological
    place = np.searchsorted(ends, new[:, TIME]) if is_by_date else np.full(len(new), len(SPLITS))
    for number, (part, facts) in enumerate(parts.items()):
        kept = facts[~_is_among(removed, facts)] if len(removed) else facts
        parts[part] = np.vstack([kept, new[place == number]])
    is_whole = all(len(parts[split]) for split in SPLITS)
    require(
        is_whole and max(facts[:, TIME].max(initial=0) for facts in parts.values()) >= max(ends),
        f"The replacement would leave a split without facts, or end the history before "
        f"{graph.calendar.label(max(ends))}, where the run's splits end. Train on the corrected table in a new folder.",
    )
    return parts


def differences(earlier: Graph, later: Graph) -> dict[str, int]:
    """For each split and for the observed facts, how many facts were removed, added, or got another count."""
    changed = {}
    for part in *SPLITS, "observed":
        before, after = getattr(earlier, part), getattr(later, part)
        is_kept = _is_among(before, after)
        recounted = earlier.occurrences.counts_of(after[is_kept]) != later.occurrences.counts_of(after[is_kept])
        changed[part] = int(np.sum(~_is_among(after, before)) + np.sum(~is_kept) + np.sum(recounted))
    return changed


def account_of_undoing(graph: Graph, earlier: Graph) -> dict[str, Any]:
    return {
        "removed_facts": len(_not_among(earlier.facts, graph.facts)),
        "restored_facts": len(_not_among(graph.facts, earlier.facts)),
        "removed_entities": len(graph.entities) - len(earlier.entities),
        "removed_relations": len(graph.relations) - len(earlier.relations),
        "last": earlier.calendar.label(earlier.num_times - 1),
    }


def _appended(known: Sequence[Any], given: Sequence[Any]) -> tuple[list[Any], Int[np.ndarray, " given"]]:
    """The known names and then the new ones, and the position there of each that is given."""
    names = [*known, *compress(given, ids_of(known, given) < 0)]
    return names, ids_of(names, given)


def _not_among(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    firsts = distinct_rows(np.vstack([known, rows])) - len(known)
    return rows[np.sort(firsts[firsts >= 0])]


def _is_among(known: np.ndarray, rows: np.ndarray) -> Bool[np.ndarray, " rows"]:
    keys = sort_keys(np.vstack([known, rows]))
    return np.isin(keys[len(known) :], keys[: len(known)])


def _continued(graph: Graph, triples: Int[np.ndarray, "open 3"], last: int) -> Facts:
    """The facts of the open intervals, from the end of the history to the step `last`."""
    times = np.arange(graph.num_times, last + 1)
    require(
        len(triples) * len(times) <= MAX_EXPANDED,
        f"Up to {graph.calendar.label(last)}, the run's open intervals would pass the limit of {MAX_EXPANDED:,} facts. "
        f"Check the new dates.",
    )
    return np.column_stack([np.tile(triples, (len(times), 1)), times.repeat(len(triples))])


def with_observed_in_splits(graph: Graph) -> Graph:
    """Move the observed facts into the splits. Splits in time move forward, so what was trained on is never tested."""
    if not len(graph.observed):
        return graph
    if not graph.is_chronological:
        return with_observed_beside_twins(graph)
    facts, total = graph.facts, len(graph.facts) - len(graph.observed)
    shares = len(graph.valid) / total, len(graph.test) / total
    moved = split_in_time(facts, shares)
    firsts = (
        int(max(new[:, TIME].min(), old[:, TIME].min()))
        for new, old in zip(moved[1:], (graph.valid, graph.test), strict=True)
    )
    train, valid, test = split_in_time(facts, shares, *firsts)
    return replace(graph, train=train, valid=valid, test=test, observed=facts[:0])
