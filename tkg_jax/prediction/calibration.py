"""From a forecaster's conditional probabilities to the probability that an event happens, fitted on validation."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize
from scipy.special import expit

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax._util.files import writing_whole
from tkg_jax.data.graph import TIME
from tkg_jax.prediction.activity import Triples, among
from tkg_jax.prediction.candidates import Candidates
from tkg_jax.prediction.schedule import Span
from tkg_jax.runs.folder import FORMAT
from tkg_jax.runs.migrate import keeps_calibration
from tkg_jax.runs.run import Run

SAVED = "chances.json"
QUERIES, ANSWERS = 192, 16
"""The candidates of a forecast: so many answers to so many of the busiest queries, and of the most regular facts'."""
_OTHER_QUERIES = 32
"""Of each of two kinds, drawn at random, so that the fit has seen quiet queries and unseen ones too."""
_CUTOFFS = 28
_GAPS, _LENGTHS = (0, 2, 7, 30), (1, 3, 7, 30)
"""In snapshots: how far after the history a range begins, and how long it is."""
_PARTS_OF_VALIDATION = 3
"""No gap or length is fitted that is longer than one of them."""
_INTERCEPT_PENALTY = 0.01
"""The other weights have a penalty of 1. This one only keeps the intercept finite where nothing has happened."""


@dataclass(frozen=True)
class Calibration:
    """A logistic regression for each gap and length."""

    gaps: Int[np.ndarray, " gaps"]
    lengths: Int[np.ndarray, " lengths"]
    weights: Float[np.ndarray, "gaps lengths features+1"]

    def covers(self, span: Span) -> bool:
        return bool(round(span.gap) <= self.gaps[-1] and round(span.length) <= self.lengths[-1])

    def __call__(self, features: Float[np.ndarray, "facts features"], span: Span) -> Float[np.ndarray, " facts"]:
        """The probability of at least one occurrence in the span."""
        weights = _shares(span.length, self.lengths) @ np.tensordot(_shares(span.gap, self.gaps), self.weights, 1)
        probability = expit(features @ weights[:-1] + weights[-1])
        # A longer range than any that was fitted counts as several independent ones.
        return 1 - (1 - probability) ** max(span.length / self.lengths[-1], 1)

    def save(self, run_folder: Path) -> None:
        arrays = {name: values.tolist() for name, values in vars(self).items()}
        with writing_whole(run_folder / SAVED) as path:
            path.write_text(json.dumps(arrays | {"format": FORMAT}))


def require_probabilities(run: Run) -> None:
    require(
        run.forecasts and run.trainer.gives_log_probabilities,
        f"{run.model} cannot give the probability that an event happens. Train a forecaster that can, such as echo.",
    )


def calibration_of(run: Run) -> Calibration:
    """It is fitted once for each opened run."""
    require_probabilities(run)
    return run.cached(_saved if run.settings.train_on == "all" else _fitted)


def _saved(run: Run) -> Calibration:
    remedy = f"Make it with `tkg-jax finish RUN --out {run.path}`, from a run with a validation split."
    try:
        fields = json.loads((run.path / SAVED).read_bytes())
        is_current = fields.pop("format", None) == FORMAT
        calibration = Calibration(**{name: np.array(values) for name, values in fields.items()})
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        raise TkgError(f"{run.path} has trained on all facts, and has no sound {SAVED}. {remedy}") from None
    if is_current or keeps_calibration(run.graph):
        return calibration
    refitted = f"{run.path / SAVED} is out of date, so the probabilities are fitted anew, on facts that trained the run"
    warn_of([f"{refitted}, and may be too high. {remedy}"])
    return _fitted(run)


def _fitted(run: Run) -> Calibration:
    valid = run.graph.valid
    times, snapshot = np.unique(valid[:, TIME], return_inverse=True)
    longest = max(len(times) // _PARTS_OF_VALIDATION, 1)
    gaps = np.array([gap for gap in _GAPS if gap <= longest])
    lengths = np.array([length for length in _LENGTHS if length <= longest])
    starts = np.unique(np.linspace(0, len(times) - 1, _CUTOFFS).round().astype(int)).tolist()
    examples = {start: _examples(Candidates(run, int(times[start]))) for start in starts}

    def fit(gap: int, length: int) -> Float[np.ndarray, " features+1"]:
        features, happened = [], []
        for start, (triples, own) in examples.items():
            first, stop = start + gap, start + gap + length
            if stop <= len(times):
                features.append(own)
                happened.append(among(triples, valid[(snapshot >= first) & (snapshot < stop)]))
        return _rising_fit(np.vstack(features), np.concatenate(happened))

    return Calibration(gaps, lengths, np.array([[fit(gap, length) for length in lengths] for gap in gaps]))


def _examples(candidates: Candidates) -> tuple[Triples, Float[np.ndarray, "facts features"]]:
    """They are chosen without a look at what happened, so the fit needs no correction."""
    rng, likely = np.random.default_rng(candidates.cutoff), candidates.activity.likely_queries(QUERIES)
    quiet = rng.choice(candidates.activity.busiest_queries(), _OTHER_QUERIES)
    unseen = rng.integers([candidates.entities, candidates.relations], size=(_OTHER_QUERIES, 2))
    # Half of them have a busy subject.
    unseen[::2, 0] = rng.choice(likely[:, 0], len(unseen[::2]))
    triples, log_probabilities = candidates.best_answers(np.unique(np.vstack([likely, quiet, unseen]), axis=0), ANSWERS)
    return triples, candidates.features(triples, log_probabilities)


def _rising_fit(
    features: Float[np.ndarray, "examples features"], happened: Bool[np.ndarray, " examples"]
) -> Float[np.ndarray, " features+1"]:
    """The first feature, the model's log probability, gets no negative weight.

    It has no lower bound, so such a weight would make a certainty of whatever the model rules out.
    """
    weights = logistic_regression(features, happened)
    return weights if weights[0] >= 0 else np.append(0, logistic_regression(features[:, 1:], happened))


def logistic_regression(
    features: Float[np.ndarray, "examples features"], happened: Bool[np.ndarray, " examples"]
) -> Float[np.ndarray, " features+1"]:
    """The weights and then the intercept, under a ridge penalty."""
    mean = features.mean(axis=0)
    inputs = np.column_stack([features - mean, np.ones(len(features))])
    penalty = np.append(np.ones(len(mean)), _INTERCEPT_PENALTY)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        loss = np.sum(np.logaddexp(0, logits) - happened * logits) + penalty @ weights**2 / 2
        return loss, (expit(logits) - happened) @ inputs + penalty * weights

    def hessian(weights: np.ndarray) -> np.ndarray:
        probability = expit(inputs @ weights)
        return (inputs.T * (probability * (1 - probability))) @ inputs + np.diag(penalty)

    # The counts are nearly collinear, so a method without the Hessian takes hundreds of steps.
    weights = minimize(loss_and_gradient, np.zeros(len(penalty)), method="trust-exact", jac=True, hess=hessian).x
    return np.append(weights[:-1], weights[-1] - weights[:-1] @ mean)


def _shares(value: float, fitted: Int[np.ndarray, " fitted"]) -> Float[np.ndarray, " fitted"]:
    """Of the two nearest fits, on a logarithmic scale."""
    return np.array([np.interp(np.log1p(value), np.log1p(fitted), one) for one in np.eye(len(fitted))])
