"""Pictures of a run. Each function returns a Matplotlib figure, and opens no window."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tkg_jax._util.errors import counted, require
from tkg_jax._util.fonts import font_families, shortened, wrapped
from tkg_jax.answers.queries import QueryTexts, entity_ids, time_id, triple_ids
from tkg_jax.data.graph import OBJECT, RELATION, SPLITS, SUBJECT, TIME
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.loading import Data, load
from tkg_jax.data.time_points import TimePoints
from tkg_jax.events.pictures import label_times
from tkg_jax.predictor import HasEmbeddings, Predictor
from tkg_jax.runs.run import Run, RunOrPath, as_run

__all__ = ["activity", "entity_path", "evidence_timeline", "learning_curves"]

_BINS, _ROWS, _STOPS = 400, 15, 12
_SIZE, _LINE_INCHES = (9, 4.5), 0.2
_TITLE_WIDTH, _LABEL_WIDTH = 70, 36
"""The widths at which texts wrap, in letters, with room for names in capitals."""


def learning_curves(run: RunOrPath) -> Figure:
    """Draw the loss and the validation MRR by epoch, with the best epoch marked.

    Args:
        run: a run, or its folder.
    """
    run = as_run(run)
    figure = _figure(f"{run.model} on {shortened(run.graph.name)}")
    validated = [entry for entry in run.log if "valid" in entry]
    loss, mrr = figure.subplots(1, 2, sharex=True)
    loss.plot([entry["epoch"] for entry in run.log], [entry.get("loss", np.nan) for entry in run.log], marker=".")
    mrr.plot([entry["epoch"] for entry in validated], [100 * entry["valid"]["mrr"] for entry in validated], marker=".")
    for axes, name in (loss, "loss"), (mrr, "validation MRR"):
        axes.axvline(run.best_epoch, color="grey", linestyle=":")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def activity(data: Run | Data, **reading: Any) -> Figure:
    """Draw the number of facts over time, by split.

    Args:
        data: a run, or anything that `load` takes.
        reading: the keywords of `load`.
    """
    graph = data.graph if isinstance(data, Run) else load(data, **reading)
    points, parts = TimePoints(graph), [part for part in (*SPLITS, "observed") if len(getattr(graph, part))]
    width = -(-points.times // _BINS)
    times = [points.of_facts(getattr(graph, part))[:, TIME] for part in parts]
    figure = _figure(shortened(graph.name))
    axes = figure.subplots()
    axes.hist(times, (np.arange(0, points.times + width, width) - 0.5).tolist(), stacked=True, rwidth=1, label=parts)
    what = "facts" if points.askable.start == 0 else "starts and ends"
    axes.set_ylabel(f"{what} per {'period' if width == 1 else f'{width} periods'}")
    axes.legend()
    label_times(axes, graph, points.askable.start)
    return figure


def evidence_timeline(
    run: RunOrPath | Predictor,
    *,
    subject: Any,
    relation: Any = None,
    object: Any,
    time: Any = None,
    in_sample: bool = False,
) -> Figure:
    """Draw when the facts behind one forecast happened.

    Args:
        run: a forecaster's run, its folder or its predictor.
        subject: the forecast fact's subject, by name.
        relation: its relation. A graph with one relation needs none.
        object: its object.
        time: its date. By default, the next period.
        in_sample: accept a time that the run was fitted on. The title then says so.
    """
    predictor = _predictor_of(run)
    predictor.task.require_forecaster("has no evidence to show")
    graph = predictor.graph
    step = time_id(graph, time)
    fact = np.append(triple_ids(graph, subject, relation, object), graph.next_time if step == BLANK else step)
    marks = predictor.task.mark_in_sample(fact[TIME:], QueryTexts.of(time=time).refuse, allow=in_sample)
    support = predictor.explain(fact[None], "object", graph.num_times)[0].meetings
    triples = list(dict.fromkeys([tuple(fact[:TIME]), *map(tuple, support[:, :TIME])]))[:_ROWS]

    names = graph.labels[fact[SUBJECT]], graph.relations[fact[RELATION]], graph.labels[fact[OBJECT]]
    answer = "in-sample answer" if np.any(marks.get("in_sample")) else "answer"
    count = f"{counted(len(support), 'fact')} behind the {answer} for {graph.calendar.label(fact[TIME])}"
    figure = _figure(count, " → ".join(map(shortened, names)))
    # Every row is between the same two entities, so the title names them and an arrow says who acted.
    rows = [
        wrapped(f"{'→' if s == fact[SUBJECT] else '←'} {shortened(graph.relations[r])}", _LABEL_WIDTH)
        for s, r, _ in triples
    ]
    figure.set_figheight(_SIZE[1] + _LINE_INCHES * len(rows) * max(row.count("\n") for row in rows))
    axes = figure.subplots()
    for row, triple in enumerate(triples):
        times = support[(support[:, :TIME] == triple).all(axis=1), TIME]
        axes.scatter(times, np.full(len(times), row), marker="|", s=150, color="grey" if row else "C0")
    axes.axvline(fact[TIME], color="C1", linestyle=":")
    axes.set_yticks(range(len(triples)), rows, fontsize="small", family=font_families())
    axes.set_ylim(len(triples) - 0.5, -0.5)
    label_times(axes, graph, 0)
    return figure


def entity_path(run: RunOrPath | Predictor, *entities: Any) -> Figure:
    """Draw how entities' embeddings move through time, on their first two principal components.

    Args:
        run: a run, its folder or its predictor.
        entities: one or more names.
    """
    predictor = _predictor_of(run)
    model, graph, askable = predictor.model, predictor.graph, TimePoints(predictor.graph).askable
    require(entities, "A path follows an entity. Name one or more.")
    ids = entity_ids(graph, entities)
    times = np.unique(np.linspace(askable[0], askable[-1], _STOPS).round().astype(int)).tolist()
    predictor = HasEmbeddings.of(predictor)
    paths = np.stack([np.asarray(predictor.entity_vectors(time))[ids] for time in times], axis=1)
    require(np.ptp(paths, axis=1).any(), f"{model} keeps these embeddings fixed in time. Use echo or de-simple.")
    figure = _figure(f"{model}: entities through time")
    axes = figure.subplots()
    for path in principal_components(paths, 2):
        axes.plot(*path.T, marker="o")
        for stop in 0, -1:
            date = str(graph.calendar.label(times[stop]))
            axes.annotate(date, path[stop], (4, 4), textcoords="offset points", fontsize="small")
    # A label that began with an underscore would be left out.
    labels = [f" {wrapped(shortened(graph.labels[entity]), _LABEL_WIDTH)}" for entity in ids]
    figure.legend(axes.lines, labels, loc="outside right center", prop={"family": font_families(), "size": "small"})
    axes.set(xlabel="first principal component", ylabel="second principal component")
    return figure


def principal_components(vectors: Float[np.ndarray, "*n features"], count: int) -> Float[np.ndarray, "*n count"]:
    rows = vectors.reshape(-1, vectors.shape[-1])
    centred = np.pad(rows - rows.mean(axis=0), ((0, 0), (0, count)))
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]
    return (centred @ directions).reshape(*vectors.shape[:-1], count)


def _predictor_of(run: RunOrPath | Predictor) -> Predictor:
    return run if isinstance(run, Predictor) else as_run(run).predictor


def _figure(*title: str) -> Figure:
    figure = Figure(_SIZE, layout="constrained")
    figure.suptitle("\n".join(wrapped(line, _TITLE_WIDTH) for line in title), family=font_families())
    return figure
