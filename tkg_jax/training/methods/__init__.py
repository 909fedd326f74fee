"""Which method trains which model."""

from tkg_jax.errors import require_choice
from tkg_jax.models.forecasting.forecaster import Forecaster
from tkg_jax.models.registry import FORECASTERS, SCORING_MODELS
from tkg_jax.plugins import load_installed
from tkg_jax.steps.completion_settings import CompletionSettings
from tkg_jax.training.method import Method
from tkg_jax.training.methods.completion import CompletionMethod
from tkg_jax.training.methods.forecasting import ForecasterMethod
from tkg_jax.training.methods.recurrency import RecurrencyMethod

DEFAULT_FORECASTER = "echo"


def method_for(model: str) -> type[Method]:
    load_installed()
    require_choice("model", model, [*FORECASTERS, *SCORING_MODELS])
    if model in SCORING_MODELS:
        return CompletionMethod
    return ForecasterMethod if issubclass(FORECASTERS[model], Forecaster) else RecurrencyMethod


def describe_models() -> list[dict[str, str]]:
    """Each model's name, task, use of time and default sampler."""
    load_installed()
    rows = [(name, "forecasting", "reads the history", "") for name in FORECASTERS]
    for name, model in SCORING_MODELS.items():
        sampler = model.defaults.get("sampler", CompletionSettings.sampler)
        rows.append((name, "completion", "temporal" if model.reads_time else "static", sampler))
    return [dict(zip(("name", "task", "time", "sampler"), row, strict=True)) for row in rows]
