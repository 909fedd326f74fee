"""Registering a user's model in its task's table."""

from tkg_jax._util.errors import require
from tkg_jax._util.plugins import defining_file, remember
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.forecasting.forecaster import Forecaster, ForecasterSettings
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.runs.trainers import TALLIES

_BUILT_IN = {*TALLIES, *FORECASTERS, *SCORING_MODELS}


def register(name: str, model: type[ScoringModel] | type[Forecaster]) -> None:
    """Make your own model known to `train` and `open_run` in this process.

    Args:
        name: what `--model` calls it. A class that was defined anew, as when a notebook's cell runs again, may take
            its old name.
        model: a subclass of `ScoringModel` or of `Forecaster`.
    """
    require(
        isinstance(model, type) and issubclass(model, ScoringModel | Forecaster),
        f"What was given for {name!r} is no model class. Give a subclass of Forecaster or of ScoringModel.",
    )
    require(name not in _BUILT_IN, f"The name {name!r} belongs to a built-in model. Choose another.")
    holder = FORECASTERS.get(name) or SCORING_MODELS.get(name) or model
    file = defining_file(holder)
    require(
        (holder.__qualname__, file) == (model.__qualname__, defining_file(model)),
        f"The name {name!r} is taken by {holder.__qualname__}{f' in {file.name}' if file else ''}. Choose another.",
    )
    missing = _missing_parts(model)
    require(not missing, f"{model.__name__} lacks {', '.join(missing)}. Add that to register it as {name!r}.")
    if issubclass(model, Forecaster):
        SCORING_MODELS.pop(name, None)
        FORECASTERS[name] = model
    else:
        FORECASTERS.pop(name, None)
        SCORING_MODELS[name] = model
    remember("model", name, model)


def _missing_parts(model: type[ScoringModel] | type[Forecaster]) -> list[str]:
    if issubclass(model, ScoringModel):
        scores_its_own_way = model.score is not ScoringModel.score
        required: tuple[str, ...] = () if scores_its_own_way else ("query", "match")
        return [part for part in required if getattr(model, part) is getattr(ScoringModel, part)]
    missing = model.missing_methods()
    has_settings = isinstance(getattr(model, "settings", None), ForecasterSettings)
    return missing if has_settings else [*missing, "settings that default to a ForecasterSettings"]
