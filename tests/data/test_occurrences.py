"""Counts and weights, against sums that pandas makes of the rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import frame_of
from tkg_jax import TkgError
from tkg_jax._util.reading import Reading
from tkg_jax.data.growth import with_events, with_observed_in_splits
from tkg_jax.data.tables.events import read_events
from tkg_jax.data.undo import Undo, arrays_of, undone

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")

FACT = ["subject", "relation", "object", "time"]
MONDAY = np.datetime64("2024-01-01")


def clashes(seed, first=0, last=69, rows=300):
    """Rows with weights in quarters, from the `first` to the `last` day."""
    rng = np.random.default_rng(seed)
    days = np.append([first, last], rng.integers(first, last + 1, rows - 2))
    ends = {end: rng.choice(list("abcd"), rows) for end in ("subject", "object")}
    return pd.DataFrame(ends).assign(
        relation="r", time=(MONDAY + days).astype(str), dead=rng.integers(9, size=rows) / 4
    )


def summed(rows, weight_column=None, mirror=False, period="week"):
    if mirror:
        others = rows[rows["subject"] != rows["object"]]
        rows = pd.concat([rows, others.rename(columns={"subject": "object", "object": "subject"})])
    start = pd.to_datetime(rows["time"]).dt.to_period(period[0].upper()).dt.start_time.dt.strftime("%Y-%m-%d")
    return rows.assign(time=start.to_numpy(), n=rows.get(weight_column, 1)).groupby(FACT)["n"].sum().to_dict()


def counts_in(graph):
    counts = dict(zip(frame_of(graph).itertuples(index=False, name=None), graph.counts.tolist(), strict=True))
    assert len(counts) == len(graph.facts)
    return counts


def observed(graph, *tables, replacing=False, **options):
    reading = Reading.of({name: value for name, value in graph.reading.items() if name != "period"} | options)
    return with_events(graph, read_events(tables, reading, graph), replacing)


OPTIONS = [{}, {"weight_column": "dead"}, {"weight_column": "dead", "mirror": True}, {"period": "day"}]


@pytest.mark.parametrize("split", ["time", "random"])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_fact_is_kept_once_with_its_count(options, split):
    rows, reading = clashes(0), {"period": "week", "split": split} | options
    graph = tkg_jax.load(rows, **reading)
    assert counts_in(graph) == summed(rows, **options)
    assert counts_in(tkg_jax.load(graph, split="random", test_share=0.3)) == counts_in(graph)
    thirds = rows.assign(dead=rows["dead"] / 3)
    assert tkg_jax.load(thirds[::-1], **reading).fingerprint == tkg_jax.load(thirds, **reading).fingerprint


def test_only_counts_other_than_one_change_the_fingerprint():
    rows = clashes(0)
    counted = tkg_jax.load(rows, period="week")
    once = rows[~rows.assign(time=(pd.to_datetime(rows["time"]) - MONDAY).dt.days // 7).duplicated(FACT)]
    plain = tkg_jax.load(once.assign(dead=1), period="week", weight_column="dead")
    assert plain.fingerprint == plain.facts_fingerprint == counted.facts_fingerprint != counted.fingerprint
    assert replace(counted, train=counted.train[::2]).counts[:5].tolist() == counted.counts[:10:2].tolist()


@pytest.mark.parametrize("weight", ["-1", "", "NA", "1,5", "inf", "nan", "1e999"])
def test_a_bad_weight_is_refused_with_its_line(tmp_path, weight):
    rows = clashes(0).astype(str)
    rows.loc[5, "dead"] = weight
    rows.to_csv(tmp_path / "e.csv", index=False)
    with pytest.raises(
        TkgError, match=f"e.csv, line 7: expected a weight.* found {repr(weight) if weight else 'a blank'}"
    ):
        tkg_jax.load(tmp_path / "e.csv", weight_column="dead")


def test_weights_need_their_column_and_points_in_time():
    with pytest.raises(TkgError, match=r"no weight column.*Did you mean dead"):
        tkg_jax.load(clashes(0), weight_column="deaad")
    with pytest.raises(TkgError, match="Weights are for facts at a point in time"):
        tkg_jax.load(clashes(0).rename(columns={"time": "start"}).assign(end=""), weight_column="dead")


@pytest.mark.parametrize("options", OPTIONS)
def test_files_add_up_where_they_continue_and_not_where_they_overlap(options):
    rows = clashes(1)
    day = (pd.to_datetime(rows["time"]) - MONDAY).dt.days
    graph = tkg_jax.load(rows[day <= 37], **{"period": "week"} | options)
    for first, last in (38, 39), (30, 45), (46, 69):
        graph, _ = observed(graph, rows[day.between(first, last)])
        assert counts_in(graph) == summed(rows[day <= last], **options)
    assert observed(graph, rows[day > 20])[0] is graph
    assert counts_in(with_observed_in_splits(graph)) == summed(rows, **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_tables_of_one_call_count_their_shared_dates_once(options):
    rows, reading = clashes(1), {"period": "week"} | options
    day = (pd.to_datetime(rows["time"]) - MONDAY).dt.days
    parts = [rows[day <= 37], rows[day.between(30, 45)], rows[day >= 45]]
    graph = tkg_jax.load(parts, **reading)
    assert counts_in(graph) == summed(rows, **options)
    assert graph.rows["dropped"] == tkg_jax.load(rows, **reading).rows["dropped"] | {
        "repeats a row of an earlier table": sum(map(len, parts)) - len(rows)
    }
    assert counts_in(tkg_jax.load(parts, overlap="add", **reading)) == summed(pd.concat(parts), **options)


def test_tables_of_one_call_that_may_add_or_repeat_are_refused_until_told():
    def count(*deliveries, **options):
        tables = [pd.DataFrame([("a", "r", name, "2024-04-01") for name in own], columns=FACT) for own in deliveries]
        return counts_in(tkg_jax.load([clashes(0), *tables], **options))["a", "r", "b", "2024-04-01"]

    assert count("bbb", "bbb") == count("bb", "bbbc") == count("bbbc", "bbb") == count("bbb", "c") == 3
    with pytest.raises(TkgError, match=r"row 1: an earlier table has a \| r \| b .*--overlap add.*--overlap repeat"):
        count("bbb", "cbb")
    assert [count("bbb", "cbb", overlap=overlap) for overlap in ("add", "repeat")] == [5, 3]


@pytest.mark.parametrize("options", OPTIONS)
def test_replacements_swap_exactly_their_dates_and_are_undone_in_turn(options):
    rows = clashes(2)
    graphs = [tkg_jax.load(rows, **{"period": "week"} | options)]
    for seed, stretches in enumerate([[(66, 80)], [(10, 16), (52, 60)], [(75, 75)], [(2, 78)]]):
        tables = [clashes(seed, first, last, 3 * (last - first) + 2) for first, last in stretches]
        before = summed(rows, **options)
        for table in tables:
            rows = pd.concat([rows[~rows["time"].between(table["time"].min(), table["time"].max())], table])
        graph, counts = observed(graphs[-1], *tables, replacing=True)
        after = summed(rows, **options)
        assert counts_in(graph) == after and graph.is_chronological
        assert (counts["removed_facts"], counts["new_facts"]) == (
            len(before.keys() - after),
            len(after.keys() - before),
        )
        assert counts["recounted_facts"] == sum(after.get(fact, count) != count for fact, count in before.items())
        assert observed(graph, *tables, replacing=True)[0] is graph
        graphs.append(graph)
    undos = list(map(Undo.between, graphs, graphs[1:]))
    for number, earlier in enumerate(graphs[:-1]):
        np.testing.assert_equal(arrays_of(undone(graph, undos[number:])), arrays_of(earlier))


def test_given_dates_widen_what_is_replaced():
    rows, table = clashes(3), clashes(4, 20, 22, 9)
    dates = dict(first_date="2024-01-18", last_date="2024-01")
    graph, counts = observed(tkg_jax.load(rows, period="week"), table, replacing=True, **dates)
    assert counts_in(graph) == summed(pd.concat([rows[~rows["time"].between("2024-01-18", "2024-01-31")], table]))
    assert counts["replaced"] == [["2024-01-18", "2024-01-31"]]


def test_steps_are_replaced_within_their_periods_too():
    rows = pd.DataFrame({"subject": "a", "relation": "r", "object": "b", "time": range(100, 160)})
    graph, counts = observed(tkg_jax.load(rows, period="10"), rows[rows["time"].isin([113, 118])], replacing=True)
    assert (graph.counts.tolist(), counts["replaced"]) == ([10, 6, 10, 10, 10, 10], [[113, 118]])


def test_a_correction_ends_an_open_interval():
    rows = pd.DataFrame({"subject": list("abc"), "relation": "r", "object": "d", "start": 0, "end": ["", "", 9]})
    graph, _ = observed(tkg_jax.load(rows), rows.assign(end=["", 4, 9]), replacing=True)
    graph, _ = observed(graph, rows[2:].assign(start=11, end=11))
    assert frame_of(graph).groupby("subject")["time"].agg(["max", "size"]).values.tolist() == [
        [11, 12],
        [4, 5],
        [11, 11],
    ]
