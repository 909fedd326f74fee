"""Keeping the rows that name a subject, a relation and an object, and counting the others."""

import re
from collections import Counter

import numpy as np
from jaxtyping import Bool

from tkg_jax._util.reading import KIND_ROLES, NOBODY, ROLES, Reading
from tkg_jax.data.cells import Cells
from tkg_jax.data.tables import account
from tkg_jax.data.tables.columns import FactTable

_TAG = re.compile(r"#[a-z]\w*(?: ?\+\w+)*", re.IGNORECASE)
"""A tag such as `#date+start`. The Humanitarian Exchange Language puts a row of them below the header."""


def complete_rows(table: FactTable, reading: Reading, dropped: Counter[str]) -> FactTable:
    """Return the table without the rows that lack a name or a kind, and count those in `dropped`."""
    dropped.update(table.skipped)
    if reading.keep_one_sided:
        table = _with_nobody(table)
    frame = table.cells.frame
    needed = [role for role in (*ROLES[:3], *KIND_ROLES) if role in frame]
    reasons = {account.TAGS: _holds_tags(table)}
    reasons |= {f"blank {role.replace('_', ' ')}": (frame[role] == "").to_numpy() for role in needed}
    keep = np.ones(len(frame), bool)
    for reason, applies in reasons.items():
        dropped[reason] += int(np.sum(keep & applies))
        keep &= ~applies
    return table.keeping(keep)


def _holds_tags(table: FactTable) -> Bool[np.ndarray, " rows"]:
    """Tell which rows hold tags. Only the times are looked at, since a name may begin with `#`."""
    frame = table.cells.frame
    tags = [frame[role].isin(list(filter(_TAG.fullmatch, frame[role].cat.categories))) for role in table.time_roles]
    return np.logical_or.reduce(tags)


def _with_nobody(table: FactTable) -> FactTable:
    """Return the table with a placeholder for the missing subject or object of each one-sided row."""
    frame = table.cells.frame.copy()
    is_one_sided = (frame["subject"] == "") != (frame["object"] == "")
    for end in "subject", "object":
        is_missing = is_one_sided & (frame[end] == "")
        for role in frame.columns.intersection([end, f"{end}_kind"]):
            cells = frame[role].cat.set_categories(frame[role].cat.categories.union([NOBODY]))
            frame[role] = cells.mask(is_missing & (cells == ""), NOBODY)
    return table._replace(cells=Cells(table.cells.path, frame, table.cells.unit))
