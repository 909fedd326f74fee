"""Adversarial training on all devices."""

from tkg_jax.completion.trainer import CompletionTrainer


class WganTrainer(CompletionTrainer):
    """Trains a scoring model as the critic of a generator."""
