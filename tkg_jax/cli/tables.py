"""Results as tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tkg_jax.data.catalogue import CATALOGUE


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(name, justify="right" if i else "left", overflow="fold") for i, name in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def print_summary(summary: Mapping[str, Any]) -> None:
    print("{name}: {entities:,} entities, {relations:,} relations, {facts:,} facts".format(**summary))
    print("{times:,} times, from {first} to {last}".format(**summary))
    columns = {split: _split_column(figures) for split, figures in summary["splits"].items()}
    print_table(["", *columns], ([row, *(c[row] for c in columns.values())] for row in columns["train"]))
    if summary["chronological"]:
        print("The splits follow each other in time: a set for forecasting.")
    else:
        print("The splits overlap in time: a set for completion.")
    for note, rows in summary["notes"].items():
        print(f"{rows:,} rows: {note}.")
    if benchmark := CATALOGUE.get(summary["name"]):
        print(f"Source: {benchmark.credit}.")


def _split_column(figures: Mapping[str, Any]) -> dict[str, object]:
    column = {
        "facts": f"{figures['facts']:,}",
        "first": figures["first"],
        "last": figures["last"],
        "entities unseen in training": f"{figures['unseen_entities']:,}",
        "facts with such an entity": f"{figures['facts_with_unseen_entities']:,}",
    }
    for side, shares in figures.get("repeated_answers", {}).items():
        column["facts seen at an earlier time"] = f"{shares['facts']:.1%}"
        column[f"{side} queries with a repeated answer"] = f"{shares['queries']:.1%}"
    return column


def print_evaluation(result: Mapping[str, Any]) -> None:
    protocol = result["protocol"]
    history = f"{protocol['history']} history, " if protocol["history"] else ""
    print(f"{protocol['split']} split, {protocol['filter']} filter, {history}data {result['fingerprint']}")
    groups = {"all": result, **result["by_side"], **{f"{k} answer": v for k, v in result["by_answer"].items()}}
    rows = (
        [
            name,
            f"{m['queries']:,}",
            *(f"{100 * m[k]:.2f}" for k in ("mrr", "hits@1", "hits@3", "hits@10")),
            f"{m['mr']:.1f}",
        ]
        for name, m in groups.items()
    )
    print_table(["", "queries", "MRR", "Hits@1", "Hits@3", "Hits@10", "MR"], rows)
