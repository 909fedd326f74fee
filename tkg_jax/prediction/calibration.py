"""From a forecaster's conditional probabilities to the probability that an event happens, fitted on the recent past."""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax._util.files import writing_whole
from tkg_jax.prediction.activity import Snapshots, among
from tkg_jax.prediction.candidates import FEATURES, Events
from tkg_jax.prediction.examples import KEPT, Examples
from tkg_jax.prediction.regression import Features, Weights, probabilities, rising_fit
from tkg_jax.prediction.schedule import Span
from tkg_jax.prediction.seasons import SEASONAL_FEATURES, Seasons
from tkg_jax.runs.folder import FORMAT
from tkg_jax.runs.migrate import migrate_fits
from tkg_jax.runs.run import Run

SAVED = "chances.json"
_WINDOW = 28
"""A fit reads the forecasts from so many cutoffs."""
_GAPS, _LENGTHS = np.array([0, 2, 7, 30]), np.array([1, 3, 7, 30])
"""In snapshots: how far after the history a range begins, and how long it is."""
_PARTS_OF_THE_RECORD = 3
"""No gap or length is fitted that is longer than one of them."""
_SEASONAL_SCALE = 4
"""Seasonal features are near 0 for most facts. At a scale of 1, the ridge penalty would flatten even a strict habit."""

Fits = Float[np.ndarray, "gaps lengths features+1"]


class Calibration:
    """A logistic regression for each gap and length, fitted on the latest snapshots before a forecast's cutoff.

    Snapshots go by their numbers. A finished run starts from the fits of the run that it was made from.
    """

    def __init__(self, run: Run) -> None:
        require_probabilities(run)
        self._run, self._history, self._seasons = run, run.cached(Snapshots), Seasons(run)
        self.examples = Examples(run)
        self._first_unlearned = self._history.count_before(run.task.last_fitted_time + 1)
        self._fit = lru_cache(maxsize=len(_GAPS) * len(_LENGTHS))(self._fit_before)
        self._labelled = lru_cache(maxsize=2 * KEPT)(self._label)

    def __call__(self, events: Events, cutoff: int, span: Span) -> Float[np.ndarray, " facts"]:
        """The probability of at least one occurrence in the span, if that has any fact."""
        periods = np.arange(span.first, span.last + 1)
        seasons = self._seasons.features(events.triples, self._history.count_before(cutoff), periods)
        probability = probabilities(_joined(events.features, seasons), self.fit(cutoff, span))
        # Beyond the fitted lengths, the parts of a range count as independent.
        return 1 - (1 - probability) ** (span.length / np.clip(span.length, 1, self.reach(cutoff)[1][-1]))

    def fit(self, cutoff: int, span: Span) -> Weights:
        """Interpolated between the nearest gaps and lengths."""
        past, (gaps, lengths) = self._history.count_before(cutoff), self.reach(cutoff)
        shares = np.outer(_shares(span.gap, gaps), _shares(span.length, lengths))
        return shares[shares > 0] @ np.array([self._fit(past, *nth) for nth in np.argwhere(shares > 0).tolist()])

    def reach(self, cutoff: int) -> tuple[Int[np.ndarray, " gaps"], Int[np.ndarray, " lengths"]]:
        """The gaps and the lengths that have fits."""
        if self._inherited is not None:
            return _GAPS[: self._inherited.shape[0]], _LENGTHS[: self._inherited.shape[1]]
        longest = max(len(self._record(self._history.count_before(cutoff))) // _PARTS_OF_THE_RECORD, 1)
        return _GAPS[longest >= _GAPS], _LENGTHS[longest >= _LENGTHS]

    def hand_on(self) -> Callable[[Path], None]:
        """Make all fits for the end of the history. Returns a function that saves them in a finished run's folder."""
        gaps, lengths = self.reach(self._run.graph.num_times)
        past = len(self._history.times)
        fits = [[self._fit(past, gap, length).tolist() for length in range(len(lengths))] for gap in range(len(gaps))]

        def save(run_folder: Path) -> None:
            with writing_whole(run_folder / SAVED) as path:
                path.write_text(
                    json.dumps(dict(gaps=gaps.tolist(), lengths=lengths.tolist(), weights=fits, format=FORMAT))
                )

        return save

    def _record(self, past: int) -> range:
        """The snapshots on which forecasts can be scored: if possible, those that the weights have not learned from.

        The latest is left out if there are others, as its period may have only begun.
        """
        unlearned = range(self._first_unlearned, past)
        return unlearned[:-1] or unlearned or range(1, past if self._inherited is None else 1)

    def _fit_before(self, past: int, nth_gap: int, nth_length: int) -> Weights:
        gap, length, record = int(_GAPS[nth_gap]), int(_LENGTHS[nth_length]), self._record(past)
        starts = range(record.start, record.stop - gap - length + 1)[-_WINDOW:]
        if self._inherited is None:
            require(starts, "The probabilities are fitted on two or more earlier periods. Ask for a later time.")
            return self._fit_on(starts, gap, length)
        inherited, own_share = self._inherited[nth_gap, nth_length], len(starts) / _WINDOW
        return inherited + own_share * (self._fit_on(starts, gap, length) - inherited) if starts else inherited

    def _fit_on(self, starts: range, gap: int, length: int) -> Weights:
        features, happened = zip(*(self._labelled(start, gap, length) for start in starts), strict=True)
        return rising_fit(np.vstack(features), np.concatenate(happened))

    def _label(self, start: int, gap: int, length: int) -> tuple[Features, Bool[np.ndarray, " examples"]]:
        (triples, features), times = self.examples[start], self._history.times[start + gap : start + gap + length]
        seasons = self._seasons.features(triples, start, times)
        return _joined(features, seasons), among(triples, self._history.between(times[0], times[-1]))

    @cached_property
    def _inherited(self) -> Fits | None:
        return _read_fits(self._run) if self._run.settings.train_on == "all" else None


def _joined(features: Features, seasons: Features) -> Features:
    return np.hstack([features, _SEASONAL_SCALE * seasons])


def require_probabilities(run: Run) -> None:
    require(
        run.forecasts and run.predictor.gives_log_probabilities,
        f"{run.model} cannot give the probability that an event happens. Train a forecaster that can, such as echo.",
    )


def _read_fits(run: Run) -> Fits | None:
    remedy = f"Make it with `tkg-jax finish RUN --out {run.path}`, from a run with a validation split."
    try:
        fields = json.loads((run.path / SAVED).read_bytes())
        fits = np.array(fields["weights"], float).reshape(len(fields["gaps"]), len(fields["lengths"]), -1)
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        raise TkgError(f"{run.path} has trained on all facts, and has no sound {SAVED}. {remedy}") from None
    if (migrated := migrate_fits(fields, fits, run.graph, FEATURES + SEASONAL_FEATURES)) is not None:
        return migrated
    refitted = f"{run.path / SAVED} is out of date, so the probabilities are fitted anew, on facts that trained the run"
    warn_of([f"{refitted}, and may be too high. {remedy}"])
    return None


def _shares(value: float, fitted: Int[np.ndarray, " fitted"]) -> Float[np.ndarray, " fitted"]:
    """Of the two nearest fits, on a logarithmic scale."""
    return np.array([np.interp(np.log1p(value), np.log1p(fitted), one) for one in np.eye(len(fitted))])
