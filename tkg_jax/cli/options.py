"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tkg_jax._util.errors import require
from tkg_jax._util.reading import Reading, flag
from tkg_jax._util.text import parse_value

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Subject = Annotated[str | None, Option(help="An entity's name, or KIND:NAME.")]
Relation = Annotated[str | None, Option(help="A relation's name. A graph with one relation needs none.")]
Time = Annotated[str | None, Option(help="A date. For a forecaster, the default is the period after its last event.")]
InSample = Annotated[
    bool, Option("--in-sample", help="Accept times that the forecaster was fitted on, and label the result.")
]
DATA_HELP = "Table files, a benchmark folder, or a benchmark's name such as yago."

Model = Annotated[str | None, Option(help="Default: tally, or tally-completion. `tkg-jax models` lists them.")]
Tensorboard = Annotated[bool, Option("--tensorboard", help="Also write the log for TensorBoard.")]
Init = Annotated[
    Path | None, Option(metavar="RUN", help="Start from this run's weights, matched by name. It sets the model.")
]
AllowOverlap = Annotated[bool, Option("--allow-overlap", help="Accept weights that have seen what the data holds out.")]
Split = Annotated[str, Option(help="valid or test.")]
Filter = Annotated[str, Option(help="time-aware, static or raw.")]
History = Annotated[
    str | None, Option(help="Forecasters: single-step (the default), multi-step, train-only or online.")
]
ExcludeSelf = Annotated[
    bool, Option("--exclude-self", help="Filter out the query's own entity, unless it is the answer.")
]
Candidates = Annotated[
    Path | None, Option(help="An .npz file that lists each fact's candidates, under object and subject.")
]

Command = Callable[..., None]

_NO_SETTINGS = {"data", "model", "out", "resume", "init", "allow_overlap", "progress", "reading", "tensorboard"}
_NO_SETTINGS |= {"on_epoch", "trials", "together", "space", "prune", "seeds", "grid", "wave_size", "sizes", "profile"}
_SETTINGS = {
    "epochs": (int, "Train until the run has this many."),
    "seed": (int, "Seeds all that is random."),
    "dim": (int, "The width of the embeddings."),
    "batch_size": (int, "Queries per step, over all devices; a fact gives two. CyGNet: facts."),
    "learning_rate": (float, "The optimizer's step size."),
    "precision": (str, "Of matrix products: float32 or bfloat16."),
    "alpha": (float, "CyGNet: the weight of the copy mode."),
    "sampler": (str, "Completion: uniform, frequency, self-adversarial, wgan, none, or a plug-in's."),
    "loss": (str, "Completion: wasserstein, margin, logistic, softmax, or a plug-in's."),
    "negatives": (int, "Completion: negatives per query."),
    "recipe": (str, "Completion: default, published, wasserstein, wgan or paper."),
}


def reads_tables(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command that ends in `**keywords` an option for each field of `Reading`."""

    def add_options(command: Command) -> Command:
        for field in fields(Reading):
            if field.name not in without:
                option = Option(flag(field.name), help=field.metadata["help"], rich_help_panel="Reading tables")
                _add_option(command, field.name, Annotated[field.type, option], field.default)
        return command

    return add_options


def changes_settings(command: Command) -> Command:
    """Give such a command the flags of the usual settings, and `--set`."""
    for name, (kind, meaning) in _SETTINGS.items():
        _add_option(command, name, Annotated[kind | None, Option(help=meaning, rich_help_panel="Settings")])
    any_other = Option(
        "--set", metavar="NAME=VALUE", help="Any other setting. May be repeated.", rich_help_panel="Settings"
    )
    _add_option(command, "set_", Annotated[list[str] | None, any_other])
    return command


def settings_and_reading(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the options that a command was given into settings and reading options."""
    keywords = given(keywords)
    settings = dict(map(parse_setting, keywords.pop("set_", [])))
    return settings | {name: keywords.pop(name) for name in _SETTINGS if name in keywords}, keywords


def _add_option(command: Command, name: str, hint: Any, default: Any = None) -> None:
    parameters = [old for old in inspect.signature(command).parameters.values() if old.kind != old.VAR_KEYWORD]
    parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def parse_setting(text: str) -> tuple[str, Any]:
    name, value = split_setting(text, "--set")
    return name, parse_value(value)


def parse_grid(texts: list[str]) -> dict[str, list[Any]]:
    """Read the values of each `--grid`. A setting that is named twice gets the values of both."""
    grid: dict[str, list[Any]] = {}
    for name, values in (split_setting(text, "--grid") for text in texts):
        grid.setdefault(name, []).extend(map(parse_value, values.split(",")))
    return grid


def split_setting(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    name = name.strip().replace("-", "_")
    require(equals, f"{option} needs NAME=VALUE, as in {option} patience=10, not {text!r}.")
    require(name not in _NO_SETTINGS, f"{name} is no setting. See --help.")
    return name, value
