"""The commands that train and measure. Each imports what it needs when it runs, to keep `--help` quick."""

import shlex
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tkg_jax
from tkg_jax._util.errors import TkgError, counted, require, warn_of
from tkg_jax._util.text import printable
from tkg_jax.cli import options
from tkg_jax.cli.options import DATA_HELP, AsJson, RunPath, changes_settings, given, reads_tables, settings_and_reading
from tkg_jax.cli.output import PICTURE_SUFFIXES, print_json, require_new_file, write_figure, write_table

_HOSTS, _MANY = "Several hosts", "Many runs"


def demo() -> None:
    """Train on a small generated graph, then print scores and a forecast."""
    from tkg_jax.cli.tables import print_answers, print_evaluation
    from tkg_jax.data.graph import RELATION, SUBJECT
    from tkg_jax.data.sample import sample_graph

    graph = sample_graph(days=30)
    print(f"A generated graph: {len(graph.entities)} regions, {len(graph.facts):,} events.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run = tkg_jax.train(graph, out=folder)
        print(f"\n{run.model} on the last days, which it never trained on:")
        print_evaluation(tkg_jax.evaluate(run).to_dict())
        subject, relation = graph.entities[graph.test[-1, SUBJECT]], graph.relations[graph.test[-1, RELATION]]
        print(f"Forecast for {graph.calendar.label(graph.num_times)}: {subject} {relation} ...")
        print_answers(tkg_jax.predict(run, subject=subject, relation=relation, top=3, explain=True))


@reads_tables()
def inspect(data: Annotated[list[str], Argument(help=DATA_HELP)], as_json: AsJson = False, **reading: Any) -> None:
    """Show a data set's sizes and splits, and account for every row."""
    from tkg_jax.cli.tables import print_summary

    (print_json if as_json else print_summary)(tkg_jax.inspect(data, **given(reading)))


def models(as_json: AsJson = False) -> None:
    """List the models."""
    from tkg_jax.cli.tables import print_table
    from tkg_jax.runs.trainers import describe_models

    rows = describe_models()
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


@reads_tables()
@changes_settings
def train(
    out: Annotated[Path, Option(help="The run's folder.")],
    data: Annotated[list[str] | None, Argument(help=f"{DATA_HELP} --resume needs none.")] = None,
    model: options.Model = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    init: options.Init = None,
    allow_overlap: options.AllowOverlap = False,
    tensorboard: options.Tensorboard = False,
    seeds: Annotated[
        int | None, Option(help="Train this many seeds, each into a subfolder of --out.", rich_help_panel=_MANY)
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="NAME=V1,V2", help="Train a run for each value. May be repeated.", rich_help_panel=_MANY),
    ] = None,
    wave_size: Annotated[
        int | None, Option(help="The most runs under one vmap. Default: as many as fit.", rich_help_panel=_MANY)
    ] = None,
    cluster: Annotated[
        bool, Option("--cluster", help="Find the other hosts of a Slurm or TPU job.", rich_help_panel=_HOSTS)
    ] = False,
    coordinator: Annotated[str | None, Option(help="The first host, as ADDRESS:PORT.", rich_help_panel=_HOSTS)] = None,
    hosts: Annotated[int | None, Option(help="How many there are.", rich_help_panel=_HOSTS)] = None,
    host_index: Annotated[int | None, Option(help="Which this is, from 0.", rich_help_panel=_HOSTS)] = None,
    **others: Any,
) -> None:
    """Train a model into a run folder. Settings that are left out keep the model's defaults."""
    from tkg_jax.runs.folder import last_epoch
    from tkg_jax.training.hosts import among_hosts, is_first_host

    settings, reading = settings_and_reading(others)
    settings |= given({"init": init, "allow_overlap": allow_overlap})
    settings |= dict(out=out, reading=reading, tensorboard=tensorboard)
    many = given({"seeds": seeds, "grid": options.parse_grid(grid) if grid else None})
    require(many or wave_size is None, "--wave-size is for many runs. Add --seeds or --grid, or leave it out.")
    is_alone = not cluster and (coordinator, hosts, host_index) == (None, None, None)
    with nullcontext() if is_alone else among_hosts(coordinator, hosts, host_index):
        tkg_jax.use_compilation_cache()
        if many:
            runs = tkg_jax.train_many(data or None, model, **many, wave_size=wave_size, **settings)
        else:
            run = tkg_jax.train(data or None, model, resume=resume, **settings)
    if is_first_host() and many:
        _compare_in(out, runs)
    elif is_first_host():
        epochs = counted(last_epoch(run.log), "epoch")
        print(f"Trained {run.model} for {epochs}, of which epoch {run.best_epoch} is the best.")
        typed = printable(shlex.quote(str(out)))
        print(f"Next: tkg-jax evaluate {typed}, or tkg-jax predict {typed} --subject NAME --relation NAME")


