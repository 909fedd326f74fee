"""Which trainer trains which model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tkg_jax._util.errors import TkgError, require_choice
from tkg_jax._util.plugins import load_installed
from tkg_jax._util.settings import Settings
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data.graph import TIME, Graph
from tkg_jax.data.tables.periods import period_for
from tkg_jax.forecasting.baselines.recurrency_trainer import RecurrencyTrainer
from tkg_jax.forecasting.forecaster import Forecaster
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.trainer import ForecasterTrainer
from tkg_jax.runs.untrained import ENSEMBLE, OWN_TRAINERS, EnsembleTrainer
from tkg_jax.tally.trainer import TallyCompletionTrainer, TallyTrainer
from tkg_jax.training.trainer import Trainer

TALLIES: dict[str, type[Trainer]] = {"tally": TallyTrainer, "tally-completion": TallyCompletionTrainer}
_MOST_PERIODS, _MOST_SNAPSHOTS, _ADVISED_PERIODS = 10_000_000, 100_000, 5_000
"""Limits for the models that take a step, or keep a row, for each period or for each one with facts."""


def trainer_for(model: str) -> type[Trainer]:
    load_installed()
    by_name: dict[str, type[Trainer]] = {**TALLIES, **OWN_TRAINERS, ENSEMBLE: _AnyEnsembleTrainer}
    if model in by_name:
        return by_name[model]
    require_choice("model", model, [*TALLIES, *FORECASTERS, *SCORING_MODELS, *OWN_TRAINERS])
    if model in SCORING_MODELS:
        return CompletionTrainer
    return ForecasterTrainer if issubclass(FORECASTERS[model], Forecaster) else RecurrencyTrainer


def require_few_periods(model: str, graph: Graph) -> None:
    """Refuse a stream of events for a model whose cost grows with the number of periods."""
    if model not in FORECASTERS and model not in SCORING_MODELS:
        return
    periods, calendar = graph.num_times, graph.calendar
    if periods <= _MOST_SNAPSHOTS or not calendar.is_ordered:
        return
    snapshots = len(np.unique(graph.facts[:, TIME]))
    is_static = model in SCORING_MODELS and not SCORING_MODELS[model].reads_time
    if periods > _MOST_PERIODS or (snapshots > _MOST_SNAPSHOTS and not is_static):
        is_tgb = bool(graph.reading.get("tgb"))
        flags = f"--period {period_for(calendar, periods / _ADVISED_PERIODS, in_seconds=is_tgb)}"
        remedy = f"read the file without --tgb, with --date-format seconds {flags}" if is_tgb else f"give {flags}"
        raise TkgError(
            f"{model} works period by period, and {graph.name} has {periods:,}, of which {snapshots:,} have facts. "
            f"Use tally, or {remedy}."
        )


def make_trainer(model: str, graph: Graph, settings: Settings) -> Trainer:
    return trainer_for(model)(model, graph, settings)


def choose_trainer(model: str, graph: Graph, changes: Mapping[str, Any]) -> Trainer:
    """Return a trainer with the default settings for this model and data, and the user's changes to them."""
    return make_trainer(model, graph, trainer_for(model).choose_settings(model, graph, changes))


class _AnyEnsembleTrainer(EnsembleTrainer):
    member_trainer = staticmethod(choose_trainer)


def describe_models() -> list[dict[str, str]]:
    """Return each model's name, task, use of time and default sampler."""
    load_installed()
    rows = [(name, "forecasting", "reads the history", "") for name in ("tally", *FORECASTERS)]
    rows.append(("tally-completion", "completion", "temporal", ""))
    for name, model in SCORING_MODELS.items():
        sampler = model.defaults.get("sampler", CompletionSettings.sampler)
        rows.append((name, "completion", "temporal" if model.reads_time else "static", sampler))
    rows += [(name, kind.task_type.__name__.lower(), "your own", "") for name, kind in OWN_TRAINERS.items()]
    return [dict(zip(("name", "task", "time", "sampler"), row, strict=True)) for row in rows]
