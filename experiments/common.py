"""What every experiment shares: its budget flags, and runs that are trained once and then reused."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tkg_jax
from tkg_jax.training.methods import method_for
from tkg_jax.training.run_folder import RunFolder


def make_parser(description: str | None, data: list[str], models: list[str] | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=data, help=f"default: {' '.join(data)}")
    if models:
        parser.add_argument("--models", nargs="+", default=models, help=f"default: {' '.join(models)}")
    parser.add_argument("--changes", type=json.loads, default={}, help="to every run's settings, as JSON")
    parser.add_argument("--epochs", type=int, help="train at most this many; default: the full budget")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where runs and figures are kept")
    return parser


def trained(arguments: argparse.Namespace, data: str, model: str, *, label: str = "", **settings: Any) -> tkg_jax.Run:
    """Train into a folder named after the label, or else the settings. A stopped experiment goes on where it was."""
    tkg_jax.use_compilation_cache()
    named = arguments.changes if label else settings | arguments.changes
    if arguments.epochs:
        named = named | {"epochs": arguments.epochs}
    parts = [Path(data).name, model, label, *(f"{key}={value}" for key, value in sorted(named.items()))]
    out, graph, settings = arguments.runs / "-".join(filter(None, parts)), tkg_jax.load(data), settings | named
    if RunFolder(out).is_started:
        # Spelling every setting out makes `train` refuse a run that was made under other defaults.
        settings = asdict(method_for(model).choose_settings(model, graph, settings))
    return tkg_jax.train(graph, model, out=out, resume=True, **settings)


def percent(metrics: dict[str, float], names: tuple[str, ...] = ("mrr", "hits@1", "hits@3", "hits@10")) -> list[str]:
    return [f"{100 * metrics[name]:.2f}" for name in names]


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """As Markdown."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join("" if cell is None else str(cell) for cell in row) + " |")
    print(flush=True)
