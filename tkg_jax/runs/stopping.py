"""When a run validates, when it has finished, and what to tell the user then."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from tkg_jax._util.errors import warn_of
from tkg_jax._util.settings import Settings
from tkg_jax.runs.folder import Log, best_epoch, last_epoch
from tkg_jax.training.trainer import Trainer

_STANDARD_ERRORS = 2.5
_USEFUL_GAIN = 0.01
"""An MRR is of use once it has gained this much over chance, or has doubled it."""


def is_validated(epoch: int, settings: Settings) -> bool:
    if settings.train_on == "all":
        return False
    return epoch in (0, settings.epochs) or (epoch >= settings.validate_from and epoch % settings.validate_every == 0)


def is_finished(log: Log, settings: Settings, fingerprint: str) -> bool:
    is_complete = bool(log) and last_epoch(log) >= settings.epochs
    return is_complete or _validations_since_best(log, fingerprint) >= settings.patience


def _validations_since_best(log: Log, fingerprint: str) -> int:
    """Count the validations since the best epoch. New data renews the patience."""
    if not log or log[-1].get("fingerprint") != fingerprint:
        return 0
    best = best_epoch(log)
    return sum("valid" in entry for entry in log if entry["epoch"] > best and entry["fingerprint"] == fingerprint)


def how_to_go_on(log: Log, trainer: Trainer) -> str:
    settings, since_best = trainer.settings, _validations_since_best(log, trainer.graph.fingerprint)
    flags = [f"--epochs {last_epoch(log) + 1}"] if last_epoch(log) >= settings.epochs else []
    if since_best >= settings.patience:
        flags.append(f"--set patience={since_best + 1}")
    return trainer.task.how_to_go_on(" ".join(flags))


def warn_if_at_chance(log: Log, trainer: Trainer, label: str) -> None:
    of_this_data = [entry for entry in log if entry["fingerprint"] == trainer.graph.fingerprint]
    of_this_data += [entry["earlier_best"] for entry in of_this_data if "earlier_best" in entry]
    validations = [entry["valid"] for entry in of_this_data if "valid" in entry]
    best, entities = max(validations, key=lambda valid: valid["mrr"], default=None), len(trainer.graph.entities)
    if best is None or not _is_at_chance(best, entities):
        return
    rate = trainer.settings.traced_values().get("learning_rate")
    remedy = f"more --epochs, another --learning-rate than {rate:g}, or another --model" if rate else "another --model"
    message = (
        f"{label}The run has ended at chance, as far as validation can tell: its best MRR is {100 * best['mrr']:.2f} "
        f"over {best['queries']:,} queries, and random scores get {100 * _reciprocal_ranks(entities).mean():.2f}. "
        f"Train into a new folder with {remedy}."
    )
    warn_of([message])


def _reciprocal_ranks(entities: int) -> Float[np.ndarray, " entities"]:
    """Return one over each possible rank. Under random scores, all ranks are equally likely."""
    return 1 / np.arange(1, entities + 1)


def _is_at_chance(valid: Mapping[str, float], entities: int) -> bool:
    """Return whether an MRR is within sampling error of that of random scores, or too little above it to be of use."""
    possible = _reciprocal_ranks(entities)
    chance, standard_error = possible.mean(), possible.std() / np.sqrt(valid["queries"])
    return bool(valid["mrr"] <= chance + max(_STANDARD_ERRORS * standard_error, min(chance, _USEFUL_GAIN)))
