"""Adding events and features to a run or correcting them, without training, and taking that back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, counted, require, warn_of
from tkg_jax._util.reading import FIXED_BY_A_RUN, SPLITTING, TEXT_LISTS, Reading, features_apart, flag
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.coverage import whole_periods
from tkg_jax.data.graph import MAX_TIMES, TIME, Graph
from tkg_jax.data.growth import account_of_undoing, differences, refuse_unclear_overlap, with_events, with_time_passed
from tkg_jax.data.loading import Data, as_list
from tkg_jax.data.occurrences import period_and_offset
from tkg_jax.data.outliers import first_far_gap
from tkg_jax.data.summary import describe_stretches, summarise_features
from tkg_jax.data.tables.columns import text_of
from tkg_jax.data.tables.events import read_events
from tkg_jax.data.tables.facts import TableFacts
from tkg_jax.data.tables.features import with_more_features
from tkg_jax.data.tables.periods import end_of
from tkg_jax.data.tables.times import moment_after
from tkg_jax.data.tables.warnings import warnings_about
from tkg_jax.data.undo import Undo, undone
from tkg_jax.runs.run import Run, RunOrPath, as_run, restore
from tkg_jax.training import devices
from tkg_jax.training.memory import shortage, state_bytes

_OF_ONE_FILE = "encoding", "sheet", "first_date", "last_date", "skip_bad_lines", "overlap"
_ALTERNATIVES = (
    ({"time_column"}, {"start_column", "end_column"}),
    ({"relation_column"}, {"implied_relation"}),
    ({"subject_kind_column"}, {"subject_kind"}),
    ({"object_kind_column"}, {"object_kind"}),
)
"""Options that rule each other out."""
_LARGE_LOSS = 1 / 3
"""A replacement that leaves its dates with fewer facts by more than this share is more likely a part of the data."""


def observe(
    run: RunOrPath,
    data: Data | None = None,
    *,
    through: Any = None,
    force: bool = False,
    undo: bool = False,
    replace: bool = False,
    add: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Add events or features to a run, all or nothing. What it already has is skipped. Returns the counts.

    Args:
        run: a run, or its folder.
        data: tables of events, as `load` takes them.
        through: the date up to which the run has now been given all events. Periods without any are then known to
            have been empty. It needs no `data`.
        force: accept a date far beyond the history, a replacement that removes much more than it adds, or rows that
            repeat a part of a date's events.
        undo: add nothing, and take back the last call that changed the run.
        replace: swap all facts in the dates that each table covers for the table's, and let features change.
        add: count every row as a further event, also where the run has its fact on its date.
        reading: the keywords of `load`. Columns, the date format and mirroring default to the run's own.
            `entity_features` and `relation_features` extend the run's tables, and need no events.
    """
    for name in set(reading) & set(FIXED_BY_A_RUN):
        raise TkgError(f"The run has its own periods and splits. Leave {flag(name)} out.")
    features, reading = features_apart(reading)
    require(
        undo == (data is None and through is None and not features) and not (undo and (replace or add)),
        "Give either tables of events, features or --through, or --undo alone to take the last ones back.",
    )
    require(not (add and replace), "Rows either add to a date's events or replace them. Give --add or --replace.")
    run = as_run(run)
    with run.folder.locked():
        run.reload()
        require(run.log, f"The run in {run.path} has not finished an epoch. Train it with --resume.")
        if undo:
            return _undo(run)
        graph, counts = run.graph, dict[str, Any]()
        if data is not None:
            graph, counts = _with_tables(graph, data, reading, force=force, replacing=replace, adding=add)
        if through is not None:
            with_rows, graph = graph, _observed_through(graph, run.graph, text_of(through), force)
            counts["new_facts"] = counts.get("new_facts", 0) + len(graph.facts) - len(with_rows.facts)
        graph = with_more_features(graph, features, replace)
        if graph is not run.graph:
            _save_if_it_can_answer(run, graph)
    if data is not None:
        run.task.warn_of_unread_facts()
    return counts | (_coverage(graph) if counts else {}) | summarise_features(graph)


def _calendar_of(graph: Graph) -> Calendar:
    if not graph.calendar.is_ordered:
        raise TkgError(f"{graph.name} is a benchmark of intervals, which takes no events. Train on a table.")
    return graph.calendar


def _coverage(graph: Graph) -> dict[str, Any]:
    calendar, whole = _calendar_of(graph), whole_periods(graph)
    last = calendar.label(graph.num_times - 1)
    return {"last": last, "through": end_of(whole - 1, calendar), "begun": last if whole < graph.num_times else None}


