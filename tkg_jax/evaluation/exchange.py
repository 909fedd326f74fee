"""Scores and candidates from other programs, as arrays or in a NumPy archive."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.settings import Filter
from tkg_jax.data.graph import ENTITY_SIDES, Side
from tkg_jax.data.loading import Data, load
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import AnyHistory, Protocol

BySide = Mapping[Side, ArrayLike] | str | os.PathLike[str]
"""An array for `object`, `subject` or both, or the path of an `.npz` file that holds them."""


def evaluate_scores(
    data: Data,
    scores: BySide,
    *,
    candidates: BySide | None = None,
    split: str = "test",
    filter: Filter = "time-aware",
    history: AnyHistory | None = None,
    exclude_self: bool = False,
    **reading: Any,
) -> Evaluation:
    """Rank the answers by scores that any program has computed.

    Args:
        data: whatever `load` takes.
        scores: for each side, a row per fact of the split, in its order, and a column per entity. Higher is better.
        candidates: for each side, a row of ids per fact. A row of scores then holds the answer's, and after it one
            for each of these.
        split: valid or test.
        filter: time-aware, static or raw.
        history: what the program was allowed to read, or None if it read no history. It is recorded, and decides
            which answers count as repeated.
        exclude_self: filter out each query's own entity, unless it is the answer.
        **reading: keywords of `load`.
    """
    protocol, given = Protocol(split, filter, history, exclude_self), read_by_side(scores, "scores")
    listed = None if candidates is None else read_by_side(candidates, "candidates")
    require(
        listed is None or listed.keys() == given.keys(),
        f"The scores are for {' and '.join(given)}, and the candidates are not. Give both for the same sides.",
    )
    sides = [side for side in ENTITY_SIDES if side in given]
    return Evaluator(load(data, **reading), protocol, sides=sides, candidates=listed).of_scores(given)


def read_by_side(source: BySide, what: str) -> Mapping[Side, ArrayLike]:
    arrays = _read_archive(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    require(isinstance(arrays, Mapping), f"The {what} name no side. Give them as {{'object': ..., 'subject': ...}}.")
    require(
        arrays and set(arrays) <= set(ENTITY_SIDES),
        f"The {what} are named {', '.join(map(str, arrays)) or 'nothing'}. Name them object and subject.",
    )
    return arrays


def _read_archive(path: Path) -> dict[Any, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, zipfile.BadZipFile):
        raise TkgError(
            f"{path} is no archive of numbers. Write it with np.savez(FILE, object=..., subject=...)."
        ) from None
