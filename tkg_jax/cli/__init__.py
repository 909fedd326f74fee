"""The `tkg-jax` command: parse, call the library, print."""

import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from tkg_jax.cli.commands import app
from tkg_jax.errors import TkgError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A user's mistake ends it with one line and status 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            sys.exit(app(arguments, prog_name="tkg-jax", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}. See --help."
    except TkgError as error:
        message = str(error)
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free space."
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = "The device ran out of memory. Lower --batch-size or --dim."
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
