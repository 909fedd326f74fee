"""Evaluating a run, under any protocol."""

import os
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from tkg_jax._util.errors import require
from tkg_jax._util.hardware import warn_of_idle_gpu
from tkg_jax._util.progress import progress_bar
from tkg_jax._util.settings import Filter, Range
from tkg_jax.data.tgb import read_tgb
from tkg_jax.evaluation.exchange import BySide, read_by_side
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import AnyHistory, Protocol
from tkg_jax.evaluation.times import rank_times
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer


def evaluate(
    run: RunOrPath,
    *,
    split: str = "test",
    filter: Filter = "time-aware",
    history: AnyHistory | None = None,
    exclude_self: bool = False,
    progress: bool = True,
    online_rate: float | None = None,
    times: bool = False,
    candidates: BySide | None = None,
    tgb: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Rank the answers of a held-out split with the run's best epoch. The run stays as it is.

    Events that were observed since training take no part: not as history, not as candidates and not in the filter.

    Args:
        run: a run, or its folder.
        split: valid or test.
        filter: time-aware, static or raw.
        history: for a forecaster: single-step (the default), multi-step, train-only or online.
        exclude_self: filter out each query's own entity, unless it is the answer.
        progress: show a bar on a terminal.
        online_rate: the learning rate under online history. By default, a tenth of the run's.
        times: for a completion model: also rank each fact's time.
        candidates: for each side, a row of ids per fact, or an `.npz` file of them. Only these are ranked.
        tgb: the folder of the TGB set that the run was trained on, to get its official score.
    """
    warn_of_idle_gpu()
    run = ready_to_answer(run).before_observing()
    trainer = run.trainer
    trainer.require_held_out()
    require(
        trainer.forecasts or history in (None, "single-step"),
        f"{run.model} is a completion model and reads no history. Leave the history option out.",
    )
    protocol = Protocol(split, filter, (history or "single-step") if trainer.forecasts else None, exclude_self)
    if online_rate is not None:
        require(history == "online", "--online-rate is for --history online. Add that, or leave it out.")
        is_rate = isinstance(online_rate, Real) and online_rate in Range(0)
        require(is_rate, f"--online-rate must be at least 0, not {online_rate!r}.")
    options: dict[str, Any] = {"candidates": None if candidates is None else read_by_side(candidates, "candidates")}
    if tgb is not None:
        require(candidates is None, "TGB has its own candidates. Leave --candidates out.")
        options = _official(run, protocol, Path(tgb).expanduser())
    of_times = {"time": rank_times(run.graph, protocol, trainer.time_scorer(run.params))} if times else {}

    scorer = trainer.online_scorer(run.params, online_rate) if history == "online" else run.scorer
    with progress_bar(f"Ranking {split}", visible=progress) as report:
        result = trainer.evaluator(protocol, relations=trainer.predicts_relations, **options)(scorer, report)
    return replace(result, ranks={**result.ranks, **of_times})  # type: ignore[dict-item]


def _official(run: Run, protocol: Protocol, folder: Path) -> dict[str, Any]:
    """The evaluator's options for TGB's protocol."""
    require(
        protocol.filter == "time-aware" and protocol.history in (None, "single-step") and not protocol.exclude_self,
        "TGB fixes the protocol. Leave --filter, --history and --exclude-self out.",
    )
    official = read_tgb(folder)
    require(
        official.graph.fingerprint == run.graph.fingerprint,
        f"The run does not have the ids and the split of {official.graph.name}. Train on {folder} with --tgb.",
    )
    return {"sides": official.sides, "candidates": official.candidates(protocol.split)}
