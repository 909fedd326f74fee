"""Which trainer trains which model."""

from collections.abc import Mapping
from typing import Any

from tkg_jax._util.errors import require_choice
from tkg_jax._util.plugins import load_installed
from tkg_jax._util.settings import Settings
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data.graph import Graph
from tkg_jax.forecasting.baselines.recurrency_trainer import RecurrencyTrainer
from tkg_jax.forecasting.forecaster import Forecaster
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.trainer import ForecasterTrainer
from tkg_jax.runs.untrained import ENSEMBLE, OWN_TRAINERS, EnsembleTrainer
from tkg_jax.tally.trainer import TallyCompletionTrainer, TallyTrainer
from tkg_jax.training.trainer import Trainer

TALLIES: dict[str, type[Trainer]] = {"tally": TallyTrainer, "tally-completion": TallyCompletionTrainer}


def trainer_for(model: str) -> type[Trainer]:
    load_installed()
    by_name: dict[str, type[Trainer]] = {**TALLIES, **OWN_TRAINERS, ENSEMBLE: _AnyEnsembleTrainer}
    if model in by_name:
        return by_name[model]
    require_choice("model", model, [*TALLIES, *FORECASTERS, *SCORING_MODELS, *OWN_TRAINERS])
    if model in SCORING_MODELS:
        return CompletionTrainer
    return ForecasterTrainer if issubclass(FORECASTERS[model], Forecaster) else RecurrencyTrainer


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
