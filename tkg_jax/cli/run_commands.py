"""The commands that use a trained run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tkg_jax
from tkg_jax._util.errors import TkgError, require_choice
from tkg_jax._util.reading import FEATURE_TABLES, FIXED_BY_A_RUN
from tkg_jax._util.text import printable
from tkg_jax.cli.options import AsJson, InSample, Relation, RunPath, Subject, Time, given, reads_tables
from tkg_jax.cli.output import PICTURE_SUFFIXES, deliver, print_json, require_new_file, write_figure, write_table

_OF_EVENTS = "start_column", "end_column", "mirror", "first_date", "last_date", "keep_one_sided", "weight_column"
_Entity = Annotated[str | None, Option(help="Only events with this subject or object.")]
_OnlyRelation = Annotated[str | None, Option(help="Only events with this relation.")]
_New = Annotated[bool, Option("--new", help="Only events that have never happened before.")]
_OfOneFact = Annotated[str | None, Option(help="With --relation and --object: only this one fact.")]
_EventsFile = Annotated[Path | None, Option(help="Write the events to this new CSV or Parquet file.")]


@reads_tables(without=FIXED_BY_A_RUN + FEATURE_TABLES + _OF_EVENTS)
def predict(
    run: RunPath,
    subject: Subject = None,
    relation: Relation = None,
    object: Subject = None,
    time: Time = None,
    queries: Annotated[Path | None, Option(help="A table of queries, each with a blank for its answer.")] = None,
    top: Annotated[int, Option(help="Answers per query.")] = 10,
    explain: Annotated[bool, Option("--explain", help="Show the facts behind each answer.")] = False,
    new: Annotated[bool, Option("--new", help="Leave out the answers that are known already.")] = False,
    candidate: Annotated[list[str] | None, Option(help="List only this entity. May be repeated.")] = None,
    candidates: Annotated[Path | None, Option(help="The same from a UTF-8 text file, with a name a line.")] = None,
    in_sample: InSample = False,
    out: Annotated[Path | None, Option(help="Write the answers to this new CSV or Parquet file.")] = None,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Ask by name for the part that you leave out: object, subject, relation (forecasters) or time (completion)."""
    from tkg_jax.cli.tables import print_answers, print_in_sample_note

    require_new_file(out)
    tkg_jax.use_compilation_cache()
    parts: dict[str, Any] = dict(subject=subject, relation=relation, object=object, time=time)
    names = [*(candidate or []), *_read_names(candidates)] if candidates else candidate or None
    options: dict[str, Any] = dict(top=top, explain=explain, new=new, candidates=names, in_sample=in_sample)
    answers = tkg_jax.predict(run, queries, **parts, **options, **given(reading))
    if "time" in answers.attrs:
        answers["time"] = answers.attrs["time"]
    deliver(answers, "answer", print_answers, out, as_json)
    if not as_json:
        print_in_sample_note(answers)


