"""A graph that goes on: new events join or correct its history, and later its splits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from tkg_jax._util.errors import TkgError, require
from tkg_jax.data.graph import SPLITS, TIME, Facts, Graph, distinct_rows
from tkg_jax.data.index import Slices
from tkg_jax.data.kinds import ids_of
from tkg_jax.data.occurrences import Occurrences, is_among, moment_of, period_and_offset
from tkg_jax.data.tables.facts import MAX_EXPANDED, Spans, TableFacts
from tkg_jax.data.tables.splits import split_in_time, with_observed_beside_twins
from tkg_jax.data.tables.times import DateRange


def with_events(
    graph: Graph, events: TableFacts, replacing: bool = False, *, adding: bool = False
) -> tuple[Graph, dict[str, Any]]:
    """Return the graph with the facts that it lacked, and an account of them. It is the same object if nothing changes.

    New names get the next ids. An open interval ends where a row with its start says so, and otherwise holds on to the
    new end of the history. A fact on a date that the graph already has it for is the same event again, and keeps the
    larger weight; with `adding` it is a further one. With `replacing`, the graph's facts in their dates go first.
    """
    require(
        not (adding and len(events.intervals)), "--add is for rows at a point in time, not intervals. Leave it out."
    )
    news = _in_ids_of(graph, events)
    stretches = events.date_ranges() if replacing else []
    occurrences, removed, had = _recounted(graph, news.occurrences, stretches, np.add if adding else np.maximum)

    before = _open_intervals(graph)
    is_replaced = _lies_in(stretches, moment_of(np.array(graph.num_times - 1), 0))
    ends = _ends_of(before, news.intervals)
    is_open = is_among(news.open_since, before) | ((ends < 0) & ~is_replaced)
    open_since = np.vstack([before[is_open], _not_among(before, news.open_since)])
    is_ended, end = ~is_open & (ends >= 0), graph.num_times - 1
    twins = open_since[is_among(before[is_ended, :TIME], open_since[:, :TIME])]
    holding = np.vstack([news.facts, _held(graph, twins, twins[:, TIME], end)])
    past_their_ends = _held(graph, before[is_ended], ends[is_ended] + 1, end)
    removed = _distinct(np.vstack([removed, _not_among(holding, past_their_ends)]))

    last = news.facts[:, TIME].max(initial=graph.next_time - 1)
    going_on = _held(graph, open_since, open_since[:, TIME].clip(min=end + 1), last)
    continued = np.vstack([going_on, _held(graph, before[is_ended], end + 1, ends[is_ended])])
    lacking = _not_among(graph.facts, news.facts)
    new = np.vstack([lacking, _not_among(lacking, continued)])
    parts = _with_facts(graph, new[np.argsort(new[:, TIME], kind="stable")], removed, joins_splits=replacing)
    goes_further = news.occurrences.moments.max(initial=-1) >= graph.observed_until
    has_blank_ends = len(before) or len(open_since) or len(graph.known_ends)
    new_ends = _not_among(graph.known_ends, news.ends if has_blank_ends else news.ends[:0])
    changed = replace(
        graph,
        entities=tuple(name for name, _ in news.entities),
        kinds=tuple(kind for _, kind in news.entities) if graph.kinds else (),
        relations=tuple(news.relations),
        open_triples=_distinct(open_since[:, :TIME]),
        open_since=open_since.astype(np.int32),
        known_ends=np.vstack([graph.known_ends, new_ends]).astype(np.int32),
        occurrences=occurrences,
        observed_until=0 if goes_further else graph.observed_until,
        **parts,  # type: ignore[arg-type]
    )
    staying = _not_among(removed, had)
    is_recounted = graph.occurrences.counts_of(staying) != occurrences.counts_of(staying)
    counts = {
        "rows": events.rows,
        "new_facts": len(new),
        "known_facts": len(news.facts) - len(lacking),
        "recounted_facts": int(is_recounted.sum()),
        "removed_facts": len(removed),
        "ended_intervals": int(np.sum(~is_open)),
        "new_entities": len(changed.entities) - len(graph.entities),
        "new_relations": len(changed.relations) - len(graph.relations),
        "last": changed.calendar.label(changed.num_times - 1),
    }
    if replacing:
        counts["replaced"] = [list(stretch.labels) for stretch in stretches]
    is_same = not (len(new) or len(removed) or is_recounted.any())
    is_same &= np.array_equal(open_since, before) and np.array_equal(occurrences.rows, graph.occurrences.rows)
    return graph if is_same else changed, counts


def with_time_passed(graph: Graph, until: int) -> Graph:
    """Return the graph as observed up to a moment of `moment_of`. Its open intervals hold until then."""
    if until == graph.observed_until:
        return graph
    continued = _held(graph, graph.open_triples, graph.num_times, period_and_offset(until - 1)[0])
    return replace(graph, observed=np.vstack([graph.observed, continued]), observed_until=until)


class _News(NamedTuple):
    """Events under a graph's ids. The names are the graph's, and then the new ones."""

    entities: list[tuple[str, str]]
    relations: list[str]
    facts: Facts
    occurrences: Occurrences
    """A row for each fact and date."""
    intervals: Spans
    open_since: Facts
    ends: Facts


def _in_ids_of(graph: Graph, events: TableFacts) -> _News:
    known, given = (list(zip_longest(part.entities, part.kinds)) for part in (graph, events))
    entities, entity_id = _appended(known, given)
    relations, relation_id = _appended(graph.relations, events.relations)

    def renumbered(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([entity_id[rows[:, 0]], relation_id[rows[:, 1]], entity_id[rows[:, 2]], rows[:, TIME:]])

    facts = renumbered(events.facts_of(events.spans))
    dated = Occurrences(renumbered(events.occurrences.rows), events.occurrences.weights).in_full(facts)
    return _News(
        entities, relations, facts, dated, *map(renumbered, (events.intervals, events.open_since, events.ends))
    )


def refuse_unclear_overlap(graph: Graph, events: TableFacts) -> None:
    """Refuse events of which only the user can say whether they repeat what the graph has, or add to it."""
    news = _in_ids_of(graph, events)

    def spelled(fact: np.ndarray) -> str:
        return f"{graph.labels[fact[0]]} | {graph.relations[fact[1]]} | {graph.labels[fact[2]]}"

    for fact in _second_deliveries(graph, news)[:1]:
        raise TkgError(
            f"{events.place_of(fact[TIME])} is a date on which the run has {spelled(fact)} already, and the table "
            f"lacks some of the run's rows for it. Give --add if its rows are further events, --replace if they are "
            f"all of its dates' events, or --force if they repeat earlier ones."
        )
    before = _open_intervals(graph)
    unmatched = before[(_ends_of(before, news.intervals) < 0) & ~is_among(news.open_since, before)]
    pairs = _with_closed_rows(unmatched, news.intervals)
    for row in pairs[pairs["end"] > pairs["since"]].to_numpy()[:1]:
        since = graph.calendar.label(row[TIME])
        raise TkgError(
            f"{events.place_of(row[-1])} ends {spelled(row)}, which the run has as open since {since}, but the row has "
            f"another start. Give it the start {since} to end that interval, or add --force if it is another one."
        )


def _second_deliveries(graph: Graph, news: _News) -> Facts:
    """Return the known facts of those dates for which the news neither hold all earlier rows nor merely repeat some."""
    given = news.occurrences.keeping(~is_among(news.intervals[:, :TIME], news.occurrences.rows[:, :TIME]))
    if (graph.occurrences.weights == 1).all() and (given.weights == 1).all():
        return given.facts[:0]  # These data never have a fact twice on one date, so a known row is a repeat.
    known = graph.occurrences.in_full(graph.facts[np.isin(graph.facts[:, TIME], given.facts[:, TIME])])
    return given.facts[given.is_unclear_after(known)]


def _open_intervals(graph: Graph) -> Facts:
    """Return the first fact of each open interval. Where the graph does not name it, it follows the latest gap."""
    named = graph.open_since[is_among(graph.open_triples, graph.open_since[:, :TIME])]
    facts = graph.facts[is_among(_not_among(named[:, :TIME], graph.open_triples), graph.facts[:, :TIME])]
    firsts = facts[~is_among(facts + np.array([0, 0, 0, 1]), facts)]
    latest_first = firsts[np.argsort(-firsts[:, TIME])]
    return np.vstack([named, latest_first[distinct_rows(latest_first[:, :TIME])]])


def _with_closed_rows(open_since: Facts, intervals: Spans) -> pd.DataFrame:
    """Pair each open interval, whose position is the index, with each row that gives its triple an end."""
    triple = ["subject", "relation", "object"]
    closed = pd.DataFrame(intervals[intervals[:, -1] >= 0], columns=[*triple, "start", "end"])
    return pd.DataFrame(open_since, columns=[*triple, "since"]).reset_index().merge(closed).set_index("index")


def _ends_of(open_since: Facts, intervals: Spans) -> Int[np.ndarray, " open"]:
    """Return the end that a row with the same start, or with none, gives each open interval; or -1."""
    pairs = _with_closed_rows(open_since, intervals)
    is_same = (pairs["start"] == pairs["since"]) | ((pairs["start"] < 0) & (pairs["end"] >= pairs["since"]))
    return pairs["end"][is_same].groupby(level=0).max().reindex(range(len(open_since)), fill_value=-1).to_numpy(int)


def _held(graph: Graph, intervals: Int[np.ndarray, "open columns"], first: ArrayLike, last: ArrayLike) -> Facts:
    """Return a fact of each interval's triple for each period from its `first` to its `last`."""
    first, last = (np.broadcast_to(end, len(intervals)).astype(np.int64) for end in (first, last))
    lengths = (last + 1 - first).clip(min=0)
    require(
        lengths.sum() <= MAX_EXPANDED,
        f"Up to {graph.calendar.label(last.max(initial=0))}, the run's open intervals would pass the limit of "
        f"{MAX_EXPANDED:,} facts. Check the new dates.",
    )
    row, time = Slices(first, lengths).entries()
    return np.column_stack([intervals[row, :TIME], time])


