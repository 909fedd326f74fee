"""Names of the form "Police (India)", taken apart. Entities that share a part share its vector."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Int

Qualifier = Literal["last", "first"]
"""Which parentheses hold the qualifier of "Militia (Houthis) (Yemen)": those that end the name, or the first ones.

Countries come last. RE-GCN's weights are indexed by the first.
"""
_QUALIFIED = {"last": re.compile(r"(.*?) *\(([^()]*)\)$", re.DOTALL), "first": re.compile(r"(.*?)[ _]*\((.*?)\)")}


class NameParts(NamedTuple):
    """Names of the form "Police (India)", as a head and a qualifier.

    Attributes:
        part: `[entities, 2]`, the head and the qualifier; or else the whole name, twice. A part's id is its first place
            in this table, flattened, so new entities change no id.
        is_qualified: `[entities]`, whether the name has a qualifier.
    """

    part: Int[ArrayLike, "entities 2"]
    is_qualified: Bool[ArrayLike, " entities"]


def name_parts(names: Sequence[str], qualifier: Qualifier) -> NameParts:
    """Split each name into its head and its qualifier. Under `last`, an underscore is a space."""
    names = [name.replace("_", " ") for name in names] if qualifier == "last" else names
    matches = [_QUALIFIED[qualifier].match(name) for name in names]
    texts = (
        text for name, match in zip(names, matches, strict=True) for text in (match.groups() if match else (name, name))
    )
    first: dict[str, int] = {}
    part = np.array([first.setdefault(text, place) for place, text in enumerate(texts)])
    return NameParts(part.reshape(-1, 2), np.array([bool(match) for match in matches]))


def groups_by_name(names: Sequence[str], qualifier: Qualifier = "last") -> Int[np.ndarray, " entities"]:
    """Return the first entity of each one's group: those that share a qualifier, or have it as their whole name."""
    part = np.asarray(name_parts(names, qualifier).part)[:, 1]
    _, first, group = np.unique(part, return_index=True, return_inverse=True)
    return first[group].astype(np.int32)
