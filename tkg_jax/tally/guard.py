"""What the pretrained weights have seen, and whether a graph holds any of it out.

A graph is known by its names and times, whatever its folder is called. For that, the package keeps a sample of each
source's training facts, with hashes in place of the names. `experiments/tally_pretraining.py` writes it.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph
from tkg_jax.data.index import pack
from tkg_jax.tally.pretrained import load_shipped

_SAMPLE = 1024
_FAMILIAR = 0.25
"""The share of facts with a source's names from which a graph counts as that source. The sample lacks the rare ones."""
_FEWEST_MATCHES, _AGREEING, _OVER_CHANCE = 30, 0.8, 2
"""A copy has at least so many of the sample's facts, and this share of those that lie in its range of times.

A copy of a part need only have that share of the facts whose pair it knows, if that is twice what chance would give.
"""
_EDGE_LISTS = {"enron": 125_235, "canparl": 74_478}
"""The sources that DyGLib and TGB also offer, and their rows there. Those files have other ids, and no dates."""


class PretrainingGraph(NamedTuple):
    """The record of one source: a graph that the weights were pretrained on."""

    facts: Facts
    """A sample of its training facts: the hashes of the three names, and the step."""
    steps: Int[np.ndarray, ""]
    """The weights have seen the steps before this one."""
    dates: Int[np.ndarray, " ends"]
    """When those steps begin and end, in minutes since 1970. Empty for a source without dates."""


def source_of(graph: Graph, steps: int | None = None) -> PretrainingGraph:
    """Return the record of a graph that was seen up to `steps`, by default to the end of its training split."""
    steps = steps or int(graph.train[:, TIME].max()) + 1
    sample = _hashed(graph, np.random.default_rng(0).permutation(graph.train)[:_SAMPLE])
    assert graph.calendar.is_ordered
    dates = graph.calendar.moments(np.array([0, steps])) if graph.calendar.has_dates else np.array([], "datetime64[m]")
    minutes = dates.astype("datetime64[m]").astype(np.int64)
    return PretrainingGraph(sample[np.lexsort(sample.T[::-1])], np.array(steps), minutes)


def pretraining_sources(forecasts: bool) -> dict[str, PretrainingGraph]:
    files = ("forecasting-sources", "streams-sources") if forecasts else ("completion-sources",)
    return {name: PretrainingGraph(**fields) for file in files for name, fields in load_shipped(file).items()}


def edge_list_of(graph: Graph) -> str | None:
    """Return the source of which a graph is DyGLib's or TGB's edge list. Its title or its number of rows tells."""
    for source, rows in _EDGE_LISTS.items():
        has_title = graph.name.lower().startswith((f"ml_{source}", f"tgbl-{source}"))
        if has_title or (graph.reading.get("tgb") and (graph.name.lower() == source or len(graph.facts) == rows)):
            return source
    return None


def overlapping_source(graph: Graph, sources: Mapping[str, PretrainingGraph]) -> str | None:
    """Return the name of a source that the graph comes from, and whose seen period has some of its held-out facts."""
    facts, held_out = _hashed(graph, graph.facts), slice(len(graph.train), len(graph.facts) - len(graph.observed))
    spans = graph.calendar.spans(facts[held_out, TIME]) if graph.calendar.has_dates else None
    # Steps may be numbered in hours, or in seconds.
    time = facts[:, TIME] // max(np.gcd.reduce(facts[:, TIME] - facts[0, TIME]), 1)
    sampled_pairs = _pairs(np.vstack([source.facts for source in sources.values()]))
    meetings = pd.DataFrame({"pair": _pairs(facts), "time": time})
    meetings = meetings[meetings["pair"].isin(sampled_pairs)].drop_duplicates()
    for name, source in sources.items():
        if spans is not None and len(source.dates):
            in_period = facts[held_out][(spans[:, 0] < source.dates[1]) & (spans[:, 1] > source.dates[0])]
            if _has_names_of(source, in_period):
                return name
        if (shift := _shift_of_copy(source, meetings, int(time.min()), int(time.max()))) is not None:
            step = time[held_out] - shift
            if np.any((step >= 0) & (step < source.steps)):
                return name
    return None


def _has_names_of(source: PretrainingGraph, facts: Facts) -> bool:
    """Return whether many of the facts have a relation of the source, and one of its entities."""
    has_entity = np.isin(facts[:, [SUBJECT, OBJECT]], source.facts[:, [SUBJECT, OBJECT]]).any(axis=1)
    return int(np.sum(has_entity & np.isin(facts[:, RELATION], source.facts[:, RELATION]))) > _FAMILIAR * len(facts)


def _shift_of_copy(source: PretrainingGraph, meetings: pd.DataFrame, first: int, last: int) -> int | None:
    """Return what a copy of the source adds to its steps, or None if the graph is no copy. This needs no dates.

    `meetings` has the graph's distinct pairs and times, which lie from `first` to `last`.
    """
    sample = pd.DataFrame({"pair": _pairs(source.facts), "step": source.facts[:, TIME]}).drop_duplicates()
    joined = sample.merge(meetings, on="pair")
    if joined.empty:
        return None
    votes = (joined["time"] - joined["step"]).value_counts()
    shift, matches = int(votes.index[0]), int(votes.iloc[0])
    in_range, known = (rows[(rows["step"] + shift).between(first, last)] for rows in (sample, joined))
    by_chance = len(known) / (last + 1 - first)
    of_a_part = max(_AGREEING * len(known.drop_duplicates(["pair", "step"])), _OVER_CHANCE * by_chance)
    return shift if matches >= max(_FEWEST_MATCHES, min(_AGREEING * len(in_range), of_a_part)) else None


def _pairs(facts: Facts) -> Int[np.ndarray, " facts"]:
    """Return a key for each fact's two entities. Its relation may have been renamed."""
    return pack(facts[:, SUBJECT], facts[:, OBJECT])


def _hashed(graph: Graph, facts: Facts) -> Facts:
    entities, relations = _hashes(graph.entities), _hashes(graph.relations)
    names = entities[facts[:, SUBJECT]], relations[facts[:, RELATION]], entities[facts[:, OBJECT]]
    return np.column_stack([*names, facts[:, TIME]])


def _hashes(names: Sequence[str]) -> Int[np.ndarray, " names"]:
    """Return 31 bits for each name. Copies of one source differ in case, and in underscores for spaces."""
    spelled = (name.casefold().replace("_", " ").encode(errors="surrogatepass") for name in names)
    return np.array([zlib.crc32(name) >> 1 for name in spelled], np.int32)
