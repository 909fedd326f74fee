"""How much busier than usual a fact and its parts have been at the same hour, weekday, day of the month and month."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import SUBJECT
from tkg_jax.events.activity import WHOLE, GroupedHistory, Triples

_MINUTES_IN_A_DAY = 24 * 60
_PARTS = WHOLE, (SUBJECT,)


class Cycle(NamedTuple):
    """A period after which habits may repeat, such as the week."""

    days: float
    rounds: int
    """How many of the latest rounds of the cycle are read."""
    phase: Callable[[np.ndarray], np.ndarray]
    """Gives the place in the cycle of each moment, which is a `datetime64`."""


def _since(unit: str, start: str) -> Callable[[np.ndarray], np.ndarray]:
    return lambda moments: moments.astype(f"datetime64[{unit}]") - moments.astype(f"datetime64[{start}]")


CYCLES = (
    Cycle(1, 14, _since("h", "D")),
    Cycle(7, 12, _since("D", "W")),
    Cycle(30.44, 6, _since("D", "M")),
    Cycle(365.25, 3, _since("M", "Y")),
)
SEASONAL_FEATURES = len(CYCLES) * (len(_PARTS) + 1)


class Seasons:
    """The seasonal features of events. Steps without dates are taken for days."""

    def __init__(self, history: GroupedHistory, calendar: Calendar) -> None:
        self._calendar = Calendar("1970-01-01", "day", 1) if calendar.unit == "step" else calendar
        self._history = history
        moments = self._calendar.moments(self._history.times)
        self._days, self._phases = _in_days(moments), [cycle.phase(moments) for cycle in CYCLES]

    def features(
        self, triples: Triples, snapshots: int, periods: Int[np.ndarray, " periods"]
    ) -> Float[np.ndarray, "facts cycles*3"]:
        """Return log((facts at the periods' phases + 1) / (their even share of all facts + 1)) for each cycle.

        It is counted for the whole fact, for its subject and for all facts, within the first `snapshots`. The latest
        half round is left out, or the current month would stand for its season.
        """
        history, moments = self._history, self._calendar.moments(periods)
        found = [(history.groups[part], history.groups[part].find(triples)) for part in _PARTS]
        features, today = np.zeros((len(CYCLES), len(_PARTS) + 1, len(triples))), _in_days(moments[0])
        for cycle, phases, own in zip(CYCLES, self._phases, features, strict=True):
            ages = np.array([cycle.rounds + 0.5, 0.5]) * cycle.days
            first, stop = np.searchsorted(self._days[:snapshots], today - ages)
            is_alike = np.isin(phases[first:stop], cycle.phase(moments))
            if is_alike.all() or not is_alike.any():
                continue
            rows, share = history.rows(first, stop), is_alike.mean()
            is_counted = is_alike[history.of_fact[rows] - first]
            counts = [(groups.count(rows, is_counted)[group], groups.count(rows)[group]) for groups, group in found]
            for column, (alike, in_all) in zip(own, [*counts, (is_counted.sum(), len(is_counted))], strict=True):
                column[:] = np.log((alike + 1) / (share * in_all + 1))
        return features.reshape(SEASONAL_FEATURES, len(triples)).T


def _in_days(moments: np.ndarray) -> np.ndarray:
    return moments.astype("datetime64[m]").astype(np.int64) / _MINUTES_IN_A_DAY
