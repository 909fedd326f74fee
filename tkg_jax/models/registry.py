"""The scoring models by name."""

from tkg_jax.errors import require
from tkg_jax.models.scoring import ScoringModel
from tkg_jax.models.temporal import boxte, de_simple, ta_distmult, tcomplex, telm, tero, tntcomplex, ttranse

SCORING_MODELS: dict[str, type[ScoringModel]] = {
    "ttranse": ttranse.TTransE,
    "ta-distmult": ta_distmult.TADistMult,
    "de-simple": de_simple.DESimplE,
    "tero": tero.TeRo,
    "telm": telm.TeLM,
    "boxte": boxte.BoxTE,
    "tcomplex": tcomplex.TComplEx,
    "tntcomplex": tntcomplex.TNTComplEx,
}

_BUILT_IN = {*SCORING_MODELS, "cygnet", "echo", "recurrency"}


def register(name: str, model: type[ScoringModel]) -> None:
    """Make your own model known to `train` and `open_run` in this process."""
    require(name not in _BUILT_IN, f"The name {name!r} belongs to a built-in model. Choose another.")
    SCORING_MODELS[name] = model
