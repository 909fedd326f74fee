"""The commands and their options. Each imports what it needs when it runs, to keep `--help` quick."""

import json
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

import tkg_jax
from tkg_jax.errors import require
from tkg_jax.settings import Filter, History

app = typer.Typer(
    help="Forecasting and completion on temporal knowledge graphs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

Data = Annotated[str, Argument(help="A benchmark's name, such as yago, or a benchmark folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]


@app.command()
def demo() -> None:
    """Train on a small generated graph, then print scores and a forecast."""
    from tkg_jax.cli.demo import run_demo

    run_demo()


@app.command()
def inspect(data: Data, as_json: AsJson = False) -> None:
    """Show a data set's sizes, splits, unseen entities and repeated answers."""
    from tkg_jax.cli.tables import print_summary
    from tkg_jax.data import summarise

    summary = summarise(tkg_jax.load(data))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


@app.command()
def models(as_json: AsJson = False) -> None:
    """List the models."""
    from tkg_jax.cli.tables import print_table
    from tkg_jax.training.methods import describe_models

    rows = describe_models()
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    model: Annotated[str | None, Option(help="The model's name, such as cygnet. `tkg-jax models` lists them.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    epochs: Annotated[int | None, Option(help="Train at most this many.")] = None,
    seed: Annotated[int | None, Option(help="Seeds all that is random.")] = None,
    dim: Annotated[int | None, Option(help="The width of the embeddings.")] = None,
    batch_size: Annotated[int | None, Option(help="Facts per step, over all devices.")] = None,
    learning_rate: Annotated[float | None, Option(help="The optimizer's step size.")] = None,
    alpha: Annotated[float | None, Option(help="CyGNet: the weight of the copy mode.")] = None,
    sampler: Annotated[str | None, Option(help="Completion: uniform, self-adversarial, wgan or none.")] = None,
    loss: Annotated[str | None, Option(help="Completion: wasserstein, margin, logistic or softmax.")] = None,
    negatives: Annotated[int | None, Option(help="Completion: negatives per query.")] = None,
    recipe: Annotated[str | None, Option(help="Completion: default, wgan or paper.")] = None,
    others: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting. May be repeated.")
    ] = None,
) -> None:
    """Train a model into a run folder. Settings that are left out keep the model's defaults."""
    flags: dict[str, Any] = dict(
        epochs=epochs, seed=seed, dim=dim, batch_size=batch_size, learning_rate=learning_rate, alpha=alpha
    )
    flags |= dict(sampler=sampler, loss=loss, negatives=negatives, recipe=recipe)
    settings = dict(map(_parse_setting, others or [])) | {k: v for k, v in flags.items() if v is not None}
    tkg_jax.use_compilation_cache()
    run = tkg_jax.train(data, model, out=out, resume=resume, **settings)
    print(f"Trained {run.model} for {len(run.log)} epochs, of which epoch {run.best_epoch} is the best.")
    print(f"Next: tkg-jax evaluate {out}")


@app.command()
def evaluate(
    run: Annotated[Path, Argument(help="A run's folder.")],
    split: Annotated[str, Option(help="valid or test.")] = "test",
    filter: Annotated[str, Option(help="time-aware, static or raw.")] = "time-aware",
    history: Annotated[
        str | None, Option(help="Forecasters: single-step (the default), multi-step or train-only.")
    ] = None,
    ranks: Annotated[Path | None, Option(help="Write each query's rank to this new CSV file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the answers of a held-out split with the run's best epoch."""
    from tkg_jax.cli.tables import print_evaluation

    require(not (ranks and ranks.exists()), f"{ranks} already exists. Choose another name for --ranks.")
    tkg_jax.use_compilation_cache()
    result = tkg_jax.evaluate(run, split=split, filter=cast(Filter, filter), history=cast(History, history))
    if ranks:
        result.to_frame().to_csv(ranks, index=False)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print_evaluation(result.to_dict())


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.strip().replace("-", "_")
    require(equals, f"--set needs NAME=VALUE, as in --set patience=10, not {text!r}.")
    require(name not in ("data", "model", "out", "resume", "progress"), f"{name} is no setting. See --help.")
    for parse in (int, float, {"true": True, "false": False}.__getitem__):
        try:
            return name, parse(value.strip().lower())
        except (ValueError, KeyError):
            continue
    return name, value.strip()