def _compare_in(folder: Path, trained: "list[tkg_jax.Run]") -> None:
    """Print what `compare` would for the folder. The runs that have just been trained need no opening."""
    import jax

    from tkg_jax.cli.studies import print_comparison
    from tkg_jax.studies.comparing import runs_in
    from tkg_jax.training.devices import only_on

    opened = {run.path: run for run in trained}
    try:
        with only_on(jax.local_devices()[0]):  # As they were validated, so nothing is compiled anew.
            print_comparison(tkg_jax.compare([opened.get(path, path) for path in runs_in(folder)]), by=None)
    except TkgError as error:
        warn_of([f"The runs are trained, but `tkg-jax compare {folder}` makes no table of them. {error}"])


@reads_tables(without=("split", "tgb"))
def evaluate(
    run: RunPath,
    data: Annotated[
        list[str] | None, Option(help="Score other facts: a table, a folder or a benchmark. May be repeated.")
    ] = None,
    allow_overlap: options.AllowOverlap = False,
    split: options.Split = "test",
    filter: options.Filter = "time-aware",
    history: options.History = None,
    exclude_self: options.ExcludeSelf = False,
    online_rate: Annotated[
        float | None, Option(help="The learning rate online. Default: a tenth of the run's.")
    ] = None,
    times: Annotated[bool, Option("--times", help="Completion: also rank each fact's time.")] = False,
    candidates: options.Candidates = None,
    tgb: Annotated[Path | None, Option(help="The folder or file of the run's TGB set, for its official score.")] = None,
    average_precision: Annotated[
        bool, Option("--average-precision", help="Also score each fact against one random object, as DyGLib does.")
    ] = False,
    ranks: Annotated[Path | None, Option(help="Write each query's rank to this new CSV or Parquet file.")] = None,
    names: Annotated[bool, Option("--names", help="With --ranks: names in place of ids, and the top answer.")] = False,
    forecasts: Annotated[
        bool, Option("--forecasts", help="Score the likeliest events of each snapshot, and rank nothing.")
    ] = False,
    top: Annotated[int | None, Option(help="With --forecasts: events per snapshot. Default: 10.")] = None,
    plot: Annotated[Path | None, Option(help="With --forecasts: a new file for the reliability plot.")] = None,
    in_sample: options.InSample = False,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Rank the answers of a held-out split with the run's best epoch."""
    from tkg_jax.cli.tables import print_evaluation

    require_new_file(ranks)
    require(ranks or not names, "--names is for the table of ranks. Add --ranks FILE, or leave it out.")
    tkg_jax.use_compilation_cache()
    other = given({"data": data, "reading": given(reading) or None, "allow_overlap": allow_overlap})
    if forecasts:
        require(not other, "--forecasts scores the run's own data. Leave --data and its options out.")
        of_ranking = history, exclude_self, online_rate, times, candidates, tgb, ranks, filter != "time-aware"
        require(
            not any(of_ranking) and not average_precision,
            "--forecasts ranks nothing. Leave out the options for ranking, such as --filter.",
        )
        return _evaluate_forecasts(run, plot, as_json, split=split, in_sample=in_sample, **given({"top": top}))
    of_forecasts = top is not None, plot, in_sample
    require(not any(of_forecasts), "--top, --plot and --in-sample are for --forecasts. Add that, or leave them out.")
    protocol: dict[str, Any] = dict(split=split, filter=filter, history=history, exclude_self=exclude_self)
    result = tkg_jax.evaluate(
        run,
        **protocol,
        **other,
        online_rate=online_rate,
        times=times,
        candidates=candidates,
        tgb=tgb,
        top_answers=names,
        average_precision=average_precision,
    )
    if ranks:
        write_table(result.to_frame(names), ranks)
    (print_json if as_json else print_evaluation)(result.to_dict())


def _evaluate_forecasts(run: Path, plot: Path | None, as_json: bool, **keywords: Any) -> None:
    from tkg_jax.cli.tables import print_forecast_evaluation

    require_new_file(plot, PICTURE_SUFFIXES)
    result = tkg_jax.evaluate_forecasts(run, **keywords)
    if plot:
        write_figure(result.plot(), plot)
    (print_json if as_json else print_forecast_evaluation)(result.to_dict())
