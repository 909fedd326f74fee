"""The table that papers print: models by data sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tkg_jax._util.errors import counted
from tkg_jax.studies.typesetting import Bold, TextTable

METRICS = {"mrr": "MRR", "hits@1": "Hits@1", "hits@3": "Hits@3", "hits@10": "Hits@10"}
PROTOCOL_OPTIONS = {"exclude_self": "own entity filtered out", "rivals": "listed candidates"}
_SIGNIFICANT = 0.05
LEGEND = (
    "In percent: the mean over seeds ± their standard deviation. "
    f"† leads every other MRR of its column at p < {_SIGNIFICANT}, paired by query and with Holm's correction."
)

Entries = Sequence[Mapping[str, Any]]


def frame_of(data: Entries, groups: Entries, differences: Entries) -> pd.DataFrame:
    """Return a row for each group. `adjusted_p` is that of its difference from its data set's best."""
    adjusted = {(entry["data"], frozenset([entry["of"], entry["minus"]])): entry["adjusted_p"] for entry in differences}
    rows = []
    for data_set in data:
        members = [group for group in groups if group["data"] == data_set["name"]]
        best = max(members, key=lambda group: group["mrr"])
        conditions = {"protocol": in_words(data_set["protocol"]), "fingerprint": data_set["fingerprint"]}
        for group in members:
            row = {"name": group["name"], "data": group["data"], **conditions}
            row |= {"queries": group["queries"], "seeds": len(group["mrr_by_seed"])}
            for metric in METRICS:
                row |= {metric: group[metric], f"{metric}_deviation": group["deviation"][metric]}
            pair = group["data"], frozenset([group["name"], best["name"]])
            rows.append(row | {"best": group is best, "adjusted_p": adjusted.get(pair)})
    return pd.DataFrame(rows).astype(dict.fromkeys(["adjusted_p", *(f"{m}_deviation" for m in METRICS)], float))


def in_words(protocol: Mapping[str, Any]) -> str:
    parts = [f"{protocol['split']} split", f"{protocol['filter']} filter", f"{protocol['history'] or 'no'} history"]
    return ", ".join(parts + [words for option, words in PROTOCOL_OPTIONS.items() if protocol.get(option)])


def table(frame: pd.DataFrame, metrics: Sequence[str] = tuple(METRICS)) -> TextTable:
    """Return a row for each model, and the metrics under each data set. A model without a run there has empty cells."""
    rows = {name: [name] for name in frame["name"]}
    header, spans, notes = [""], [], []
    for data, members in frame.groupby("data", sort=False):
        spans.append(str(data))
        notes.append(_note(members))
        for metric in metrics:
            header.append(METRICS[metric])
            cells = _column(members, metric)
            for name, row in rows.items():
                row.append(cells.get(name, ""))
    return TextTable(header, list(rows.values()), names=1, spans=spans, notes=[*notes, LEGEND])


def _column(members: pd.DataFrame, metric: str) -> dict[str, str]:
    """Return each group's cell for a metric. All means that print like the highest are bold."""
    highest, others = f"{100 * members[metric].max():.2f}", members.loc[~members["best"], "adjusted_p"]
    has_clear_best = metric == "mrr" and len(others) > 0 and (others < _SIGNIFICANT).all()
    cells = {}
    for row in members.to_dict("records"):
        mean, deviation = f"{100 * row[metric]:.2f}", row[f"{metric}_deviation"]
        text = mean if pd.isna(deviation) else f"{mean} ± {100 * deviation:.2f}"
        if has_clear_best and row["best"]:
            text += "†"
        cells[row["name"]] = Bold(text) if mean == highest and len(members) > 1 else text
    return cells


def _note(members: pd.DataFrame) -> str:
    first, fewest, most = members.iloc[0], members["seeds"].min(), members["seeds"].max()
    seeds = counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    return f"Data {first['data']} ({first['fingerprint']}): {first['protocol']}, {seeds}."
