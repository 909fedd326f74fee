"""Pure functions, without input or output. They work without the training loop."""

from tkg_jax.completion.objective import Contrast, register_loss
from tkg_jax.completion.samplers import Examples, Frequencies, Negatives, Sampling, register_sampler
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import StepInfo, init_sampled, sampled_step
from tkg_jax.completion.wgan.known import training_set
from tkg_jax.completion.wgan.registry import register_backbone, register_generator
from tkg_jax.completion.wgan.round import WganInfo, WganState, init_wgan, wgan_round
from tkg_jax.forecasting.cygnet import SnapshotBatch, snapshot_step
from tkg_jax.forecasting.forecaster import Batch
from tkg_jax.forecasting.iterators import forecast_batches, snapshot_batches
from tkg_jax.forecasting.step import forecast_step
from tkg_jax.tally.batches import tally_batches, tally_evidence
from tkg_jax.tally.network import tally_step
from tkg_jax.training.optimizers import (
    adagrad,
    amsgrad,
    average_weights,
    evaluation_params,
    register_optimizer,
    register_schedule,
)
from tkg_jax.training.step import TrainState

__all__ = [
    "Batch",
    "CompletionSettings",
    "Contrast",
    "Examples",
    "Frequencies",
    "Negatives",
    "Sampling",
    "SnapshotBatch",
    "StepInfo",
    "TrainState",
    "WganInfo",
    "WganState",
    "adagrad",
    "amsgrad",
    "average_weights",
    "evaluation_params",
    "forecast_batches",
    "forecast_step",
    "init_sampled",
    "init_wgan",
    "register_backbone",
    "register_generator",
    "register_loss",
    "register_optimizer",
    "register_sampler",
    "register_schedule",
    "sampled_step",
    "snapshot_batches",
    "snapshot_step",
    "tally_batches",
    "tally_evidence",
    "tally_step",
    "training_set",
    "wgan_round",
]
