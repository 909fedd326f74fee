"""Kinds of entity, such as users and items. A name need be unique only within its kind."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, Graph, Side, distinct_rows
from tkg_jax.data.spelling import plain_spelling

NOT_FOUND, AMBIGUOUS = -1, -2
BLANK = NOT_FOUND
"""The id of a part that a query leaves out."""


def find_entities(graph: Graph, texts: Sequence[str], kinds: Collection[str] = ()) -> Int[np.ndarray, " texts"]:
    """Look entities up as a user writes them: `kind:name`, or a bare name.

    Args:
        graph: with or without kinds.
        texts: what the user wrote.
        kinds: the kinds that are meant where several have the bare name, such as those of `relation_kinds`.

    Returns:
        Each text's id, or `NOT_FOUND`, or `AMBIGUOUS` for a bare name that still fits several entities.
    """
    if not graph.kinds:
        return find_names(graph.entities, texts)
    names = pd.Series(graph.entities, dtype=object)
    found = find_names([f"{kind}:{name}" for kind, name in zip(graph.kinds, names, strict=True)], texts)
    for candidates in names[pd.Index(graph.kinds).isin(kinds)], names:
        ids = np.where(candidates.duplicated(keep=False), AMBIGUOUS, candidates.index)
        by_name = np.append(ids, NOT_FOUND)[find_names(candidates.tolist(), texts)]
        found = np.where(found == NOT_FOUND, by_name, found)
    return found


def relation_kinds(graph: Graph, side: Side) -> list[set[str]]:
    """Return the kinds that each relation has had as its subject, or as its object.

    Without kinds, the sets are empty.
    """
    kinds: list[set[str]] = [set() for _ in graph.relations]
    if graph.kinds:
        pairs = graph.facts[:, [RELATION, SUBJECT if side == "subject" else OBJECT]]
        for relation, entity in pairs[distinct_rows(pairs)].tolist():
            kinds[relation].add(graph.kinds[entity])
    return kinds


def find_names(names: Sequence[str], texts: Sequence[str]) -> Int[np.ndarray, " texts"]:
    """Return each text's position among the names, whatever its typography, or `NOT_FOUND`."""
    found = ids_of(names, texts)
    if (found != NOT_FOUND).all():
        return found
    return np.where(found == NOT_FOUND, ids_of(*([*map(plain_spelling, each)] for each in (names, texts))), found)


def ids_of(names: Sequence[object], wanted: Collection[object]) -> Int[np.ndarray, " wanted"]:
    """Return the first position of each wanted name, or `NOT_FOUND`."""
    first = {name: position for position, name in reversed(list(enumerate(names)))}
    return np.fromiter((first.get(name, NOT_FOUND) for name in wanted), np.int64, len(wanted))
