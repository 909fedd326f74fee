# The public names. `lazy_loader` reads this file at run time, as do type checkers and the manual.

from ._util.compiler import use_compilation_cache
from ._util.errors import TkgError, TkgWarning
from ._util.plugins import load_plugin
from .benchmark.throughput import bench
from .data import Graph, inspect, load
from .evaluation.exchange import evaluate_scores
from .runs.ensembling import ensemble
from .runs.evaluating import evaluate
from .runs.finishing import finish
from .runs.forecasts import backtest, evaluate_forecasts, forecast, surprises
from .runs.importing import save_run
from .runs.loop import train
from .runs.observing import observe
from .runs.predicting import embeddings, predict, rules
from .runs.run import Run, open_run
from .runs.scoring_function import scoring_function
from .studies.comparing import compare
from .studies.grid import train_many
from .studies.tuning import tune

__version__: str

__all__ = [
    "Graph",
    "Run",
    "TkgError",
    "TkgWarning",
    "backtest",
    "bench",
    "compare",
    "embeddings",
    "ensemble",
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
    "scoring_function",
    "surprises",
    "train",
    "train_many",
    "tune",
    "use_compilation_cache",
]
