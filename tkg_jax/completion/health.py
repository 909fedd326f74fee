"""Warnings that a scoring model's training will not do what was meant."""

import math
import warnings
from collections.abc import Iterable, Mapping

from tkg_jax._util.errors import TkgWarning
from tkg_jax._util.plugins import REGISTERED
from tkg_jax.completion.settings import CompletionSettings

_COLLAPSED = 0.2
"""A generator has collapsed when its entropy is below this share of the uniform distribution's.

One that follows a well-trained critic comes down to about 0.3.
"""
_SATURATED = 0.9
"""The share of clipped weights above which a critic has little left but their signs."""

_OF_THE_GENERATOR = (
    *("critic_steps", "backbone", "generator_dim", "generator_optimizer", "generator_learning_rate"),
    *("generator_gradient", "relaxation", "temperature", "entropy_bonus", "mask"),
)
_PLUGIN = "a plug-in"
_READ_WHEN: tuple[tuple[tuple[str, ...], str, tuple[str, ...]], ...] = (
    # These settings are read only if that one has one of those values.
    (_OF_THE_GENERATOR, "sampler", ("wgan",)),
    (("negatives",), "sampler", ("uniform", "frequency", "self-adversarial", "wgan", _PLUGIN)),
    (("adversarial_scale",), "sampler", ("self-adversarial",)),
    (("uniform_share", "correct_proposal"), "sampler", ("frequency", "wgan")),
    (("correct_proposal",), "loss", ("softmax",)),
    (("margin",), "loss", ("margin", "logistic", _PLUGIN)),
    (("bound", "bounds"), "constraint", ("clip", "norm")),
    (("generator_dim",), "backbone", ("ttranse", "ta-distmult", "de-simple", _PLUGIN)),
    (("relaxation", "temperature"), "generator_gradient", ("straight-through",)),
)


def unread(settings: CompletionSettings, given: Iterable[str]) -> dict[str, str]:
    """Each of the given settings that has no effect, with a message that says why."""
    messages: dict[str, str] = {}
    for name in given:
        for readers, switch, values in _READ_WHEN:
            value = _PLUGIN if (switch, getattr(settings, switch)) in REGISTERED else getattr(settings, switch)
            if name in readers and value not in values:
                message = (
                    f"The setting {name} has no effect while {switch} is {getattr(settings, switch)}. "
                    f"Leave it out, or set {switch} to {' or '.join(values)}."
                )
                messages.setdefault(name, message)
    return messages


def warn_of_epoch(figures: Mapping[str, float], settings: CompletionSettings, entities: int) -> None:
    """From an epoch's line of the log. The texts hold no figure of the epoch, so that Python shows each only once."""
    uniform = math.log(entities)
    if figures.get("entropy", math.inf) < _COLLAPSED * uniform:
        message = (
            f"The generator has collapsed: its entropy is below {_COLLAPSED * uniform:.1f} nats, "
            f"where uniform is {uniform:.1f}. Raise entropy_bonus, or lower generator_learning_rate."
        )
        warnings.warn(message, TkgWarning, stacklevel=1)
    # Rows of full length are healthy, since their directions are still free.
    if settings.constraint == "clip" and figures["at_bound"] > _SATURATED:
        message = (
            f"Over {_SATURATED:.0%} of the critic's weights sit at the bound, so only their signs can change. "
            f"Raise bound, or lower learning_rate."
        )
        warnings.warn(message, TkgWarning, stacklevel=1)
