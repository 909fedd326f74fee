"""Which method trains which model."""

from tkg_jax.errors import require_choice
from tkg_jax.models.registry import SCORING_MODELS
from tkg_jax.training.method import Method
from tkg_jax.training.methods.completion import CompletionMethod
from tkg_jax.training.methods.cygnet import CyGNetMethod

FORECASTERS: dict[str, type[Method]] = {"cygnet": CyGNetMethod}
DEFAULT_FORECASTER = "cygnet"


def method_for(model: str) -> type[Method]:
    require_choice("model", model, [*FORECASTERS, *SCORING_MODELS])
    return FORECASTERS.get(model, CompletionMethod)
