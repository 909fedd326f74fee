"""From a forecaster's conditional probabilities to the chance that an event happens, fitted on validation."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.files import writing_whole
from tkg_jax.data.graph import TIME
from tkg_jax.prediction.events.activity import among
from tkg_jax.prediction.events.outlook import Outlook
from tkg_jax.runs.run import Run

SAVED = "chances.json"
BUSY_QUERIES, ANSWERS = 192, 16
"""The candidates of a forecast: so many answers to each of so many of the busiest queries."""
_OTHER_QUERIES = 32
"""Of each of two kinds, drawn at random, so that the fit has seen quiet queries and unseen ones too."""
_CUTOFFS = 28
_GAPS, _LENGTHS = (0, 2, 7, 30), (1, 3, 7, 30)
"""In periods: how far after the history a range begins, and how long it is."""
_PARTS_OF_VALIDATION = 3
"""No gap or length is fitted that is longer than one of them."""
_NEWTON_STEPS, _SETTLED = 50, 1e-6
_INTERCEPT_PENALTY = 0.01
"""The other weights have a penalty of 1. This one only keeps the intercept finite where nothing has happened."""


class Span(NamedTuple):
    """A range of periods, counted from the end of the history."""

    gap: int
    length: int


NEXT = Span(0, 1)


@dataclass(frozen=True)
class Chances:
    """A logistic regression for each gap and length."""

    gaps: Int[np.ndarray, " gaps"]
    lengths: Int[np.ndarray, " lengths"]
    weights: Float[np.ndarray, "gaps lengths features+1"]

    def covers(self, span: Span) -> bool:
        return bool(span.gap <= self.gaps[-1] and span.length <= self.lengths[-1])

    def __call__(self, features: Float[np.ndarray, "facts features"], span: Span) -> Float[np.ndarray, " facts"]:
        """The chance of at least one occurrence in the span."""
        weights = _shares(span.length, self.lengths) @ np.tensordot(_shares(span.gap, self.gaps), self.weights, 1)
        chance = expit(features @ weights[:-1] + weights[-1])
        # A longer range than any that was fitted counts as several independent ones.
        return 1 - (1 - chance) ** max(span.length / self.lengths[-1], 1)

    def save(self, run_folder: Path) -> None:
        with writing_whole(run_folder / SAVED) as path:
            path.write_text(json.dumps({name: values.tolist() for name, values in vars(self).items()}))


def require_chances(run: Run) -> None:
    require(
        run.trainer.gives_log_probabilities,
        f"{run.model} cannot give the chance that an event happens. Train a forecaster that can, such as echo.",
    )


def chances_of(run: Run) -> Chances:
    """They are fitted once for each opened run."""
    require_chances(run)
    if "_chances" not in vars(run):
        vars(run)["_chances"] = _saved(run) if run.settings.train_on == "all" else _fitted(run)
    return vars(run)["_chances"]


def _saved(run: Run) -> Chances:
    try:
        return Chances(
            **{name: np.array(values) for name, values in json.loads((run.path / SAVED).read_bytes()).items()}
        )
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        raise TkgError(
            f"{run.path} has trained on all facts, and has no sound {SAVED}. "
            f"Make it with `tkg-jax finish RUN --out {run.path}`, from a run with a validation split."
        ) from None


def _fitted(run: Run) -> Chances:
    valid = run.graph.valid
    times, end = np.unique(valid[:, TIME]), int(valid[:, TIME].max()) + 1
    longest = max((end - times[0]) // _PARTS_OF_VALIDATION, 1)
    gaps = np.array([gap for gap in _GAPS if gap <= longest])
    lengths = np.array([length for length in _LENGTHS if length <= longest])
    # Quiet periods are among the cutoffs too, or every chance would assume that something happens.
    cutoffs = np.unique(np.linspace(times[0], end - 1, _CUTOFFS).round().astype(int)).tolist()
    examples = {cutoff: _examples(Outlook(run, cutoff)) for cutoff in cutoffs}

    def fit(gap: int, length: int) -> Float[np.ndarray, " features+1"]:
        features, happened = [], []
        for cutoff, (triples, own) in examples.items():
            first, stop = cutoff + gap, cutoff + gap + length
            if stop <= end:
                features.append(own)
                happened.append(among(triples, valid[(valid[:, TIME] >= first) & (valid[:, TIME] < stop)]))
        return logistic_regression(np.vstack(features), np.concatenate(happened))

    return Chances(gaps, lengths, np.array([[fit(gap, length) for length in lengths] for gap in gaps]))


def _examples(outlook: Outlook) -> tuple[Int[np.ndarray, "facts 3"], Float[np.ndarray, "facts features"]]:
    """They are chosen without a look at what happened, so the fit needs no correction."""
    rng, known = np.random.default_rng(outlook.cutoff), outlook.activity.busiest_queries()
    quiet = rng.choice(known, _OTHER_QUERIES)
    unseen = rng.integers([outlook.entities, outlook.relations], size=(_OTHER_QUERIES, 2))
    # Half of them have a busy subject.
    unseen[::2, 0] = rng.choice(known[:BUSY_QUERIES, 0], len(unseen[::2]))
    queries = np.unique(np.vstack([known[:BUSY_QUERIES], quiet, unseen]), axis=0)
    triples, log_probabilities = outlook.best_answers(queries, ANSWERS)
    return triples, outlook.features(triples, log_probabilities)


def logistic_regression(
    features: Float[np.ndarray, "examples features"], happened: Bool[np.ndarray, " examples"]
) -> Float[np.ndarray, " features+1"]:
    """The weights and then the intercept, under a ridge penalty, by Newton's method."""
    mean = features.mean(axis=0)
    centred = np.column_stack([features - mean, np.ones(len(features))])
    penalty = np.append(np.ones(len(mean)), _INTERCEPT_PENALTY)
    weights = np.zeros(len(penalty))
    for _ in range(_NEWTON_STEPS):
        chance = expit(centred @ weights)
        curvature = (centred.T * (chance * (1 - chance))) @ centred + np.diag(penalty)
        step = np.linalg.solve(curvature, centred.T @ (happened - chance) - penalty * weights)
        # Far from the optimum, a whole step can overshoot.
        weights += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < _SETTLED:
            break
    return np.append(weights[:-1], weights[-1] - weights[:-1] @ mean)


def _shares(value: int, fitted: Int[np.ndarray, " fitted"]) -> Float[np.ndarray, " fitted"]:
    """Of the two nearest fits, on a logarithmic scale."""
    return np.array([np.interp(np.log1p(value), np.log1p(fitted), one) for one in np.eye(len(fitted))])
