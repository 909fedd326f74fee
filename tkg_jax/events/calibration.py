"""Turning a forecaster's conditional probabilities into those of events, by a fit on the recent past."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import cast

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import require
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import TIME
from tkg_jax.data.occurrences import is_among
from tkg_jax.events.activity import GroupedHistory
from tkg_jax.events.candidates import FEATURES, DescribedEvents
from tkg_jax.events.examples import KEPT, CalibrationExamples
from tkg_jax.events.regression import Features, Weights, probabilities, rising_fit
from tkg_jax.events.schedule import Span
from tkg_jax.events.seasons import SEASONAL_FEATURES, Seasons
from tkg_jax.tasks import Task

ALL_FEATURES = FEATURES + SEASONAL_FEATURES
_WINDOW = 28
"""A fit reads the forecasts from so many cutoffs."""
GAPS, LENGTHS = np.array([0, 2, 7, 30]), np.array([1, 3, 7, 30])
"""How far after the history a range begins, and how long it is, in snapshots. Each pair of these has a fit."""
_PARTS_OF_THE_RECORD = 3
"""No gap or length is fitted that is longer than one in so many of the snapshots that can be scored."""
_SEASONAL_SCALE = 4
"""Seasonal features are near 0 for most facts. At a scale of 1, the ridge penalty would flatten even a strict habit."""

Fits = Float[np.ndarray, "gaps lengths features+1"]


class Calibration:
    """A logistic regression for each gap and length, fitted on the latest snapshots before a forecast's cutoff.

    A model that has trained on all facts has none to fit on. It starts from the fits that `inherit` returns, which
    were made before it did. Snapshots go by their numbers.
    """

    def __init__(
        self, task: Task, history: GroupedHistory, examples: CalibrationExamples, inherit: Callable[[], Fits | None]
    ) -> None:
        self._history, self._examples, self._inherited = history, examples, cache(inherit)
        self._seasons = Seasons(history, cast(Calendar, task.graph.calendar))
        self._first_unlearned = history.count_before(task.last_fitted_time + 1)
        self._fit = lru_cache(maxsize=len(GAPS) * len(LENGTHS))(self._fit_before)
        self._labelled = lru_cache(maxsize=2 * KEPT)(self._label)

    def __call__(self, events: DescribedEvents, cutoff: int, span: Span) -> Float[np.ndarray, " facts"]:
        """Return each event's probability of at least one occurrence in the span, if that has any fact."""
        periods = np.arange(span.first, span.last + 1)
        seasons = self._seasons.features(events.triples, self._history.count_before(cutoff), periods)
        probability = probabilities(_joined(events.features, seasons), self.fit(cutoff, span))
        # Beyond the fitted lengths, the parts of a range count as independent.
        return 1 - (1 - probability) ** (span.length / np.clip(span.length, 1, self.reach(cutoff)[1][-1]))

    def fit(self, cutoff: int, span: Span) -> Weights:
        """Return the regression's weights for a span, interpolated between the nearest gaps and lengths."""
        past, (gaps, lengths) = self._history.count_before(cutoff), self.reach(cutoff)
        shares = np.outer(_shares(span.gap, gaps), _shares(span.length, lengths))
        return shares[shares > 0] @ np.array([self._fit(past, *nth) for nth in np.argwhere(shares > 0).tolist()])

    def reach(self, cutoff: int) -> tuple[Int[np.ndarray, " gaps"], Int[np.ndarray, " lengths"]]:
        """Return the gaps and the lengths that have fits."""
        if (inherited := self._inherited()) is not None:
            return GAPS[: inherited.shape[0]], LENGTHS[: inherited.shape[1]]
        longest = max(len(self._record(self._history.count_before(cutoff))) // _PARTS_OF_THE_RECORD, 1)
        return GAPS[longest >= GAPS], LENGTHS[longest >= LENGTHS]

    def all_fits(self, cutoff: int) -> Fits:
        """Make the fits for every gap and length, for a model that is about to train on all facts."""
        past, (gaps, lengths) = self._history.count_before(cutoff), self.reach(cutoff)
        return np.array([[self._fit(past, gap, length) for length in range(len(lengths))] for gap in range(len(gaps))])

    def _record(self, past: int) -> range:
        """Return the snapshots to score forecasts on: if possible, those that the weights have not learned from.

        The latest is left out if there are others, as its period may have only begun.
        """
        unlearned = range(self._first_unlearned, past)
        return unlearned[:-1] or unlearned or range(1, past if self._inherited() is None else 1)

    def _fit_before(self, past: int, nth_gap: int, nth_length: int) -> Weights:
        gap, length, record = int(GAPS[nth_gap]), int(LENGTHS[nth_length]), self._record(past)
        starts = range(record.start, record.stop - gap - length + 1)[-_WINDOW:]
        if (fits := self._inherited()) is None:
            require(starts, "The probabilities are fitted on two or more earlier periods. Ask for a later time.")
            return self._fit_on(starts, gap, length)
        inherited, own_share = fits[nth_gap, nth_length], len(starts) / _WINDOW
        return inherited + own_share * (self._fit_on(starts, gap, length) - inherited) if starts else inherited

    def _fit_on(self, starts: range, gap: int, length: int) -> Weights:
        features, happened = zip(*(self._labelled(start, gap, length) for start in starts), strict=True)
        return rising_fit(np.vstack(features), np.concatenate(happened))

    def _label(self, start: int, gap: int, length: int) -> tuple[Features, Bool[np.ndarray, " examples"]]:
        (triples, features), times = self._examples[start], self._history.times[start + gap : start + gap + length]
        seasons = self._seasons.features(triples, start, times)
        happened = self._history.between(times[0], times[-1])[:, :TIME]
        return _joined(features, seasons), is_among(happened, triples)


def _joined(features: Features, seasons: Features) -> Features:
    return np.hstack([features, _SEASONAL_SCALE * seasons])


def _shares(value: float, fitted: Int[np.ndarray, " fitted"]) -> Float[np.ndarray, " fitted"]:
    """Return each fit's share in interpolating between the two nearest, on a logarithmic scale."""
    return np.array([np.interp(np.log1p(value), np.log1p(fitted), one) for one in np.eye(len(fitted))])
