"""Evaluating a run, under any protocol."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from tkg_jax._util.errors import require, warn_of
from tkg_jax._util.hardware import warn_of_idle_gpu
from tkg_jax._util.progress import progress_bar
from tkg_jax._util.settings import Filter, Range
from tkg_jax.data.graph import Graph
from tkg_jax.data.loading import Data
from tkg_jax.data.tgb import read_tgb
from tkg_jax.evaluation.exchange import BySide, read_by_side
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import AnyHistory, Protocol
from tkg_jax.evaluation.times import rank_times
from tkg_jax.predictor import LearnsOnline, Predictor, ScoresTimes
from tkg_jax.runs.run import Run, RunOrPath, on_device, ready_to_answer
from tkg_jax.runs.setup import trainer_on
from tkg_jax.runs.weights import as_params, carry_over, describe_taken, require_no_leak, weights_of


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
    data: Data | None = None,
    reading: Mapping[str, Any] | None = None,
    allow_overlap: bool = False,
    top_answers: bool = False,
    average_precision: bool = False,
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
        tgb: the folder or the file of the TGB set that the run was trained on, to get its official score.
        data: other facts to score the run on, as `load` takes them. They bring their own splits and history.
        reading: keywords of `load`, for `data`.
        allow_overlap: score `data` even if the weights have seen what it holds out.
        top_answers: also find each query's best-scored candidate, for the result's `to_frame`.
        average_precision: also score each fact against one random object, as DyGLib does.
    """
    warn_of_idle_gpu()
    run = ready_to_answer(run).before_observing()
    protocol = run.task.protocol(split, filter, history, exclude_self)
    if online_rate is not None:
        require(history == "online", "--online-rate is for --history online. Add that, or leave it out.")
        is_rate = isinstance(online_rate, Real) and online_rate in Range(0)
        require(is_rate, f"--online-rate must be at least 0, not {online_rate!r}.")
    if data is None:
        require(not (reading or allow_overlap), "Reading options and --allow-overlap are for --data. Add that.")
        run.task.require_held_out()
        predictor = run.predictor
        start = run.folder.read_manifest().start
        _warn_of_leak(start["overlap"] if start else None, f"The starting weights of {run.path}")
    else:
        reading = {**(reading or {}), "tgb": True} if tgb else reading or {}
        predictor = _on_other_data(run, data, reading, protocol, allow_overlap)
    options: dict[str, Any] = {"candidates": None if candidates is None else read_by_side(candidates, "candidates")}
    if tgb is not None:
        require(candidates is None, "TGB has its own candidates. Leave --candidates out.")
        options = _official(predictor.graph, protocol, Path(tgb).expanduser())
    options |= {"relations": "relation" in predictor.sides, "top_answers": top_answers, "precision": average_precision}
    of_times = {"time": rank_times(predictor.graph, protocol, ScoresTimes.of(predictor).score_times)} if times else {}

    scorer = LearnsOnline.of(predictor).online_scorer(online_rate) if history == "online" else predictor.score
    with progress_bar(f"Ranking {split}", visible=progress) as report:
        result = predictor.evaluator(protocol, **options)(scorer, report)
    return replace(result, ranks={**result.ranks, **of_times})  # type: ignore[dict-item]


def _on_other_data(
    run: Run, data: Data, reading: Mapping[str, Any], protocol: Protocol, allow_overlap: bool
) -> Predictor:
    weights = weights_of(run)
    trainer = trainer_on(data, reading, weights)
    held_out = ("valid", "test") if protocol.history == "train-only" else (protocol.split,)
    _warn_of_leak(require_no_leak(weights, trainer, held_out, allow_overlap), f"The weights of {run.path}")
    carried = carry_over(weights, trainer)
    (arrays, is_newcomer), taken = carried, carried.taken
    if any(known < count for known, count in taken.values()):
        warn_of([f"{run.path} has rows for {describe_taken(taken)} of {trainer.graph.name}. The rest are untrained."])
    params = as_params(arrays, trainer.shapes().params)
    return trainer.predictor(on_device(trainer, params), is_newcomer)


def _warn_of_leak(leak: str | None, weights: str) -> None:
    if leak:
        warn_of([f"{weights} {leak}. These scores may be too high."])


def _official(graph: Graph, protocol: Protocol, path: Path) -> dict[str, Any]:
    """Return the evaluator's options for TGB's protocol."""
    require(
        protocol.filter == "time-aware" and protocol.history in (None, "single-step") and not protocol.exclude_self,
        "TGB fixes the protocol. Leave --filter, --history and --exclude-self out.",
    )
    official = read_tgb(path)
    require(
        official.graph.facts_fingerprint == graph.facts_fingerprint,
        f"The run does not have the ids and the split of {official.graph.name}. Train on {path} with --tgb.",
    )
    return {"sides": official.sides, "candidates": official.candidates(protocol.split)}