def _observed_through(graph: Graph, before: Graph, date: str, force: bool) -> Graph:
    """Record that all events up to a date are known. Only the latest facts' period may end later, having begun."""
    calendar = _calendar_of(graph)
    until = moment_after("through", date, calendar)
    period, last = period_and_offset(until - 1)[0], graph.num_times - 1
    require(
        period_and_offset(until)[0] >= last,
        f"The run has facts up to {calendar.label(last)}, long after --through {date}. Give a later date.",
    )
    require(
        until >= before.observed_until,
        f"The run has been observed beyond {date} already. Leave --through out, or take that back with --undo.",
    )
    require(period + 1 < MAX_TIMES, f"--through {date} is past the limit of {MAX_TIMES:,} periods. Correct it.")
    require(
        force or not first_far_gap(_known_times(graph, before), np.array([period]), calendar),
        f"--through {date} lies far beyond the history, which ends at {calendar.label(last)}, and would move every "
        f"forecast there. Correct it, or add --force if it is right.",
    )
    return with_time_passed(graph, until)


def _known_times(*graphs: Graph) -> Int[np.ndarray, " times"]:
    return np.concatenate([np.append(graph.facts[:, TIME], graph.next_time - 1) for graph in graphs])


def _with_tables(
    graph: Graph, data: Data, reading: Mapping[str, Any], *, force: bool, replacing: bool, adding: bool
) -> tuple[Graph, dict[str, Any]]:
    _calendar_of(graph)
    overlap = {"overlap": "add"} if adding else {"overlap": "repeat"} if force else {}
    events = read_events(as_list(data), _with_remembered({**overlap, **reading}, graph.reading), graph)
    if not force:
        _refuse_far_dates(events, graph)
    if not (force or replacing or adding):
        refuse_unclear_overlap(graph, events)
    warn_of(warnings_about(events, graph))  # Before anything is saved, for a caller who makes errors of warnings.
    changed, counts = with_events(graph, events, replacing, adding=adding)
    if replacing:
        require(counts["replaced"], "The table holds no complete fact, so it covers no dates. Check its rows.")
    if replacing and not force:
        _refuse_large_loss(counts)
    if replacing or counts["removed_facts"]:
        counts["changed_in"] = differences(graph, changed)
    return changed, counts


def _refuse_large_loss(counts: Mapping[str, Any]) -> None:
    removed, added = counts["removed_facts"], counts["new_facts"]
    before = removed + counts["known_facts"]
    require(
        removed - added <= _LARGE_LOSS * before,
        f"From {describe_stretches(counts['replaced'])}, the replacement would remove {removed:,} of "
        f"{counted(before, 'fact')} and add {added:,}. If the table is only a part, leave --replace out; if a date is "
        f"wrong, correct it; or add --force.",
    )


def _with_remembered(given: Mapping[str, Any], of_run: Mapping[str, Any]) -> Reading:
    forgotten = {*SPLITTING, *_OF_ONE_FILE}
    for some, others in _ALTERNATIVES:
        forgotten |= others if given.keys() & some else some if given.keys() & others else set()
    remembered = {name: value for name, value in of_run.items() if name not in forgotten}
    lists = {name: Reading.of(remembered).texts_of(name) + Reading.of(given).texts_of(name) for name in TEXT_LISTS}
    return Reading.of({**remembered, **given, **lists})


def _refuse_far_dates(events: TableFacts, graph: Graph) -> None:
    if gap := first_far_gap(_known_times(graph), events.spans[:, TIME:].ravel(), events.calendar):
        near, far = gap
        raise TkgError(
            f"{events.place_of(far)} lies far beyond the history, which ends at "
            f"{graph.calendar.label(graph.num_times - 1)}, and would move every forecast there. "
            f"Correct it, or drop it with --last-date={end_of(near, events.calendar)}, or add --force if it is right."
        )


def _save_if_it_can_answer(run: Run, grown: Graph) -> None:
    """Save the grown graph, unless the model cannot hold it. The run then stays as it was."""
    folder, trainer = run.folder, type(run.trainer)(run.model, grown, run.settings)
    if (needed := state_bytes(trainer)) >= devices.memory_bytes():
        raise TkgError(f"{shortage(trainer, needed)} Nothing was added. Check the new events' dates and names.")
    params = restore(folder, trainer, run.best_epoch, "params")
    trainer.predictor(params)  # It refuses a history that it cannot score.
    folder.replace_graph(grown, undoable=[*folder.read_undoable(), Undo.between(run.graph, grown)])
    run.reload(trainer, params)


def _undo(run: Run) -> dict[str, Any]:
    undoable = run.folder.read_undoable()
    require(
        undoable,
        f"{run.path} has no observe to undo. Events that training has taken up stay: train into a new folder instead.",
    )
    earlier = undone(run.graph, undoable[-1:])
    counts = account_of_undoing(run.graph, earlier)
    run.folder.replace_graph(earlier, undoable=undoable[:-1])
    run.reload()
    return counts
