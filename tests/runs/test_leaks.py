from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import graph_of, random_facts
from tkg_jax.data import Calendar
from tkg_jax.data.calendar import IntervalCalendar
from tkg_jax.runs.leaks import find_leak, seen_in
from tkg_jax.tasks import Completion

FACTS = np.unique(random_facts(0, count=120, entities=30), axis=0)
OLD = graph_of(FACTS, entities=30)
"""It trains on 1 to 8 January 2020, validates on the 9th and 10th, and tests on the 11th and 12th."""
OTHER = graph_of(random_facts(1, entities=30), entities=30)
BOTH = "valid", "test"


def leak(old, new, held_out=BOTH, holds_out=True):
    return find_leak([seen_in(Completion("transe", old, holds_out))], new, held_out)


def shuffled(facts, seed, calendar=OLD.calendar):
    train, valid, test = np.split(np.random.default_rng(seed).permutation(facts), [len(facts) - 20, len(facts) - 10])
    return replace(OLD, train=train, valid=valid, test=test, calendar=calendar)


@pytest.mark.parametrize(
    ("calendar", "leaks"),
    [
        (Calendar("2020-01-03", "day"), False),  # Validation begins on the 11th.
        (Calendar("2020-01-02", "day"), True),  # On the 10th, which chose the old run's epoch.
        (Calendar("2019-01-01", "day"), True),  # The weights know all of its future.
        (Calendar("2020-01-10T16:00", "minute", 60), False),
        (Calendar("2020-01-10T15:00", "minute", 60), True),
        (Calendar("2019-06", "month"), False),
        (Calendar("2019-05", "month"), True),
        (Calendar("1000", "step"), True),
    ],
)
def test_weights_must_end_before_validation_begins_under_any_calendar(calendar, leaks):
    assert bool(leak(OLD, replace(OTHER, calendar=calendar))) == leaks


def test_a_long_period_has_been_seen_to_its_end():
    monthly = replace(OLD, calendar=Calendar("2019-04", "month"))
    assert "up to 2020-01-31" in leak(monthly, replace(OTHER, calendar=Calendar("2020-01-20", "day")))


def test_only_the_splits_that_are_scored_count():
    assert leak(OLD, OTHER) and not leak(OLD, OTHER, ["test"]) and leak(OLD, OTHER, ["test"], holds_out=False)
    assert not leak(OLD, OLD) and leak(OLD, OLD, holds_out=False) and not leak(OLD, OLD, [], holds_out=False)
    assert "ends at 2019-01-12" in leak(OLD, replace(OTHER, calendar=Calendar("2019-01-01", "day")), [])


def test_step_numbers_count_only_if_they_follow_on_or_their_facts_agree():
    old = replace(OLD, calendar=Calendar())
    longer = graph_of(np.vstack([FACTS, FACTS + np.array([0, 0, 0, 12])]), entities=30, valid_from=18, test_from=21)
    assert not leak(old, replace(longer, calendar=Calendar()))
    assert not leak(old, replace(OTHER, calendar=Calendar("12")))
    assert "cannot be compared" in leak(old, replace(OTHER, calendar=Calendar("288", stride=24)))
    # The old file is the longer one's second half, numbered from 0.
    whole = graph_of(
        np.vstack([OTHER.facts, FACTS + np.array([0, 0, 0, 12])]), entities=30, valid_from=18, test_from=21
    )
    assert "cannot be compared" in leak(old, replace(whole, calendar=Calendar()))


@pytest.mark.parametrize("days", [1, 4])
def test_interleaved_splits_are_compared_fact_by_fact(days):
    old = shuffled(FACTS, 0)
    new = shuffled(FACTS // [1, 1, 1, days], 1, Calendar("2020-01-01", "day", days))
    seen = {(s, r, o, t // days) for s, r, o, t in np.vstack([old.train, old.valid])}
    assert f"have seen {sum(tuple(fact) in seen for fact in new.test)} test facts" in leak(old, new, ["test"])
    assert not leak(old, replace(new, calendar=Calendar("2020-01-13", "day", days)))
    assert not leak(old, replace(new, entities=[name.upper() for name in new.entities]))
    assert leak(old, replace(new, relations=("R0", "R1", "R2")))
    turned = {split: new.split(split)[:, [2, 1, 0, 3]] for split in ("train", "valid", "test")}
    pairs = {(frozenset([s, o]), t) for s, _, o, t in seen}
    twins = sum((frozenset([s, o]), t) in pairs for s, _, o, t in new.test)
    assert f"have seen {twins} test" in leak(old, replace(new, relations=("a", "b", "c"), **turned), ["test"])
    assert "so they may know" in leak(old, replace(new, calendar=Calendar()))


def test_the_old_test_facts_may_be_held_out_again():
    old = shuffled(FACTS, 0)
    assert not leak(old, replace(old, train=np.vstack([old.train, old.valid]), valid=old.test[:5], test=old.test[5:]))


def test_an_interval_covers_the_years_of_its_buckets():
    intervals = (("2001", "2015"), ("2001", "####")), ((1900, 2005), (2006, 2015), (2016, 3000)), ((0, 1), (0, -1))
    old = shuffled(FACTS * [1, 1, 1, 0], 0, IntervalCalendar(*intervals))
    assert leak(old, shuffled(FACTS, 1, Calendar("2015-12-01", "day")))
    assert not leak(old, shuffled(FACTS, 1, Calendar("2016-01-01", "day")))
