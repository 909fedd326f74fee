"""Pure functions, without input or output. They work without the training loop."""

from tkg_jax.completion.epoch import training_set
from tkg_jax.completion.examples import Examples, Negatives
from tkg_jax.completion.losses import Contrast
from tkg_jax.completion.proposals import Frequencies
from tkg_jax.completion.registry import (
    Sampling,
    register_backbone,
    register_loss,
    register_sampler,
)
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import sampled_step
from tkg_jax.completion.wgan.round import WganState, wgan_round
from tkg_jax.forecasting.cygnet import SnapshotBatch, amsgrad, snapshot_step
from tkg_jax.forecasting.forecaster import Batch
from tkg_jax.forecasting.step import forecast_step
from tkg_jax.training.optimizers import TrainState, adagrad, register_optimizer, register_schedule

__all__ = [
    "Batch",
    "CompletionSettings",
    "Contrast",
    "Examples",
    "Frequencies",
    "Negatives",
    "Sampling",
    "SnapshotBatch",
    "TrainState",
    "WganState",
    "adagrad",
    "amsgrad",
    "forecast_step",
    "register_backbone",
    "register_loss",
    "register_optimizer",
    "register_sampler",
    "register_schedule",
    "sampled_step",
    "snapshot_step",
    "training_set",
    "wgan_round",
]
