"""Loading users' code, and remembering which of it a run depends on."""

import ast
import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any, NamedTuple

from tkg_jax._util.errors import TkgError, require, warn_of

ENTRY_POINTS = "tkg_jax.plugins"
_MODULE_PREFIX = "tkg_jax_plugin_"
_KINDS = "loss", "sampler", "generator", "backbone", "optimizer", "schedule", "scorer"
_KIND_OF_SETTING = {kind: kind for kind in _KINDS} | {"generator_optimizer": "optimizer"}


class Plugin(NamedTuple):
    """A model, a loss or another part that a user has registered."""

    kind: str
    name: str
    source: str
    """The name of its file or module, as `--plugin` takes it. Empty if it was typed into a session."""
    fingerprint: str
    """A digest of its name and of the code of the file that defines it, without comments and layout."""


REGISTERED: dict[tuple[str, str], Plugin] = {}


def load_plugin(source: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, so that it registers its models, losses and other parts.

    Args:
        source: the path of a `.py` file, or the name of an installed module.
    """
    path = Path(source).expanduser()
    is_file = path.suffix.lower() == ".py" or len(path.parts) > 1
    require(not is_file or path.is_file(), f"There is no plug-in file {path}. Check its path.")
    with _reporting_load_errors(str(source)):
        if is_file:
            _run_file(path)
        else:
            import_module(str(source))


@cache
def load_installed() -> None:
    """Load the plug-ins that installed packages announce."""
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        with _reporting_load_errors(entry.value):
            entry.load()


def remember(kind: str, name: str, part: Any) -> None:
    """Record a part's fingerprint and the module that registers it, which need not be the module that defines it."""
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(scope for scope in callers if scope.get("__name__", "").partition(".")[0] != "tkg_jax")
    has_definition = inspect.isfunction(part) or inspect.isclass(part)
    file = defining_file(part) if has_definition else _file_of(caller)
    code = ast.unparse(ast.parse(file.read_bytes())) if file else _interactive_code(part)
    qualname = part.__qualname__ if has_definition else ""
    fingerprint = hashlib.sha256(f"{qualname}\n{code}".encode()).hexdigest()[:16]
    REGISTERED[kind, name] = Plugin(kind, name, _source_of(caller), fingerprint)


def defining_file(part: Any) -> Path | None:
    """Return the file that defines a function or a class, or None if it was typed into a session."""
    return _file_of(getattr(sys.modules.get(part.__module__), "__dict__", {}))


def _file_of(scope: Mapping[str, Any]) -> Path | None:
    file = Path(scope.get("__file__") or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None


def _source_of(scope: Mapping[str, Any]) -> str:
    if not (file := _file_of(scope)):
        return ""
    module = scope["__name__"]
    return file.name if module == "__main__" or module.startswith(_MODULE_PREFIX) else module


def used_by(model: str, settings: Mapping[str, Any]) -> list[Plugin]:
    """Return the plug-ins that a model's name and its settings refer to."""
    named = [("model", model), *((kind, settings.get(setting)) for setting, kind in _KIND_OF_SETTING.items())]
    named += [("columns", name) for name in str(settings.get("columns")).split("+")]
    return [REGISTERED[key] for key in dict.fromkeys(named) if key in REGISTERED]


def require_loaded(recorded: Iterable[Plugin], run: Path) -> None:
    """Refuse a run whose plug-in is missing, and warn of one that has changed."""
    load_installed()
    for plugin in recorded:
        kind, name, source, fingerprint = plugin
        require((kind, name) in REGISTERED, f"{run} needs the {kind} {name!r}, a plug-in. {_how_to_load(source)}")
        if REGISTERED[kind, name].fingerprint != fingerprint:
            where = f" in {source}" if source else ""
            warn_of([f"The plug-in {name!r}{where} has changed since {run} began, so its results may differ."])


def _how_to_load(source: str) -> str:
    if not source:
        return "Register it first, or put it in a file and use `tkg-jax --plugin FILE ...`."
    return f"Load it with `tkg-jax --plugin {source} ...`, or with `tkg_jax.load_plugin({source!r})`."


def _run_file(path: Path) -> None:
    # A name of its own, so that a file called `random.py` or `model.py` hides no other module.
    spec = util.spec_from_file_location(f"{_MODULE_PREFIX}{path.stem.replace('.', '_')}", path)
    if spec is None:
        raise TkgError("it is no Python file")
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode can miss an edit made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


def _interactive_code(part: Any) -> str:
    """Return the source of a part that was typed in. A notebook keeps it, and a plain session does not."""
    try:
        return inspect.getsource(part)
    except (OSError, TypeError):
        return ""


@contextmanager
def _reporting_load_errors(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f", line {lines[0]}" if lines else ""
        cause = error if isinstance(error, TkgError) else f"{type(error).__name__}: {error}"
        raise TkgError(f"The plug-in {source}{place} failed to load: {cause}") from error
