"""The documented names, arguments and flags of 0.3.0 keep working. A pin goes only with an upgrade step.

`signatures.json` gives the parameters of each public function, class and method, with `...` for a default. A name with
null only has to exist.
"""

import inspect
import json
from dataclasses import is_dataclass
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from tkg_jax.cli import app

HERE = Path(__file__).parent
SIGNATURES, FLAGS = (json.loads((HERE / f"{name}.json").read_text()) for name in ("signatures", "flags"))
_ADDED_BY_FLAX = "parent", "name"


def parameters_of(function):
    """Each parameter as [name, kind, whether it is required]."""
    parameters = inspect.signature(function).parameters.values()
    if is_dataclass(function) and hasattr(function, "bind"):
        parameters = [p for p in parameters if p.name not in _ADDED_BY_FLAX]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in variadic] for p in parameters]


def breaks(released, current):
    """Whether a call that was valid could now fail, or mean something else. Additions with defaults are welcome."""
    was_positional, is_positional = (
        [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")] for parameters in (released, current)
    )
    was_required, is_required = (
        {name for name, _, required in parameters if required} for parameters in (released, current)
    )
    lost = {name for name, *_ in released} - {name for name, *_ in current}
    return bool(lost or is_required - was_required or is_positional[: len(was_positional)] != was_positional)


def still_works(path, released):
    try:
        current = resolve_name(path)
    except AttributeError:
        return False
    return released is None or not breaks(parameters_of(eval(f"lambda {released}: None")), parameters_of(current))


def test_released_calls_still_work():
    assert [path for path, released in SIGNATURES.items() if not still_works(path, released)] == []


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=0, c=0, *, d=0: None, False),
        (lambda a, c=0, b=0: None, True),
        (lambda a, b: None, True),
        (lambda a, b=0, *, d: None, True),
        (lambda a: None, True),
    ],
)
def test_only_additions_with_defaults_pass(function, broken):
    assert breaks(parameters_of(lambda a, b=0: None), parameters_of(function)) == broken


def test_released_flags_remain():
    commands = typer.main.get_command(app).commands
    for name, flags in FLAGS.items():
        assert set(flags) <= {flag for parameter in commands[name].params for flag in parameter.opts}
