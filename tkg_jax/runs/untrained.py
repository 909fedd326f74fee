"""Runs that answer but are not trained here: an ensemble, and a scorer from a user's own loop."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import PyTree

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax._util.progress import Report
from tkg_jax._util.settings import CountOrZero, Settings
from tkg_jax.data.graph import Facts, Graph, Side
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.evaluation.scores import Scores
from tkg_jax.mixture import Mixture
from tkg_jax.predictor import Explanation, GivesProbabilities, Predictor
from tkg_jax.tasks import Completion, Task, task_of_all
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Figures, IsNewcomer, Trainer

ENSEMBLE = "ensemble"
NO_TRAINING = "An ensemble is not trained. Train its members, and mix them with `tkg-jax ensemble RUN RUN --out RUN`."


@dataclass(frozen=True, kw_only=True)
class UntrainedSettings(Settings):
    """The settings of a run whose only epoch is 0: its weights as they were given."""

    epochs: CountOrZero = 0


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings(UntrainedSettings):
    members: tuple[tuple[str, tuple[tuple[str, Any], ...]], ...] = ()
    """Each member's model, and its settings as pairs of a name and a value."""
    scales: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()


class EnsembleTrainer(Trainer[EnsembleSettings]):
    """Holds a trainer for each member. Its parameters are theirs, under the keys "0", "1" and so on."""

    task_type = Completion  # This task accepts any graph. The real one comes from the members.

    def __init__(self, model: str, graph: Graph, settings: EnsembleSettings) -> None:
        super().__init__(model, graph, settings)
        members = (self.member_trainer(name, graph, dict(own)) for name, own in settings.members)
        self._members = {str(number): member for number, member in enumerate(members)}
        self.task = task_of_all(model, [member.task for member in self._members.values()])
        self.newcomers = {key: member.newcomers for key, member in self._members.items()}

    @staticmethod
    @abstractmethod
    def member_trainer(model: str, graph: Graph, changes: Mapping[str, Any]) -> Trainer:
        """Return the trainer of any model, with these changes to its settings."""

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> EnsembleSettings:
        settings = EnsembleSettings().updated(**changes)
        require(0 < len(settings.members) == len(settings.scales) == len(settings.weights), NO_TRAINING)
        return settings

    def prepare(self) -> None:
        raise TkgError(NO_TRAINING)

    def init(self, params: PyTree = None) -> TrainState:
        return TrainState(params or {key: member.init().params for key, member in self._members.items()}, {})

    def shapes(self) -> TrainState:
        return TrainState({key: member.shapes().params for key, member in self._members.items()}, {})

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> Predictor:
        members = [member.predictor(params[key], is_newcomer) for key, member in self._members.items()]
        return Mixture(self.task, members, self.settings.scales, self.settings.weights)


class OwnScorer(NamedTuple):
    """The two functions that `register_predictor` was given."""

    make: Callable[[Graph, PyTree], Scorer]
    init: Callable[[Graph], PyTree]


class OwnTrainer(Trainer[UntrainedSettings]):
    """Validates and keeps the weights of a user's scorer. `register_predictor` makes a subclass for each."""

    first_epoch = 0
    own: ClassVar[OwnScorer]

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> UntrainedSettings:
        settings = UntrainedSettings().updated(**changes)
        require(not settings.epochs, f"{model} is trained by your own loop. Leave epochs out, and use `save_run`.")
        return settings

    def prepare(self) -> None:
        self.predictor(self.init().params)

    def init(self, params: PyTree = None) -> TrainState:
        return TrainState(jax.device_put(params or self.own.init(self.graph)), {})

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, Figures]:
        return state, {"devices": 1}

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> Predictor:
        return OwnPredictor(self.task, self.own.make(self.graph, params))


class OwnPredictor(GivesProbabilities):
    """A user's scorer, whose scores are taken for logits. It is tried on one query, so that a wrong one fails early."""

    def __init__(self, task: Task, scorer: Scorer) -> None:
        super().__init__(task)
        require(
            callable(scorer),
            f"The predictor {self.model} must return a function from queries to scores, not {type(scorer).__name__}.",
        )
        self._scorer, (subject, relation, _, time) = scorer, self.graph.valid[:1].T
        self.score(Queries("object", subject, relation, int(time[0]), int(time[0])))

    def score(self, queries: Queries) -> Any:
        scores, expected = self._scorer(queries), (len(queries.subject), len(self.graph.entities))
        require(
            (found := Scores.of(scores).shape) == expected,
            f"The scorer of {self.model} must return {expected}, a row per query and a column per entity, not {found}.",
        )
        return scores

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        warn_of([f"{self.model} is a scorer of your own, and has no evidence to show."])
        return [Explanation(facts[:0]) for _ in facts]


OWN_TRAINERS: dict[str, type[OwnTrainer]] = {}
