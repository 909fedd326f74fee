"""What weights have seen, and whether other data holds any of it out.

Graphs have ids and periods of their own, so a fact is compared by its names and by the span of time that it covers.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tkg_jax._util.errors import counted
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph
from tkg_jax.tasks import Task

Records = Int[np.ndarray, "facts 5"]
"""Rows of a hash of each of a fact's three names, and its span."""
_TRIPLE, _PAIR, _BEGIN, _END = [SUBJECT, RELATION, OBJECT], [SUBJECT, OBJECT], 3, 4

_SPLIT_NAMES = {"valid": "validation", "test": "test"}
_AGREEING = 0.8
"""Two graphs number their steps alike if each has this share of the other's facts, among the steps that both cover.

A random split leaves a tenth of the facts unseen.
"""


class Seen(NamedTuple):
    """The facts of one graph that weights were fitted on, or that chose their epoch."""

    data: str
    fingerprint: str | None
    """The fingerprint of that graph's facts and splits, or None if no split was held out."""
    has_dates: bool
    records: Records


def seen_in(task: Task) -> Seen:
    graph = task.graph
    fingerprint = graph.facts_fingerprint if task.holds_out else None
    return Seen(graph.name, fingerprint, graph.calendar.has_dates, _records(graph, task.seen_facts))


def find_leak(seen: Sequence[Seen], graph: Graph, held_out: Sequence[str]) -> str | None:
    """Say why weights may not be scored on these splits, as the end of a sentence about them, or return None.

    Args:
        seen: by the weights, and by all that they started from.
        graph: the new data.
        held_out: the splits, in order. With none, the weights must only not know what comes after the data.
    """
    for part in seen:
        # On the very same splits, validation only goes on choosing, as it does when a run resumes.
        if part.fingerprint != graph.facts_fingerprint and (leak := _leak(part, graph, held_out)):
            return leak
    return None


def _leak(seen: Seen, graph: Graph, held_out: Sequence[str]) -> str | None:
    if not (held_out or graph.is_chronological):
        return None
    is_comparable = _share_a_clock(seen, graph)
    if graph.is_chronological and is_comparable:
        return _seen_period(seen, graph, held_out)
    unknown = f"have seen {seen.data}, whose times cannot be compared with those of {graph.name}"
    if graph.is_chronological:
        return f"{unknown}, so they may know its future"
    # The splits are interleaved, so the period is no secret, and the facts are.
    known = seen.records.copy()
    if not is_comparable:  # Its facts may then lie at any time.
        known[:, [_BEGIN, _END]] = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    # A relation that the graph lacks may be one of its own under another name, or the inverse of one.
    renamed = known[~np.isin(known[:, RELATION], _hashes(graph.relations))]
    renamed = np.vstack([renamed, renamed[:, [OBJECT, RELATION, SUBJECT, _BEGIN, _END]]])
    for split in held_out:
        held = _records(graph, graph.split(split))
        if count := np.sum(_among(held, known) | _among(held, renamed, _PAIR)):
            facts = counted(count, f"{_SPLIT_NAMES[split]} fact")
            certain = f"have seen {facts} of {graph.name}, in {seen.data}"
            return certain if is_comparable else f"{unknown}, so they may know {facts}"
    return None


def _seen_period(seen: Seen, graph: Graph, held_out: Sequence[str]) -> str | None:
    """Say if the weights have seen held-out dates, whatever the names: two sources may spell one event differently."""
    end, spans = int(seen.records[:, _END].max()), graph.calendar.spans
    last = np.datetime64(end - 1, "m") if seen.has_dates else seen.records[:, _BEGIN].max()
    until = f"have seen {seen.data} up to {str(last).removesuffix('T23:59')}"
    if not held_out:
        ending = f"{until}, and {graph.name} ends at {graph.calendar.label(graph.num_times - 1)}"
        return ending if end > spans(np.array([graph.num_times - 1]))[0, 1] else None
    first = int(graph.split(held_out[0])[:, TIME].min())
    beginning = f"the {_SPLIT_NAMES[held_out[0]]} split of {graph.name} begins at {graph.calendar.label(first)}"
    return f"{until}, and {beginning}" if end > spans(np.array([first]))[0, 0] else None


def _share_a_clock(seen: Seen, graph: Graph) -> bool:
    """Tell whether two graphs' times can be compared. Many number their steps from 0, so those must agree in facts."""
    if seen.has_dates or graph.calendar.has_dates:
        return seen.has_dates == graph.calendar.has_dates
    old, new = seen.records, _records(graph, graph.facts)
    if old[0, _END] - old[0, _BEGIN] != new[0, _END] - new[0, _BEGIN]:
        return False
    first, last = max(old[:, _BEGIN].min(), new[:, _BEGIN].min()), min(old[:, _BEGIN].max(), new[:, _BEGIN].max())
    if first > last:
        return True
    old, new = (part[(first <= part[:, _BEGIN]) & (part[:, _BEGIN] <= last)] for part in (old, new))
    return all(len(some) and _among(some, others).mean() >= _AGREEING for some, others in [(old, new), (new, old)])


def _among(records: Records, known: Records, names: Sequence[int] = _TRIPLE) -> Bool[np.ndarray, " facts"]:
    """Tell which records share these names, and some of their span, with a known fact."""

    def keyed(rows: Records, begin: str, end: str) -> pd.DataFrame:
        key = pd.util.hash_pandas_object(pd.DataFrame(rows[:, names]), index=False)
        return pd.DataFrame({"key": key, begin: rows[:, _BEGIN], end: rows[:, _END]})

    asked = keyed(records, "begin", "end").sort_values("end")
    earlier = keyed(known, "since", "until").sort_values("since")
    earlier["until"] = earlier.groupby("key")["until"].cummax()
    joined = pd.merge_asof(asked, earlier, left_on="end", right_on="since", by="key", allow_exact_matches=False)
    return (joined["until"] > joined["begin"]).to_numpy()[np.argsort(asked.index)]


def _records(graph: Graph, facts: Facts) -> Records:
    entities, relations = _hashes(graph.entities), _hashes(graph.relations)
    names = entities[facts[:, SUBJECT]], relations[facts[:, RELATION]], entities[facts[:, OBJECT]]
    return np.column_stack([*names, graph.calendar.spans(facts[:, TIME])])


def _hashes(names: Sequence[str]) -> Int[np.ndarray, " names"]:
    digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8] for name in names)
    return np.frombuffer(b"".join(digests), "<i8")