def _recounted(
    graph: Graph, given: Occurrences, replaced: Sequence[DateRange], combine: np.ufunc
) -> tuple[Occurrences, Facts, Facts]:
    """Return the graph's new occurrences, the facts left without any, and those that it had in the periods at stake."""
    ends = [period_and_offset(moment)[0] for stretch in replaced for moment in (stretch.first, stretch.last)]
    times = np.append(given.facts[:, TIME], ends)
    first, last = times.min(initial=graph.num_times), times.max(initial=-1)
    had = graph.facts[(first <= graph.facts[:, TIME]) & (graph.facts[:, TIME] <= last)]
    own, time = graph.occurrences, graph.occurrences.facts[:, TIME]
    old = own.keeping((first <= time) & (time <= last)).in_full(had)
    merged = old.keeping(~_lies_in(replaced, old.moments)).concatenated(given).merged(combine)
    earlier, later = own.keeping(time < first), own.keeping(time > max(first - 1, last))
    return earlier.concatenated(merged.without_defaults(), later), _not_among(merged.facts, had), had


def _lies_in(stretches: Sequence[DateRange], moments: Int[np.ndarray, "*n"]) -> Bool[np.ndarray, "*n"]:
    inside = np.zeros(moments.shape, bool)
    for first, last, _ in stretches:
        inside |= (first <= moments) & (moments <= last)
    return inside


