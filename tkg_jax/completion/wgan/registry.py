"""The generators and the backbones that settings can name."""

from tkg_jax._util.errors import require
from tkg_jax._util.settings import Parts
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.wgan.generator import Generator, GeneratorModel, require_generator
from tkg_jax.completion.wgan.kbgan import KBGAN

GENERATORS = Parts("generator", {"linear": Generator, "kbgan": KBGAN})
BACKBONES = Parts(
    "backbone",
    {name: SCORING_MODELS[name] for name in ("ttranse", "ta-distmult", "de-simple", "distmult")} | {"critic": None},
)


def register_generator(name: str, generator: type[GeneratorModel]) -> None:
    """Add a generator of negatives, as a value of the setting `generator`.

    Args:
        name: what the setting calls it.
        generator: a subclass of `GeneratorModel` that defines `sample` and `log_prob`.
    """
    require_generator(generator, name)
    GENERATORS.register(name, generator)


def register_backbone(name: str, backbone: type[ScoringModel]) -> None:
    """Add a way for the generator to embed a query, as a value of the setting `backbone`.

    Args:
        name: what the setting calls it.
        backbone: a `ScoringModel` that makes `self.entity` and defines `features`. It need not score.
    """
    is_model = isinstance(backbone, type) and issubclass(backbone, ScoringModel)
    require(
        is_model and backbone.features is not ScoringModel.features,
        f"What was given for {name!r} is no backbone. Give a subclass of ScoringModel that defines features.",
    )
    BACKBONES.register(name, backbone)
