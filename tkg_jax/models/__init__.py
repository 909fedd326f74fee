"""Flax modules, a file per model."""

from tkg_jax.models.forecasting.cygnet import CyGNet, CyGNetSettings

__all__ = ["CyGNet", "CyGNetSettings"]
