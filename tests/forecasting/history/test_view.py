"""Views combine, a user can write one, and one that does not fit is named. Also the metrics of a loss."""

import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tkg_jax
from tests.forecasting.small import FACTS, NAMES, N, R, small, small_graph
from tkg_jax import TkgError
from tkg_jax.data import with_inverses
from tkg_jax.history import Answers, Asked, Episodes, Index, Rows, View, Views, Window
from tkg_jax.models import Forecaster, register

DIRECTED = with_inverses(FACTS, R)


def test_each_of_several_views_reads_what_it_would_alone():
    parts = dict(answers=Answers(N), recent=Window(2 * R, 2), own=Episodes(2 * R, 2))
    queries = np.array([0, 3, 3]), np.array([1, 0, 5]), 9, 8

    def read(view):
        index = view.index(DIRECTED, NAMES)
        located = index.queries(*queries)
        shape = index.needs(located)
        shape = shape._make(size + 2 for size in shape)
        padded = view.resize(located, shape)
        return jax.jit(lambda tables: (view.read_shared(tables, 8), view.read(tables, padded, shape)))(index.tables)

    past, asked = read(Views(**parts))
    for name, view in parts.items():
        chex.assert_trees_all_equal((getattr(past, name), getattr(asked, name)), read(view))
    chex.assert_trees_all_equal(Asked(*asked[:4]), asked.recent)


def test_several_views_share_the_queries_and_add_their_other_sizes():
    parts = dict(answers=Answers(N), own=Episodes(2 * R, 2))
    view = Views(**parts)
    index = view.index(DIRECTED, NAMES)
    answers, own = (part.index(DIRECTED, NAMES).capacity(64) for part in parts.values())
    room, located = index.capacity(100), index.queries(np.array([0, 3]), np.array([1, 0]), 9, 9)
    assert tuple(room) == (64, *answers[1:], *own[1:])
    assert view.costs(7) == (*parts["answers"].costs(7), *parts["own"].costs(7)[1:])
    holding = [
        view.holds(located, shape) for shape in (room, room._replace(answers_ones=1), room._replace(own_inner_edges=1))
    ]
    assert holding == [True, False, False]


def test_the_evidence_of_several_views_is_that_of_any():
    meetings = np.array([[0, 1, 2, 3], [0, 0, 2, 4], [0, 0, 2, 7]])
    view = Views(answers=Answers(N), recent=Window(2 * R, 1))
    assert view.evidence(np.array([0, 1, 2, 9]), meetings, np.array([3, 4, 7])).tolist() == [True, False, True]


class Bias(Forecaster):
    def setup(self):
        self.bias = self.param("bias", nn.initializers.zeros, self.entities)

    def view(self):
        return Own()

    def encode(self, past):
        return None

    def query(self, encoded, asked):
        return jnp.zeros((len(asked.subject), 1))

    def match(self, encoded, query, candidates):
        return query + self.bias[candidates]


@dataclass(frozen=True)
class Own(View):
    make: type = Index

    def index(self, facts, names):
        return self.make(facts)


class Extended(NamedTuple):
    subject: np.ndarray
    relation: np.ndarray
    time: int
    cutoff: int
    extra: np.ndarray


class LosesTheQueries(Index):
    def queries(self, *arguments):
        return Rows(1)


class HasALongVector(Index):
    def queries(self, *arguments):
        return Extended(*super().queries(*arguments), np.zeros(5))


class NeedsANumber(Index):
    def needs(self, located):
        return 2


class MisnamesAnAxis(Own):
    axis_of: ClassVar = {"extra": "extras"}


class CostsTooMuch(Own):
    def costs(self, answers):
        return answers, 1


class ReadsAnArray(Own):
    def read(self, tables, located, shape):
        return {"subject": located.subject}


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda: (Answers(N), Window(2 * R, 1)), "Wrong.view must be a View, not tuple. Give one such as"),
        (lambda: Views(a=Answers), "The view a of Wrong must be a View, not the class Answers."),
        (lambda: Views(time=Answers(N)), "A view cannot be named 'time'."),
        (lambda: Views(), "Views needs at least one view"),
        (lambda: Answers(R), "The view Answers of Wrong must have answers=9, not 4."),
        (lambda: Views(a=Window(R, 1)), "The view Window of Wrong must have relations=8, not 4."),
        (lambda: Window(2 * R, 0), "Window must have a length of at least 1, not 0."),
        (lambda: Own(np.array), "Own.index must return an Index, not an array of int32."),
        (lambda: Own(lambda facts: Index(["Elm"])), "The tables of Own must hold numbers, not str."),
        (lambda: Own(LosesTheQueries), "begins with (subject, relation, time, cutoff), not Rows(queries)."),
        (lambda: Own(NeedsANumber), "NeedsANumber.needs must return a named tuple that begins with (queries), not int"),
        (lambda: Own(HasALongVector), "extra of Own's queries must have a row for each of the 2 queries, not 5."),
        (lambda: MisnamesAnAxis(HasALongVector), "to one of Rows(queries), not from extra to extras."),
        (lambda: CostsTooMuch(), "CostsTooMuch.costs must return a number for each size of Rows(queries), not 2."),
        (lambda: ReadsAnArray(), "ReadsAnArray.read must return a named tuple with the fields subject and relation"),
    ],
)
def test_a_view_that_does_not_fit_is_named_before_anything_is_written(view, message, own_registry, tmp_path):
    register("own", type("Wrong", (Bias,), {"view": lambda self: view()}))
    with pytest.raises(TkgError, match=re.escape(message)):
        tkg_jax.train(small_graph(), "own", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Reporting(Bias):
    def loss(self, past, batch):
        return super().loss(past, batch), {"mean_answer": jnp.average(batch.answer, weights=batch.weight), "one": 1}


def test_a_metric_reaches_the_log_and_tensorboard_as_its_mean_over_the_facts(own_registry, tmp_path):
    register("own", Reporting)
    run = tkg_jax.train(small_graph(), "own", out=tmp_path, epochs=1, batch_size=7, tensorboard=True, progress=False)
    expected = run.graph.train[run.graph.train[:, 3] > 0][:, [0, 2]].mean()
    assert (run.log[0]["mean_answer"], run.log[0]["one"]) == pytest.approx((expected, 1))
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("mean_answer")
    assert event.tensor_proto.float_val == pytest.approx([expected])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"epoch": 1.0}, "Wrong.loss names a metric 'epoch'. Choose a string that is none of"),
        ({"each": np.ones(3)}, "The metric each of Wrong.loss must have shape (), not (3,)."),
        ([1.0], "Wrong.loss must return shape (), not ((), [()])."),
    ],
)
def test_a_metric_that_does_not_fit_is_named(metrics, message, own_registry):
    register("own", type("Wrong", (Bias,), {"loss": lambda self, past, batch: (self.bias.sum(), metrics)}))
    with pytest.raises(TkgError, match=re.escape(message)):
        small("own").shapes()
