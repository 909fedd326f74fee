"""A comparison as a table, as Markdown, as LaTeX and as a picture. In each, users' names stay text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from tkg_jax._util.fonts import font_families, shortened, wrapped
from tkg_jax._util.text import printable

_MORE_LATEX = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"})
"""Beyond what pandas escapes. At the start of a row, the last two would be arguments of the line break before it."""
_NAMING = "name", "relation", "answer"
_ROWS_DRAWN, _ROW_INCHES, _LABEL_WIDTH = 40, 0.4, 60


def frame_of(
    groups: Sequence[Mapping[str, Any]], differences: Sequence[Mapping[str, Any]], by: str | None
) -> pd.DataFrame:
    rows = []
    for kind, entries in ("group", groups), ("difference", differences):
        for entry in entries:
            about = {"kind": kind, "name": entry["name"]}
            if by:
                rows += [about | {by: part} | _figures(figures) for part, figures in entry[f"by_{by}"].items()]
                continue
            seed_low, seed_high = entry["seed_interval"] or (None, None)
            seeds = {"seeds": len(entry.get("mrr_by_seed", ())) or None, "seed_low": seed_low, "seed_high": seed_high}
            hits = {name: value for name, value in entry.items() if name.startswith("hits@")}
            rows.append(about | _figures(entry) | seeds | hits)
    return pd.DataFrame(rows)


def _figures(entry: Mapping[str, Any]) -> dict[str, Any]:
    low, high = entry["interval"] or (None, None)
    return {"queries": entry["queries"], "mrr": entry["mrr"], "low": low, "high": high}


def cells(frame: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """A header and rows for people, in percent."""
    naming = [name for name in _NAMING if name in frame]
    hits = [name for name in frame.columns if name.startswith("hits@")]
    has_seeds = "seeds" in frame
    header = ["", *naming[1:], "queries", "MRR", "95% interval"]
    if has_seeds:
        header += ["seeds", "over seeds"]
    header += [name.capitalize() for name in hits]
    rows = []
    for row in frame.to_dict("records"):
        sign = "+" if row["kind"] == "difference" else ""
        texts = [printable(" ".join(row[name].split())) for name in naming]
        texts += [f"{row['queries']:,}", _percent(row["mrr"], sign), _span(row["low"], row["high"], sign)]
        if has_seeds:
            texts += [
                "" if pd.isna(row["seeds"]) else f"{row['seeds']:.0f}",
                _span(row["seed_low"], row["seed_high"], sign),
            ]
        rows.append(texts + [_percent(row[name], "") for name in hits])
    return header, rows


def _percent(value: float, sign: str) -> str:
    return "" if pd.isna(value) else f"{100 * value:{sign}.2f}"


def _span(low: float, high: float, sign: str) -> str:
    return "" if pd.isna(low) else f"{_percent(low, sign)} to {_percent(high, sign)}"


def markdown(frame: pd.DataFrame) -> str:
    header, rows = cells(frame)
    rows = [[re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", cell) for cell in row] for row in rows]
    rule = ["---" if side == "l" else "---:" for side in _alignment(frame, header)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def latex(frame: pd.DataFrame) -> str:
    header, rows = cells(frame)
    alignment = _alignment(frame, header)
    table, names = pd.DataFrame(rows, columns=header), alignment.count("l")
    return (
        table.style.hide()
        .format_index(escape="latex", axis="columns")
        .format(lambda name: str(name).translate(_MORE_LATEX), table.columns[:names], escape="latex")
        .format(lambda figure: re.sub("[-+]", r"$\g<0>$", str(figure)), table.columns[names:])
        .to_latex(column_format=alignment, hrules=True)
    )


def _alignment(frame: pd.DataFrame, header: Sequence[str]) -> str:
    return ("l" * sum(name in frame for name in _NAMING)).ljust(len(header), "r")


def plot(frame: pd.DataFrame) -> Figure:
    """A panel for the groups and one for their differences, each with the rows that have the most queries."""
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
