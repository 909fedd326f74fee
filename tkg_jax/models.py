"""Flax modules, a file per model."""

from tkg_jax.completion.models.batch_norm import BatchNorm
from tkg_jax.completion.models.distance import DistanceModel
from tkg_jax.completion.scoring import ProductModel, ScoringModel, Sizes
from tkg_jax.completion.wgan.generator import Generator, GeneratorModel
from tkg_jax.forecasting.cygnet import CyGNet, CyGNetForecaster, CyGNetSettings
from tkg_jax.forecasting.echo.forecaster import Echo
from tkg_jax.forecasting.echo.network import EchoSettings
from tkg_jax.forecasting.forecaster import Batching, Forecaster, ForecasterSettings
from tkg_jax.runs.registry import FORECASTERS, SCORING_MODELS, register, register_predictor
from tkg_jax.tally.added import TallyColumns, register_columns
from tkg_jax.tally.network import TallyScorer, register_scorer

__all__ = [
    "FORECASTERS",
    "SCORING_MODELS",
    "BatchNorm",
    "Batching",
    "CyGNet",
    "CyGNetForecaster",
    "CyGNetSettings",
    "DistanceModel",
    "Echo",
    "EchoSettings",
    "Forecaster",
    "ForecasterSettings",
    "Generator",
    "GeneratorModel",
    "ProductModel",
    "ScoringModel",
    "Sizes",
    "TallyColumns",
    "TallyScorer",
    "register",
    "register_columns",
    "register_predictor",
    "register_scorer",
]
