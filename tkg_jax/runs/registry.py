"""Registering a user's model in its task's table."""

from collections.abc import Callable

from jaxtyping import PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.plugins import defining_file, remember
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.protocol import Scorer
from tkg_jax.forecasting.forecaster import Forecaster, ForecasterSettings
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.runs.trainers import TALLIES
from tkg_jax.runs.untrained import ENSEMBLE, OWN_TRAINERS, OwnScorer, OwnTrainer
from tkg_jax.tasks import Completion, Forecasting

_BUILT_IN = {ENSEMBLE, *TALLIES, *FORECASTERS, *SCORING_MODELS}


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
    require(name not in OWN_TRAINERS, f"The name {name!r} is taken by a predictor. Choose another.")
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


def register_predictor(
    name: str,
    predictor: Callable[[Graph, PyTree], Scorer],
    *,
    init: Callable[[Graph], PyTree] = lambda graph: {},
    completes: bool = False,
) -> None:
    """Make a scorer from your own loop known to `save_run` and `open_run` in this process.

    Args:
        name: what `save_run` and `--model` call it.
        predictor: takes a graph and weights, and returns a function from `Queries` to a logit for every entity.
        init: returns weights of the right shapes for a graph, as a dictionary of arrays. By default there are none.
        completes: whether it is a completion model, and not a forecaster.
    """
    require(
        callable(predictor) and callable(init),
        f"What was given for {name!r} cannot be called. Give predictor(graph, params), and init(graph).",
    )
    is_free = name not in {*_BUILT_IN, *FORECASTERS, *SCORING_MODELS}
    require(is_free, f"The name {name!r} belongs to another model. Choose another.")
    fields = {"own": OwnScorer(predictor, init), "task_type": Completion if completes else Forecasting}
    OWN_TRAINERS[name] = type(OwnTrainer.__name__, (OwnTrainer,), fields)
    remember("model", name, predictor)


def _missing_parts(model: type[ScoringModel] | type[Forecaster]) -> list[str]:
    if issubclass(model, ScoringModel):
        scores_its_own_way = model.score is not ScoringModel.score
        required: tuple[str, ...] = () if scores_its_own_way else ("query", "match")
        return [part for part in required if getattr(model, part) is getattr(ScoringModel, part)]
    missing = model.missing_methods()
    has_settings = isinstance(getattr(model, "settings", None), ForecasterSettings)
    return missing if has_settings else [*missing, "settings that default to a ForecasterSettings"]