def _read_names(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise TkgError(f"{path} is no UTF-8 text. Save it as that, with a name a line.") from None


@reads_tables(without=FIXED_BY_A_RUN + FEATURE_TABLES + _OF_EVENTS)
def forecast(
    run: RunPath,
    time: Annotated[
        str | None, Option(help="A date after the history, or in its last period. Default: the next period.")
    ] = None,
    until: Annotated[str | None, Option(help="The last date of a range.")] = None,
    entity: _Entity = None,
    relation: _OnlyRelation = None,
    new: _New = False,
    top: Annotated[int, Option(help="How many events.")] = 10,
    subject: _OfOneFact = None,
    object: Subject = None,
    queries: Annotated[Path | None, Option(help="A table of whole facts, each to be given its probability.")] = None,
    explain: Annotated[bool, Option("--explain", help="Show the dated facts behind each event.")] = False,
    out: _EventsFile = None,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """List the likeliest events of a date or a range, each with the probability that it happens."""
    from tkg_jax.cli.tables import print_events

    require_new_file(out)
    tkg_jax.use_compilation_cache()
    fact = dict(subject=subject, relation=relation, object=object)
    events = tkg_jax.forecast(
        run, queries, time=time, until=until, entity=entity, new=new, top=top, explain=explain, **fact, **given(reading)
    )
    deliver(events, "event", print_events, out, as_json)


def backtest(
    run: RunPath,
    start: Annotated[
        str | None, Option("--from", help="The first period. Default: the first that the run did not learn from.")
    ] = None,
    until: Annotated[str | None, Option(help="The last period. Default: the last that is over.")] = None,
    entity: _Entity = None,
    relation: _OnlyRelation = None,
    new: _New = False,
    top: Annotated[int, Option(help="Events per period.")] = 10,
    subject: _OfOneFact = None,
    object: Subject = None,
    plot: Annotated[Path | None, Option(help="Draw the track record in this new PNG, SVG or PDF file.")] = None,
    out: _EventsFile = None,
    as_json: AsJson = False,
) -> None:
    """Forecast each past period from the facts before it, and score that against what happened."""
    from tkg_jax.cli.tables import print_backtest

    require_new_file(out)
    require_new_file(plot, PICTURE_SUFFIXES)
    tkg_jax.use_compilation_cache()
    fact: dict[str, Any] = dict(subject=subject, relation=relation, object=object)
    record = tkg_jax.backtest(run, start=start, until=until, entity=entity, new=new, top=top, **fact)
    if out:
        write_table(record.to_frame(), out)
    if plot:
        write_figure(record.plot(), plot)
    (print_json if as_json else print_backtest)(record.to_dict())


def surprises(
    run: RunPath,
    time: Annotated[str | None, Option(help="A past period. Default: the last that is over.")] = None,
    entity: _Entity = None,
    relation: _OnlyRelation = None,
    new: _New = False,
    top: Annotated[int, Option(help="How many events of each kind.")] = 10,
    out: _EventsFile = None,
    as_json: AsJson = False,
) -> None:
    """List a period's least expected events, and the expected ones that did not come."""
    from tkg_jax.cli.tables import print_surprises

    require_new_file(out)
    tkg_jax.use_compilation_cache()
    events = tkg_jax.surprises(run, time=time, entity=entity, relation=relation, new=new, top=top)
    deliver(events, "event", print_surprises, out, as_json)


def rules(
    run: RunPath,
    relation: Annotated[str | None, Option(help="Only the rules that predict this relation.")] = None,
    top: Annotated[int, Option(help="How many rules.")] = 20,
    out: Annotated[Path | None, Option(help="Write the rules to this new CSV or Parquet file.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the strongest rules of a Tally run, by name."""
    from tkg_jax.cli.tables import print_frame

    require_new_file(out)
    deliver(tkg_jax.rules(run, top=top, relation=relation), "rule", print_frame, out, as_json)


def finish(run: RunPath, out: Annotated[Path, Option(help="The new run's folder.")]) -> None:
    """Train a new run on all facts, with this run's settings and its best number of epochs."""
    tkg_jax.use_compilation_cache()
    final = tkg_jax.finish(run, out=out)
    print(printable(f"Trained {final.model} on all {len(final.graph.facts):,} facts, into {out}."))


def ensemble(
    runs: Annotated[list[Path], Argument(help="Two or more runs of one task, on the same data.")],
    out: Annotated[Path, Option(help="The new run's folder.")],
) -> None:
    """Mix runs into one that stands alone, with weights chosen on validation."""
    tkg_jax.use_compilation_cache()
    tkg_jax.ensemble(*runs, out=out)
    print(printable(f"Mixed {len(runs)} runs into {out}."))


@reads_tables(without=FIXED_BY_A_RUN)
def observe(
    run: RunPath,
    files: Annotated[list[str] | None, Argument(help="Tables of events.")] = None,
    through: Annotated[
        str | None, Option(help="The date up to which the run now has all events. It needs no file.")
    ] = None,
    force: Annotated[
        bool,
        Option("--force", help="Accept a far date, a replacement that removes much, or a partial repeat of a date."),
    ] = False,
    add: Annotated[bool, Option("--add", help="Count every row as a further event, even if the run has it.")] = False,
    undo: Annotated[bool, Option("--undo", help="Take back the last observe that changed the run.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Swap all facts in the dates that a file covers for the file's.")
    ] = False,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Add new events or features to a run, or correct its events, without training."""
    from tkg_jax.cli.tables import print_observed, print_undone

    how = dict(force=force, undo=undo, replace=replace, add=add)
    counts = tkg_jax.observe(run, files or None, through=through, **how, **given(reading))
    (print_json if as_json else print_undone if undo else print_observed)(counts)


def plot(
    picture: Annotated[str, Argument(help="learning, activity, evidence or path.")],
    run: RunPath,
    out: Annotated[Path, Option(help="A new PNG, SVG or PDF file.")],
    subject: Subject = None,
    relation: Relation = None,
    object: Subject = None,
    time: Time = None,
    in_sample: InSample = False,
    entity: Annotated[list[str] | None, Option(help="For a path: whose. May be repeated.")] = None,
) -> None:
    """Draw learning curves, activity over time, the evidence for an answer, or an entity's path through time."""
    from tkg_jax import plots

    pictures: dict[str, Any] = {
        "learning": plots.learning_curves,
        "activity": plots.activity,
        "evidence": lambda run: plots.evidence_timeline(
            run, subject=subject, relation=relation, object=object, time=time, in_sample=in_sample
        ),
        "path": lambda run: plots.entity_path(run, *entity or []),
    }
    require_choice("picture", picture, pictures)
    require_new_file(out, PICTURE_SUFFIXES)
    tkg_jax.use_compilation_cache()
    write_figure(pictures[picture](tkg_jax.open_run(run)), out)
    print(f"Wrote {out}.")


def export(
    run: RunPath,
    out: Annotated[Path, Option(help="A new CSV or Parquet file.")],
    relations: Annotated[bool, Option("--relations", help="Those of the relations, not the entities.")] = False,
    time: Annotated[str | None, Option(help="The date at which to see the entities. Default: the latest.")] = None,
) -> None:
    """Write the embeddings with their names."""
    require_new_file(out)
    vectors = tkg_jax.embeddings(run, "relations" if relations else "entities", time=time)
    write_table(vectors.reset_index(), out)
    print(f"Wrote {len(vectors):,} embeddings to {out}.")
