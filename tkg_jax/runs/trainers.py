"""Which trainer trains which model."""

from tkg_jax._util.errors import require_choice
from tkg_jax._util.plugins import load_installed
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.forecasting.baselines.recurrency_trainer import RecurrencyTrainer
from tkg_jax.forecasting.forecaster import Forecaster
from tkg_jax.forecasting.trainer import ForecasterTrainer
from tkg_jax.runs.registry import FORECASTERS, SCORING_MODELS
from tkg_jax.training.trainer import Trainer

DEFAULT_FORECASTER = "echo"


def trainer_for(model: str) -> type[Trainer]:
    load_installed()
    require_choice("model", model, [*FORECASTERS, *SCORING_MODELS])
    if model in SCORING_MODELS:
        return CompletionTrainer
    return ForecasterTrainer if issubclass(FORECASTERS[model], Forecaster) else RecurrencyTrainer


def describe_models() -> list[dict[str, str]]:
    """Each model's name, task, use of time and default sampler."""
    load_installed()
    rows = [(name, "forecasting", "reads the history", "") for name in FORECASTERS]
    for name, model in SCORING_MODELS.items():
        sampler = model.defaults.get("sampler", CompletionSettings.sampler)
        rows.append((name, "completion", "temporal" if model.reads_time else "static", sampler))
    return [dict(zip(("name", "task", "time", "sampler"), row, strict=True)) for row in rows]
