"""Asking a forecaster's run for the probabilities of events, and for its track record."""

from numbers import Integral
from typing import Any

import pandas as pd

from tkg_jax._util.errors import require
from tkg_jax._util.reading import flag
from tkg_jax.answers.queries import QueryTexts, time_id
from tkg_jax.data.tables.formats import TableData
from tkg_jax.events.backtesting import backtest_periods, backtest_split, surprises_of
from tkg_jax.events.listing import likeliest_events, probabilities_of_table, selection_of
from tkg_jax.events.track_record import Backtest, ForecastEvaluation
from tkg_jax.runs.run import RunOrPath, as_run, ready_to_answer

MAX_EVENTS = 10_000


def forecast(
    run: RunOrPath,
    queries: TableData | None = None,
    *,
    time: Any = None,
    until: Any = None,
    entity: Any = None,
    new: bool = False,
    top: int = 10,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    explain: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """Return the likeliest events after the run's history, each with the probability that it happens.

    Args:
        run: a forecaster's run, or its folder.
        queries: a table of whole facts, which are then scored in their order. A row without a time takes `time`.
        time: a date after those that the run has been observed through. By default, the next period. The history's
            last period is taken to have only begun, and is forecast for the events that it has not had yet.
        until: the last date of a range. The probability is then that of at least one occurrence.
        entity: only events with this subject or object.
        new: only events that have never happened.
        top: how many events.
        subject: with `relation` and `object`: the probability of this one fact.
        relation: only events with this relation. A graph with one relation needs none.
        object: see `subject`.
        explain: add the dated facts behind each event, as `predict` does.
        **reading: keywords of `load`, for the table.

    Returns:
        The columns `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has `time`, `until`, and in
        `so_far` the number of facts that the first period has had. For a table, the columns are `query`, the fact,
        `time` and `probability`.
    """
    _require_top(top)
    forecaster = as_run(run).event_forecaster
    first, last = time_id(forecaster.graph, time), time_id(forecaster.graph, until)
    if queries is not None:
        is_alone = not new and all(option is None for option in (entity, subject, relation, object))
        require(is_alone, "A table names its own facts. Leave --entity, --new, --subject, --relation and --object out.")
        return probabilities_of_table(forecaster, QueryTexts.read(queries, reading), first, last, explain)
    require(not reading, f"{', '.join(map(flag, reading))} is for a table of facts. Give --queries, or leave it out.")
    selection = selection_of(forecaster.graph, entity, relation, new, subject, object)
    return likeliest_events(forecaster, first, last, top, selection, explain)


def backtest(
    run: RunOrPath,
    *,
    start: Any = None,
    until: Any = None,
    top: int = 10,
    entity: Any = None,
    new: bool = False,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    progress: bool = True,
) -> Backtest:
    """Forecast each period after those that the run learned from, observed ones too, and see what came true.

    Each forecast is the one that `forecast` would have given with the facts before its period. The run stays as it is.

    Args:
        run: a forecaster's run, or its folder.
        start: the first period, as `--from`. By default, the first after validation.
        until: the last period. By default, the last that the run has been observed through.
        top: how many events the model and the frequency baseline each list for a period.
        entity: only events with this subject or object.
        new: only events that had never happened.
        subject: with `relation` and `object`: only this one fact.
        relation: only events with this relation.
        object: see `subject`.
        progress: show a bar on a terminal.

    Returns:
        The track record, with `to_dict()` for the figures, `to_frame()` for the events and `plot()` for a picture.
    """
    _require_top(top)
    forecaster = as_run(run).event_forecaster
    selection = selection_of(forecaster.graph, entity, relation, new, subject, object)
    first, last = time_id(forecaster.graph, start), time_id(forecaster.graph, until)
    return backtest_periods(forecaster, first, last, top, selection, progress)


def evaluate_forecasts(
    run: RunOrPath,
    *,
    split: str = "test",
    top: int = 10,
    in_sample: bool = False,
    progress: bool = True,
) -> ForecastEvaluation:
    """Backtest a held-out split's snapshots, without the events that were observed since.

    Periods without any fact are not scored, so both methods give their probabilities for a period that has facts.

    Args:
        run: a forecaster's run, or its folder.
        split: test or valid.
        top: how many events the model and the baseline each list for a snapshot.
        in_sample: accept the validation split, on which the best epoch was chosen. The result then says so.
        progress: show a bar on a terminal.

    Returns:
        The listed `events`, with `to_dict()` for the figures and `plot()` for the reliability plot.
    """
    _require_top(top)
    run = ready_to_answer(run).before_observing()
    run.task.require_held_out()
    require(
        in_sample or split != "valid",
        "The run's best epoch was chosen on the validation split, so these would be no forecasts of it. "
        "Use --split test, or add --in-sample.",
    )
    return backtest_split(run.event_forecaster, split, top, progress)


def surprises(
    run: RunOrPath, *, time: Any = None, top: int = 10, entity: Any = None, new: bool = False, relation: Any = None
) -> pd.DataFrame:
    """Return the least expected events of a past period, and the most expected ones that did not come.

    Args:
        run: a forecaster's run, or its folder.
        time: a period that `backtest` can score. By default, the last that the run has been observed through.
        top: how many events of each kind.
        entity: only events with this subject or object.
        new: only events that had never happened.
        relation: only events with this relation.

    Returns:
        The columns `happened`, `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has the `time`, and
        in `with_new_names` the number of its events that no forecast could list, as they brought a new name.
    """
    _require_top(top)
    forecaster = as_run(run).event_forecaster
    graph = forecaster.graph
    return surprises_of(forecaster, time_id(graph, time), top, selection_of(graph, entity, relation, new))


def _require_top(top: int) -> None:
    is_allowed = isinstance(top, Integral) and 1 <= top <= MAX_EVENTS
    require(is_allowed, f"--top must be from 1 to {MAX_EVENTS:,}, not {top!r}.")
