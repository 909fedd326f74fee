"""A comparison with its intervals and differences, as a table and as a picture."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from tkg_jax.studies.typesetting import TextTable, one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMALLEST_P = 0.001
_NAMING = "name", "data", "relation", "answer"
_ROWS_DRAWN, _ROW_INCHES, _LABEL_WIDTH = 40, 0.4, 60


def frame_of(
    groups: Sequence[Mapping[str, Any]], differences: Sequence[Mapping[str, Any]], by: str | None
) -> pd.DataFrame:
    rows = []
    for kind, entries in ("group", groups), ("difference", differences):
        for entry in entries:
            about = {"kind": kind, "name": entry["name"], "data": entry["data"]}
            if by:
                rows += [about | {by: part} | _figures(figures) for part, figures in entry[f"by_{by}"].items()]
                continue
            seed_low, seed_high = entry["seed_interval"] or (None, None)
            seeds = {"seeds": len(entry.get("mrr_by_seed", ())) or None, "seed_low": seed_low, "seed_high": seed_high}
            tests = {name: entry[name] for name in ("p", "adjusted_p") if name in entry}
            rows.append(about | _figures(entry) | seeds | tests)
    return pd.DataFrame(rows)


def _figures(entry: Mapping[str, Any]) -> dict[str, Any]:
    low, high = entry["interval"] or (None, None)
    hits = {name: value for name, value in entry.items() if name.startswith("hits@")}
    return {"queries": entry["queries"], "mrr": entry["mrr"], "low": low, "high": high} | hits


def table(frame: pd.DataFrame) -> TextTable:
    """Return the frame as a table for people, in percent."""
    naming = [name for name in _NAMING if name in frame]
    hits = [name for name in frame.columns if name.startswith("hits@")]
    has_seeds = "seeds" in frame
    header = ["", *naming[1:], "queries", "MRR", "95% interval"]
    if has_seeds:
        header += ["seeds", "over seeds"]
    if has_tests := "adjusted_p" in frame:
        header.append("adjusted p")
    header += [name.capitalize() for name in hits]
    rows = []
    for row in frame.to_dict("records"):
        sign = "+" if row["kind"] == "difference" else ""
        texts = [one_line(row[name]) for name in naming]
        texts += [f"{row['queries']:,}", _percent(row["mrr"], sign), _span(row["low"], row["high"], sign)]
        if has_seeds:
            texts.append("" if pd.isna(row["seeds"]) else f"{row['seeds']:.0f}")
            texts.append(_span(row["seed_low"], row["seed_high"], sign))
        if has_tests:
            texts.append(_p_value(row["adjusted_p"]))
        rows.append(texts + [_percent(row[name], "") for name in hits])
    return TextTable(header, rows, names=len(naming))


def _percent(value: float, sign: str) -> str:
    return "" if pd.isna(value) else f"{100 * value:{sign}.2f}"


def _p_value(p: float) -> str:
    if pd.isna(p):
        return ""
    return f"< {_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def _span(low: float, high: float, sign: str) -> str:
    return "" if pd.isna(low) else f"{_percent(low, sign)} to {_percent(high, sign)}"


def plot(frame: pd.DataFrame) -> "Figure":
    """Draw a panel for the groups and one for their differences, each with the rows that have the most queries."""
    from matplotlib.figure import Figure  # It is slow to import, and most comparisons are not drawn.

    from tkg_jax._util.fonts import font_families, shortened, wrapped

    frame = frame.assign(label=frame.filter(_NAMING).map(shortened).agg(": ".join, axis=1))
    panels = [rows.nlargest(_ROWS_DRAWN, "queries") for _, rows in frame.groupby("kind", sort=False)]
    heights = [len(rows) + 2 for rows in panels]
    figure = Figure((9, _ROW_INCHES * sum(heights)), layout="constrained")
    for (axes,), rows in zip(figure.subplots(len(panels), squeeze=False, height_ratios=heights), panels, strict=True):
        mrr, low, high = (100 * rows[name].to_numpy(float) for name in ("mrr", "low", "high"))
        places = range(len(rows))
        axes.hlines(places, low, high)
        axes.plot(mrr, places, "o")
        axes.set_yticks(places, [wrapped(label, _LABEL_WIDTH) for label in rows["label"]], family=font_families())
        is_difference = rows["kind"].iloc[0] == "difference"
        measure = "difference in MRR" if is_difference else "MRR"
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{measure}, with its 95% interval")
        if is_difference:
            axes.axvline(0, color="grey", linestyle=":")
    return figure
