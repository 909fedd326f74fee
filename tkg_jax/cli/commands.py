"""The commands that train and measure. Each imports what it needs when it runs, to keep `--help` quick."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import tkg_jax
from tkg_jax.cli.options import DATA_HELP, AsJson, RunPath, given, parse_setting, reads_tables
from tkg_jax.cli.output import print_json, printable, require_new_file, write_table
from tkg_jax.settings import Filter, History

_HOSTS = "Several hosts"


def demo() -> None:
    """Train on a small generated graph, then print scores and a forecast."""
    from tkg_jax.cli.demo import run_demo

    run_demo()


@reads_tables()
def inspect(data: Annotated[list[str], Argument(help=DATA_HELP)], as_json: AsJson = False, **reading: Any) -> None:
    """Show a data set's sizes and splits, and account for every row."""
    from tkg_jax.cli.tables import print_summary

    (print_json if as_json else print_summary)(tkg_jax.inspect(data, **given(reading)))


def models(as_json: AsJson = False) -> None:
    """List the models."""
    from tkg_jax.cli.tables import print_table
    from tkg_jax.training.methods import describe_models

    rows = describe_models()
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


@reads_tables()
def train(
    out: Annotated[Path, Option(help="The run's folder.")],
    data: Annotated[list[str] | None, Argument(help=f"{DATA_HELP} --resume needs none.")] = None,
    model: Annotated[str | None, Option(help="Default: echo. `tkg-jax models` lists them.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    epochs: Annotated[int | None, Option(help="Train until the run has this many.")] = None,
    seed: Annotated[int | None, Option(help="Seeds all that is random.")] = None,
    dim: Annotated[int | None, Option(help="The width of the embeddings.")] = None,
    batch_size: Annotated[int | None, Option(help="Facts per step, over all devices.")] = None,
    learning_rate: Annotated[float | None, Option(help="The optimizer's step size.")] = None,
    precision: Annotated[str | None, Option(help="Of matrix products: float32 or bfloat16.")] = None,
    alpha: Annotated[float | None, Option(help="CyGNet: the weight of the copy mode.")] = None,
    sampler: Annotated[
        str | None, Option(help="Completion: uniform, frequency, self-adversarial, wgan or none.")
    ] = None,
    loss: Annotated[str | None, Option(help="Completion: wasserstein, margin, logistic or softmax.")] = None,
    negatives: Annotated[int | None, Option(help="Completion: negatives per query.")] = None,
    recipe: Annotated[str | None, Option(help="Completion: default, wasserstein, wgan or paper.")] = None,
    others: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting. May be repeated.")
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the log for TensorBoard.")] = False,
    cluster: Annotated[
        bool, Option("--cluster", help="Find the other hosts of a Slurm or TPU job.", rich_help_panel=_HOSTS)
    ] = False,
    coordinator: Annotated[str | None, Option(help="The first host, as ADDRESS:PORT.", rich_help_panel=_HOSTS)] = None,
    hosts: Annotated[int | None, Option(help="How many there are.", rich_help_panel=_HOSTS)] = None,
    host_index: Annotated[int | None, Option(help="Which this is, from 0.", rich_help_panel=_HOSTS)] = None,
    **reading: Any,
) -> None:
    """Train a model into a run folder. Settings that are left out keep the model's defaults."""
    from tkg_jax.training import devices

    flags = dict(epochs=epochs, seed=seed, dim=dim, batch_size=batch_size, learning_rate=learning_rate, alpha=alpha)
    choices = dict(precision=precision, sampler=sampler, loss=loss, negatives=negatives, recipe=recipe)
    settings = dict(map(parse_setting, others or [])) | given(flags) | given(choices)
    is_alone = not cluster and (coordinator, hosts, host_index) == (None, None, None)
    with nullcontext() if is_alone else devices.among_hosts(coordinator, hosts, host_index):
        tkg_jax.use_compilation_cache()
        run = tkg_jax.train(
            data or None, model, out=out, resume=resume, reading=given(reading), tensorboard=tensorboard, **settings
        )
    if devices.is_first_host():
        print(f"Trained {run.model} for {len(run.log)} epochs, of which epoch {run.best_epoch} is the best.")
        print(printable(f"Next: tkg-jax evaluate {out}, or tkg-jax predict {out} --subject NAME --relation NAME"))


def evaluate(
    run: RunPath,
    split: Annotated[str, Option(help="valid or test.")] = "test",
    filter: Annotated[str, Option(help="time-aware, static or raw.")] = "time-aware",
    history: Annotated[
        str | None, Option(help="Forecasters: single-step (the default), multi-step or train-only.")
    ] = None,
    exclude_self: Annotated[
        bool, Option("--exclude-self", help="Strike the query's own entity from the rivals, unless it is the answer.")
    ] = False,
    ranks: Annotated[Path | None, Option(help="Write each query's rank to this new CSV or Parquet file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the answers of a held-out split with the run's best epoch."""
    from tkg_jax.cli.tables import print_evaluation

    require_new_file(ranks)
    tkg_jax.use_compilation_cache()
    result = tkg_jax.evaluate(
        run, split=split, filter=cast(Filter, filter), history=cast(History, history), exclude_self=exclude_self
    )
    if ranks:
        write_table(result.to_frame(), ranks)
    (print_json if as_json else print_evaluation)(result.to_dict())
