"""Wasserstein adversarial training: a generator of negatives, against any scoring model as its critic."""
