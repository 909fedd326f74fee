"""Giving the entities and the relations of tables their ids."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.reading import KIND_ROLES
from tkg_jax.data.tables.columns import FactTable, label_of, require_names

Names = tuple[str, ...]
Ids = Int[np.ndarray, " rows"]


def number_entities(tables: Sequence[FactTable]) -> tuple[Names, Names, Ids, Ids]:
    """Return the entities' names and kinds, sorted by kind and name, and the ids of each row's subject and object."""
    names, (subject, object_) = number_texts(tables, "entities", ["subject", "object"])
    if "subject_kind" not in tables[0].cells.frame:
        return names, (), subject, object_
    kinds, kind_ids = number_texts(tables, "kinds", KIND_ROLES)
    ids, pairs = pd.factorize(
        np.concatenate(kind_ids, dtype=np.int64) * len(names) + np.r_[subject, object_], sort=True
    )
    require_names(label_of(tables), "entities", len(pairs))
    subject, object_ = np.split(ids.astype(np.int32), 2)
    kind, name = np.divmod(pairs, len(names))
    return tuple(names[i] for i in name), tuple(kinds[i] for i in kind), subject, object_


def number_texts(tables: Sequence[FactTable], what: str, roles: Sequence[str]) -> tuple[Names, list[Ids]]:
    """Return the sorted texts of these columns, and for each column the position of each row's text among them."""
    texts = set().union(*(table.cells.frame[role].unique() for table in tables for role in roles))
    require_names(label_of(tables), what, len(texts))
    names = pd.Index(sorted(texts), dtype=object)

    def ids(column: pd.Series) -> Ids:
        return names.get_indexer(column.cat.categories).astype(np.int32)[column.cat.codes]

    return tuple(names), [np.concatenate([ids(table.cells.frame[role]) for table in tables]) for role in roles]
