"""What the pictures draw: each mark's place, and each label."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import tkg_jax
from tests.helpers import frame_of
from tkg_jax import plots
from tkg_jax._util.fonts import wrapped


def date_at(axes, time):
    return axes.xaxis.get_major_formatter()(time, 0)


def test_learning_curves(runs, monkeypatch):
    log = [{"epoch": 1, "loss": 3.0}, {"epoch": 2, "loss": 2.0, "valid": {"mrr": 0.5}}]
    log.append({"epoch": 3, "loss": 1.0, "valid": {"mrr": 0.25}})
    run = tkg_jax.open_run(runs("recurrency").path)
    monkeypatch.setattr(run, "log", [entry | {"fingerprint": ""} for entry in log])
    loss, mrr = plots.learning_curves(run).axes
    assert (loss.get_ylabel(), loss.lines[0].get_xydata().tolist()) == ("loss", [[1, 3], [2, 2], [3, 1]])
    assert (mrr.get_ylabel(), mrr.lines[0].get_xydata().tolist()) == ("validation MRR", [[2, 50], [3, 25]])
    assert loss.lines[1].get_xdata()[0] == mrr.lines[1].get_xdata()[0] == 2


def test_activity(graph):
    (axes,) = plots.activity(graph).axes
    splits = [text.get_text() for text in axes.get_legend().get_texts()]
    assert splits == ["train", "valid", "test"]
    for split, bars in zip(splits, axes.containers, strict=True):
        drawn = {date_at(axes, bar.get_center()[0]): bar.get_height() for bar in bars if bar.get_height()}
        assert drawn == frame_of(graph, graph.split(split))["time"].value_counts().to_dict()


def test_evidence_timeline(runs, graph):
    facts = frame_of(graph).query("time < '2024-01-20'")
    has_reply = facts.merge(facts, left_on=["subject", "object"], right_on=["object", "subject"], suffixes=("", "_2"))
    fact = has_reply.query("subject != object").iloc[0, :3].to_dict()
    figure = plots.evidence_timeline(runs("echo"), **fact, time="2024-01-20")
    (axes,) = figure.axes
    rows = [label.get_text() for label in axes.get_yticklabels()]
    drawn = [(rows[int(y)], date_at(axes, x)) for marks in axes.collections for x, y in marks.get_offsets()]
    arrows = {(fact["subject"], fact["object"]): "→", (fact["object"], fact["subject"]): "←"}
    expected = [(f"{arrows[s, o]} {r}", time) for s, r, o, time in facts.to_numpy() if (s, o) in arrows]
    assert sorted(drawn) == sorted(expected) and {row[0] for row in rows} == {"→", "←"}
    assert rows[0] == f"→ {fact['relation']}" and date_at(axes, axes.lines[0].get_xdata()[0]) == "2024-01-20"
    assert figure.get_suptitle() == f"{len(drawn)} facts behind the answer for 2024-01-20\n{' → '.join(fact.values())}"


def test_entity_path(runs):
    run, names = runs("echo"), ["Fern Bay", "Elm Bay"]
    figure = plots.entity_path(run, *names)
    (axes,), dates = figure.axes, [run.graph.calendar.label(time) for time in np.linspace(0, 19, 12).round()]
    vectors = np.stack([tkg_jax.embeddings(run, time=date).loc[names] for date in dates], axis=1).reshape(24, -1)
    left, sizes, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    expected, drawn = (left * sizes)[:, :2], np.vstack([line.get_xydata() for line in axes.lines])
    signs = np.where(np.sum(expected * drawn, axis=0) < 0, -1, 1)
    np.testing.assert_allclose(drawn, signs * expected, atol=1e-3 * sizes[0])
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == names
    assert [to_hex(line.get_color()) for line in figure.legends[0].get_lines()] == [
        to_hex(line.get_color()) for line in axes.lines
    ]
    assert [text.get_text() for text in axes.texts] == [dates[0], dates[-1]] * 2
    np.testing.assert_array_equal([text.xy for text in axes.texts], drawn[[0, 11, 12, 23]])
    with pytest.raises(tkg_jax.TkgError, match="fixed in time"):
        plots.entity_path(runs("distmult"), *names)


def test_names_are_drawn_literally():
    assert wrapped("$x^$ \x1b[2J", 80) == r"\$x^\$ \x1b[2J"
    assert wrapped("東京 大阪", 8) == "東京\n大阪"


def test_long_names_stay_inside_the_picture(tmp_path):
    names = [f"{kind} OF THE NORTHERN PROVINCES {'AND ISLANDS ' * 20} {kind}" for kind in "ABC"]
    times = pd.date_range("2020-01-01", periods=71, freq="6h")
    events = pd.DataFrame(dict(zip(["subject", "relation", "object", "time"], [*names, times], strict=True)))
    run = tkg_jax.train(events, "recurrency", out=tmp_path, reading={"period": "6h"}, progress=False)
    figure = plots.evidence_timeline(run, subject=names[0], object=names[2])
    figure.draw_without_rendering()
    assert figure.get_suptitle().startswith("71 facts")
    (axes,), page = figure.axes, figure.bbox
    dates = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
    assert len(dates) > 2 and not any(one.overlaps(other) for one, other in pairwise(dates))
    for text in *figure.texts, *axes.get_yticklabels():
        assert all(page.contains(*corner) for corner in text.get_window_extent().corners())
