"""A scoring model's own fields as settings, so that users see one flat list."""

import dataclasses
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, get_type_hints

from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings

_OF_THE_TRAINER = {field.name for field in dataclasses.fields(CompletionSettings)}
_NO_SETTINGS = "sizes", "parent", "name"
_CLASSES: dict[type[ScoringModel], type[CompletionSettings]] = {}


def names(model: type[ScoringModel]) -> dict[str, str]:
    """The setting for each field. It has the same name, or `model_` in front where the trainer has that name too."""
    own = [field.name for field in dataclasses.fields(model) if field.name not in _NO_SETTINGS]
    return {name: f"model_{name}" if name in _OF_THE_TRAINER else name for name in own}


def mix_ups(model: type[ScoringModel], given: Iterable[str]) -> Iterator[str]:
    """A warning for each given setting that may have been meant for the model."""
    for field, setting in names(model).items():
        if field != setting and field in given and setting not in given:
            yield f"The setting {field} is the trainer's. For the field of {model.__name__}, set {setting}."


def settings_class(model: type[ScoringModel]) -> type[CompletionSettings]:
    """One class per model, so that equal settings compare equal and share compiled code."""
    if model not in _CLASSES:
        _CLASSES[model] = _make_class(model)
    return _CLASSES[model]


def _make_class(model: type[ScoringModel]) -> type[CompletionSettings]:
    fields = {field.name: field for field in dataclasses.fields(model)}
    own = [(setting, _type_of(model, fields[name]), fields[name].default) for name, setting in names(model).items()]
    # Pickle cannot find a class that is made here, but it can find the model.
    namespace: dict[str, Any] = {"__reduce__": lambda settings: (_rebuilt, (model, vars(settings)))}
    # A user's model may branch on its dropout, as Flax's own layer does, so there it cannot be traced.
    if model.__module__.startswith("tkg_jax."):
        namespace["traced"] = (*CompletionSettings.traced, "dropout")
    return dataclasses.make_dataclass(
        f"{model.__name__}Settings", own, bases=(CompletionSettings,), namespace=namespace, frozen=True, kw_only=True
    )


def _rebuilt(model: type[ScoringModel], values: dict[str, Any]) -> CompletionSettings:
    """Unchecked, since `copy` comes this way too, and the values may then be traced."""
    settings = object.__new__(settings_class(model))
    vars(settings).update(values)
    return settings


def _type_of(model: type[ScoringModel], field: dataclasses.Field) -> Any:
    """An annotation that is text means what it means in the module that wrote it."""
    owner = next(base for base in model.__mro__ if field.name in inspect.get_annotations(base))
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    annotated = SimpleNamespace(__annotations__={field.name: field.type})
    return get_type_hints(annotated, scope, include_extras=True)[field.name]
