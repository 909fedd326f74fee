"""Forecasting and completion on temporal knowledge graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tkg_jax._util.errors import TkgError, TkgWarning
from tkg_jax._util.version import __version__ as __version__

if TYPE_CHECKING:
    from tkg_jax._util.compiler import use_compilation_cache
    from tkg_jax._util.plugins import load_plugin
    from tkg_jax.data import Graph, inspect, load
    from tkg_jax.evaluation.exchange import evaluate_scores
    from tkg_jax.runs.evaluating import evaluate
    from tkg_jax.runs.finishing import finish
    from tkg_jax.runs.forecasts import backtest, evaluate_forecasts, forecast, surprises
    from tkg_jax.runs.importing import save_run
    from tkg_jax.runs.loop import train
    from tkg_jax.runs.observing import observe
    from tkg_jax.runs.predicting import embeddings, predict, rules
    from tkg_jax.runs.run import Run, open_run
    from tkg_jax.studies.comparing import compare
    from tkg_jax.studies.tuning import tune

__all__ = [
    "Graph",
    "Run",
    "TkgError",
    "TkgWarning",
    "backtest",
    "compare",
    "embeddings",
    "evaluate",
    "evaluate_forecasts",
    "evaluate_scores",
    "finish",
    "forecast",
    "inspect",
    "load",
    "load_plugin",
    "observe",
    "open_run",
    "predict",
    "rules",
    "save_run",
    "surprises",
    "train",
    "tune",
    "use_compilation_cache",
]

# The imports above run on first use, so that `--help` and the data tools do not wait for JAX.
_HOMES = {
    "Graph": "data",
    "Run": "runs.run",
    "backtest": "runs.forecasts",
    "compare": "studies.comparing",
    "embeddings": "runs.predicting",
    "evaluate": "runs.evaluating",
    "evaluate_forecasts": "runs.forecasts",
    "evaluate_scores": "evaluation.exchange",
    "finish": "runs.finishing",
    "forecast": "runs.forecasts",
    "inspect": "data",
    "load": "data",
    "load_plugin": "_util.plugins",
    "observe": "runs.observing",
    "open_run": "runs.run",
    "predict": "runs.predicting",
    "rules": "runs.predicting",
    "save_run": "runs.importing",
    "surprises": "runs.forecasts",
    "train": "runs.loop",
    "tune": "studies.tuning",
    "use_compilation_cache": "_util.compiler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
