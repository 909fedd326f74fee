"""How a release is described. The JSON files here hold what these functions gave for 0.1.0. Never regenerate them."""

import inspect
from dataclasses import is_dataclass
from importlib import import_module

import jax
import numpy as np

import tkg_jax
from tkg_jax.evaluation import Queries
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.trainers import trainer_for

_ADDED_BY_FLAX = "parent", "name"


def resolve(path):
    module, _, attributes = path.partition(":")
    found = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters_of(function):
    """Each parameter as [name, kind, whether it is required]."""
    parameters = inspect.signature(function).parameters.values()
    if is_dataclass(function) and hasattr(function, "bind"):
        parameters = [p for p in parameters if p.name not in _ADDED_BY_FLAX]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in variadic] for p in parameters]


def leaves_of(model, graph, settings):
    """The keys and shapes of a checkpoint."""
    trainer = trainer_for(model)
    state = jax.eval_shape(
        trainer(model, graph, trainer.choose_settings(model, graph, trainer.saved_settings(model, settings))).init
    )
    return {name: list(leaf.shape) for name, leaf in named(state).items()}


def answers_of(run):
    """A few rows of scores, on both sides."""
    ids = np.arange(3)
    return [np.asarray(run.score(Queries(side, 2 * ids, ids, 9, 8))).tolist() for side in ("object", "subject")]


def resumed(path):
    """The loss of one more epoch, and the answers after it."""
    run = tkg_jax.train(None, out=path, resume=True, epochs=2, progress=False)
    return {"loss": run.log[-1]["loss"], "answers": answers_of(run)}