def _with_facts(graph: Graph, new: Facts, removed: Facts, joins_splits: bool) -> dict[str, Facts]:
    """Return the splits and the observed facts after a change. A correction goes to the split of its date."""
    parts = {part: getattr(graph, part) for part in (*SPLITS, "observed")}
    ends = [int(parts[split][:, TIME].max()) for split in SPLITS]
    is_by_date = joins_splits and graph.is_chronological
    place = np.searchsorted(ends, new[:, TIME]) if is_by_date else np.full(len(new), len(SPLITS))
    for number, (part, facts) in enumerate(parts.items()):
        kept = facts[~is_among(removed, facts)] if len(removed) else facts
        parts[part] = np.vstack([kept, new[place == number]])
    is_whole = all(len(parts[split]) for split in SPLITS)
    require(
        is_whole and max(facts[:, TIME].max(initial=0) for facts in parts.values()) >= max(ends),
        f"The correction would leave a split without facts, or end the history before "
        f"{graph.calendar.label(max(ends))}, where the run's splits end. Train on the corrected table in a new folder.",
    )
    return parts


def differences(earlier: Graph, later: Graph) -> dict[str, int]:
    """Count the facts that were removed, added or given another count, in each split and among the observed ones."""
    changed = {}
    for part in *SPLITS, "observed":
        before, after = getattr(earlier, part), getattr(later, part)
        is_kept = is_among(before, after)
        recounted = earlier.occurrences.counts_of(after[is_kept]) != later.occurrences.counts_of(after[is_kept])
        changed[part] = int(np.sum(~is_among(after, before)) + np.sum(~is_kept) + np.sum(recounted))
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
    """Return the known names and then the new ones, and the position there of each that is given."""
    names = [*known, *compress(given, ids_of(known, given) < 0)]
    return names, ids_of(names, given)


def _distinct(rows: np.ndarray) -> np.ndarray:
    return rows[np.sort(distinct_rows(rows))]


def _not_among(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    firsts = distinct_rows(np.vstack([known, rows])) - len(known)
    return rows[np.sort(firsts[firsts >= 0])]


def with_observed_in_splits(graph: Graph) -> Graph:
    """Move the observed facts into the splits. Splits in time move forward, so what was trained on is never tested."""
    if not len(graph.observed):
        return graph
    if not graph.is_chronological:
        return with_observed_beside_twins(graph)
    facts, total = graph.facts, len(graph.facts) - len(graph.observed)
    shares = len(graph.valid) / total, len(graph.test) / total
    _, valid, test = split_in_time(facts, shares)
    valid_from = max(valid[:, TIME].min(), graph.valid[:, TIME].min())
    test_from = max(test[:, TIME].min(), graph.test[:, TIME].min())
    train, valid, test = split_in_time(facts, shares, valid_from, test_from)
    return replace(graph, train=train, valid=valid, test=test, observed=facts[:0])
