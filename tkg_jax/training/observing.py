"""Adding events to a run, without training."""

import os
import warnings
from typing import Any

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.growth import with_events
from tkg_jax.data.loading import Data, as_list
from tkg_jax.data.tables.events import read_events
from tkg_jax.errors import TkgError, TkgWarning, require, warn_of
from tkg_jax.reading import FIXED_BY_A_RUN, SPLITTING, Reading, flag
from tkg_jax.training.run import Run, as_run

_OF_ONE_FILE = "encoding", "sheet", "first_date", "last_date"


def observe(run: Run | str | os.PathLike[str], data: Data, **reading: Any) -> dict[str, Any]:
    """Add tables of events to a run's history, all or nothing. Facts that it has are skipped. Returns the counts.

    The keywords are those of `load`. Columns, the date format and mirroring default to the run's own.
    """
    for name in set(reading) & set(FIXED_BY_A_RUN):
        raise TkgError(f"The run has its own periods and splits. Leave {flag(name)} out.")
    run = as_run(run)
    with run._folder.locked():
        run._reopen()
        graph, calendar = run.graph, run.graph.calendar
        require(run.log, f"The run in {run.path} has not finished an epoch. Train it with --resume.")
        if not isinstance(calendar, Calendar):
            raise TkgError(f"{graph.name} is a benchmark of intervals, which takes no events. Train on a table.")
        remembered = {name: value for name, value in graph.reading.items() if name not in SPLITTING + _OF_ONE_FILE}
        events = read_events(as_list(data), Reading.of(remembered | reading), graph)
        warn_of(events.doubts)
        grown, counts = with_events(graph, events)
        if counts["new_facts"]:
            # What the model cannot hold is refused now, while the run is as it was.
            type(run._method)(run.model, grown, run.settings).prepare_history()
            run._folder.replace_graph(grown)
            run._reopen()
    if not run.forecasts:
        message = f"{run.model} reads no history. It learns the new facts when training resumes with more --epochs."
        warnings.warn(message, TkgWarning, stacklevel=2)
    return counts
