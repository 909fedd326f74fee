"""The `tkg-jax` command: parse, call the library, print."""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import tkg_jax
from tkg_jax._util.errors import TkgError, is_out_of_memory
from tkg_jax._util.text import printable
from tkg_jax.cli.bench import bench
from tkg_jax.cli.commands import demo, evaluate, inspect, models, train
from tkg_jax.cli.run_commands import (
    backtest,
    ensemble,
    export,
    finish,
    forecast,
    observe,
    plot,
    predict,
    rules,
    surprises,
)
from tkg_jax.cli.studies import compare, facts, score, tune

_SMALLER_IMPORTS = {"inspect": "tkg_jax.data", "facts": "tkg_jax.data", "score": "tkg_jax.evaluation"}
"""The part of the library that a command needs, where it needs no model."""


def _import_quickly(module: str) -> None:
    """Import a module and all that it needs, out of sight of the garbage collector.

    Modules live as long as the process, and searching them for garbage again and again takes a third of the import.
    """
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()


class _Command(TyperCommand):
    """A command that imports the library once its arguments have been parsed."""

    def invoke(self, ctx: Any) -> Any:
        _import_quickly(_SMALLER_IMPORTS.get(self.name or "", "tkg_jax.runs.run"))
        return super().invoke(ctx)


app = typer.Typer(
    help="Forecasting and completion on temporal knowledge graphs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in demo, inspect, models, train, evaluate:
    app.command(cls=_Command)(command)
for use in predict, forecast, backtest, surprises, rules, observe, finish, ensemble, plot, export:
    app.command(cls=_Command, rich_help_panel="Using a run")(use)
for study in tune, compare, bench, facts, score:
    app.command(cls=_Command, rich_help_panel="Studies")(study)


@app.callback()
def load_plugins(
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="A Python file or module that registers models or other parts. May be repeated."
        ),
    ] = None,
) -> None:
    for source in plugin or []:
        _import_quickly("tkg_jax.runs.run")
        # What a plug-in prints must not mix with a command's JSON.
        with redirect_stdout(sys.stderr):
            tkg_jax.load_plugin(source)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A user's mistake ends it with one line and status 2."""
    atexit.register(gc.freeze)  # Python would search all objects for garbage, only to end the process.
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {printable(message)}", file=sys.stderr)
            sys.exit(app(arguments, prog_name="tkg-jax", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}. See --help."
    except TkgError as error:
        message = str(error)
    except OSError as error:
        message = " ".join(
            [f"{error}. Check the path, its permissions and the free space.", *getattr(error, "__notes__", [])]
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = (
            "The memory ran out. Use less data at a time, or train with a lower --batch-size or narrower embeddings."
        )
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
