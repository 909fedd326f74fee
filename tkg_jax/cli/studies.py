"""The commands that work over many runs, or on another program's scores."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

import tkg_jax
from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.files import writing_whole
from tkg_jax._util.text import printable
from tkg_jax.cli import options
from tkg_jax.cli.options import DATA_HELP, AsJson, changes_settings, given, reads_tables, settings_and_reading
from tkg_jax.cli.output import PICTURE_SUFFIXES, TABLE_SUFFIXES, print_json, require_new_file, write_figure, write_table

if TYPE_CHECKING:
    from tkg_jax.studies.statistics import Comparison

Data = Annotated[list[str], Argument(help=DATA_HELP)]


@reads_tables()
@changes_settings
def tune(
    data: Data,
    out: Annotated[Path, Option(help="The search's folder. A search that is already there goes on.")],
    model: options.Model = None,
    trials: Annotated[int, Option(help="Search until this many have ended.")] = 20,
    together: Annotated[int, Option(help="Train this many trials at a time, side by side.")] = 1,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUES", help="In place of the default space: dim=32,64 or n3=1e-4:0.1:log. May be repeated."
        ),
    ] = None,
    prune: Annotated[bool, Option(help="Stop a trial whose best MRR is below the complete trials' median.")] = True,
    resume: Annotated[bool, Option("--resume", help="Accepted as in train. A search always resumes.")] = False,
    init: options.Init = None,
    allow_overlap: options.AllowOverlap = False,
    tensorboard: options.Tensorboard = False,
    as_json: AsJson = False,
    **others: Any,
) -> None:
    """Search for settings by validation MRR. Settings that you give hold in all trials."""
    settings, reading = settings_and_reading(others)
    searched = dict(options.split_setting(text, "--space") for text in space or [])
    tkg_jax.use_compilation_cache()
    settings |= dict(trials=trials, together=together, space=searched, prune=prune)
    settings |= dict(init=init, allow_overlap=allow_overlap)
    search = tkg_jax.tune(data, model, out=out, reading=reading, tensorboard=tensorboard, **settings)
    if as_json:
        print_json(search.to_dict())
        return
    best = search.best
    flags = " ".join(f"--set {name}={value}" for name, value in best["settings"].items())
    outcome = f"is {best['run']}, with validation MRR {100 * best['mrr']:.2f}"
    print(printable(f"The best of {len(search.trials)} trials {outcome}."))
    print(printable(f"Its settings: {flags}"))


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs, or a folder of runs.")],
    split: options.Split = "test",
    filter: Annotated[str | None, Option(help="time-aware (the default), static or raw.")] = None,
    history: options.History = None,
    exclude_self: options.ExcludeSelf = False,
    by: Annotated[
        str | None,
        Option(help="relation, answer (repeated or new), or data: models by data sets, the default for several."),
    ] = None,
    out: Annotated[
        list[Path] | None, Option(help="A new Markdown, LaTeX, CSV, Parquet, PNG, SVG or PDF file. May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Group runs that differ only in their seed, and give means and paired differences, on one data set or several."""
    from tkg_jax.studies.statistics import BREAKDOWNS

    require_choice("breakdown", by or BREAKDOWNS[0], BREAKDOWNS)
    for path in out or []:
        require_new_file(path, (".md", ".tex", *TABLE_SUFFIXES, *PICTURE_SUFFIXES))
    tkg_jax.use_compilation_cache()
    comparison = tkg_jax.compare(
        runs, split=split, **given(dict(filter=filter, history=history, exclude_self=exclude_self))
    )
    for path in out or []:
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            write_table(comparison.to_frame(by), path)
        elif suffix in PICTURE_SUFFIXES:
            write_figure(comparison.plot(by), path)
        else:
            with writing_whole(path) as partial:
                partial.write_text(comparison.to_latex(by) if suffix == ".tex" else comparison.to_markdown(by), "utf-8")
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison, by)


def print_comparison(comparison: "Comparison", by: str | None) -> None:
    """Print a comparison without the Hits, for which a terminal is too narrow. The files and the JSON have them."""
    from tkg_jax.cli.tables import print_table
    from tkg_jax.studies import reports, results_table

    for data in comparison.data:
        print(printable(f"{data['name']}: {results_table.in_words(data['protocol'])}, data {data['fingerprint']}"))
    if comparison.is_by_data(by):
        table = results_table.table(comparison.to_frame(by), ["mrr"])
        print_table(["MRR", *map(printable, table.spans)], table.rows)
        print(results_table.LEGEND)
        return
    header, rows, *_ = reports.table(comparison.to_frame(by))
    shown = [place for place, name in enumerate(header) if not name.startswith(("Hits", "queries"))]
    print_table([header[place] for place in shown], ([row[place] for place in shown] for row in rows))


@reads_tables()
def facts(
    data: Annotated[list[str], Argument(help=f"{DATA_HELP} Or a run's folder.")],
    out: Annotated[Path, Option(help="A new .npz file; or a CSV or Parquet file, for a table by name.")],
    **reading: Any,
) -> None:
    """Write the facts of data or of a run: as NumPy arrays with the ids that `score` expects, or as a table by name."""
    import numpy as np
    import pandas as pd

    from tkg_jax.answers.queries import named

    require_new_file(out, (".npz", *TABLE_SUFFIXES))
    graph = _graph_of_run(data, given(reading)) or tkg_jax.load(data, **given(reading))
    splits: dict[str, Any] = {part: getattr(graph, part) for part in ("train", "valid", "test", "observed")}
    if out.suffix.lower() == ".npz":
        with writing_whole(out) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **splits, relations=graph.relations, entities=graph.labels)
    else:
        split = np.repeat(list(splits), list(map(len, splits.values())))
        write_table(pd.DataFrame({**named(graph, graph.facts), "count": graph.counts, "split": split}), out)
    print(f"Wrote {len(graph.facts):,} facts to {out}.")


def _graph_of_run(data: list[str], reading: dict[str, Any]) -> "tkg_jax.Graph | None":
    """Return the graph of the run that `data` names, or None for other data, which then need not wait for JAX."""
    if not ((path := Path(data[0]).expanduser()) / "manifest.json").exists():
        return None
    from tkg_jax.runs.folder import RunFolder

    if not (folder := RunFolder(path)).holds_a_run:
        return None
    require(len(data) == 1 and not reading, f"{data[0]} is a run. Give it alone, with no reading options.")
    return folder.read_with_graph()[1]


@reads_tables()
def score(
    data: Data,
    scores: Annotated[Path, Option(help="An .npz file with the matrices object and subject: facts by entities.")],
    candidates: options.Candidates = None,
    on: Annotated[str, Option(help="The split that was scored: valid or test.")] = "test",
    filter: options.Filter = "time-aware",
    history: Annotated[str | None, Option(help="What the program could read, as in evaluate. Default: none.")] = None,
    exclude_self: options.ExcludeSelf = False,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Rank the answers by the scores of any other program."""
    from tkg_jax.cli.tables import print_evaluation

    protocol = cast(dict[str, Any], dict(split=on, filter=filter, history=history, exclude_self=exclude_self))
    result = tkg_jax.evaluate_scores(tkg_jax.load(data, **given(reading)), scores, candidates=candidates, **protocol)
    (print_json if as_json else print_evaluation)(result.to_dict())
