"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tkg_jax.errors import require
from tkg_jax.reading import Reading, flag

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Subject = Annotated[str | None, Option(help="An entity's name.")]
Relation = Annotated[str | None, Option(help="A relation's name.")]
Time = Annotated[str | None, Option(help="A date. For a forecaster, the default is the period after its last event.")]
DATA_HELP = "Table files, a benchmark folder, or a benchmark's name such as yago."

_NO_SETTINGS = "data", "model", "out", "resume", "progress", "reading", "tensorboard"


def reads_tables(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command that ends in `**reading` an option for each field of `Reading`."""

    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        *parameters, _ = inspect.signature(command).parameters.values()
        for field in fields(Reading):
            if field.name not in without:
                option = Option(flag(field.name), help=field.metadata["help"], rich_help_panel="Reading tables")
                hint, kind = Annotated[field.type, option], inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(field.name, kind, default=field.default, annotation=hint))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_options


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.strip().replace("-", "_")
    require(equals, f"--set needs NAME=VALUE, as in --set patience=10, not {text!r}.")
    require(name not in _NO_SETTINGS, f"{name} is no setting. See --help.")
    for parse in (int, float, {"true": True, "false": False}.__getitem__):
        try:
            return name, parse(value.strip().lower())
        except (ValueError, KeyError):
            continue
    return name, value.strip()
