"""Flax modules, a file per model."""

from tkg_jax.models.distance import DistanceModel
from tkg_jax.models.forecasting.cygnet.network import CyGNet, CyGNetSettings
from tkg_jax.models.forecasting.echo.forecaster import Echo
from tkg_jax.models.forecasting.echo.settings import EchoSettings
from tkg_jax.models.forecasting.forecaster import Batching, Forecaster, ForecasterSettings
from tkg_jax.models.generator import Generator
from tkg_jax.models.norms import BatchNorm
from tkg_jax.models.registry import FORECASTERS, SCORING_MODELS, register
from tkg_jax.models.scoring import ProductModel, ScoringModel, Sizes

__all__ = [
    "FORECASTERS",
    "SCORING_MODELS",
    "BatchNorm",
    "Batching",
    "CyGNet",
    "CyGNetSettings",
    "DistanceModel",
    "Echo",
    "EchoSettings",
    "Forecaster",
    "ForecasterSettings",
    "Generator",
    "ProductModel",
    "ScoringModel",
    "Sizes",
    "register",
]
