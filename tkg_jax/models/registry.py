"""The scoring models by name."""

from tkg_jax.errors import require
from tkg_jax.models.scoring import ScoringModel
from tkg_jax.models.static import complex, conve, distmult, rgcn, rotate, simple, transe
from tkg_jax.models.temporal import (
    boxte,
    de_distmult,
    de_simple,
    de_transe,
    hyte,
    ta_distmult,
    ta_transe,
    tcomplex,
    telm,
    tero,
    tntcomplex,
    ttranse,
)

SCORING_MODELS: dict[str, type[ScoringModel]] = {
    "transe": transe.TransE,
    "distmult": distmult.DistMult,
    "complex": complex.ComplEx,
    "simple": simple.SimplE,
    "rotate": rotate.RotatE,
    "conve": conve.ConvE,
    "rgcn": rgcn.RGCN,
    "ttranse": ttranse.TTransE,
    "hyte": hyte.HyTE,
    "ta-transe": ta_transe.TATransE,
    "ta-distmult": ta_distmult.TADistMult,
    "de-transe": de_transe.DETransE,
    "de-distmult": de_distmult.DEDistMult,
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
