"""What every experiment shares: its budget flags, runs that are trained once, and scores that are measured once."""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from report import Report, origin

import tkg_jax
from tkg_jax._util.errors import require
from tkg_jax._util.files import writing_whole
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.scheduling import checked_runs, train_on_all_hosts
from tkg_jax.runs.trainers import trainer_for

Figures = dict[str, float]


def make_parser(description: str | None, data: list[str], models: list[str] | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=data, help=f"default: {' '.join(data)}")
    if models:
        parser.add_argument("--models", nargs="+", default=models, help=f"default: {' '.join(models)}")
    parser.add_argument("--changes", type=json.loads, default={}, help="to every run's settings, as JSON")
    parser.add_argument("--epochs", type=int, help="train at most this many; default: the full budget")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where runs, tables and figures are kept")
    return parser


class Experiment:
    """One script at work. Started again after a stop, it repeats nothing that was finished."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.arguments = parser.parse_args()
        self.report = Report(self.arguments.runs / f"{Path(parser.prog).stem}.md", parser.description or "")
        self.graphs: dict[str, tkg_jax.Graph] = {}
        tkg_jax.use_compilation_cache()

    def data_sets(self, **reading: Any) -> Iterator[str]:
        """Those that can be had. The report gives the reason for each of the others."""
        for data in self.arguments.data:
            try:
                self.graphs = {data: tkg_jax.load(data, **reading)}
            except (tkg_jax.TkgError, OSError) as error:
                self.report.table([data, "result"], [["every cell", f"not run: {error}"]])
            else:
                yield data

    def trained(self, data: str, model: str, *, label: str = "", **settings: Any) -> tkg_jax.Run:
        """Train one run on all devices, into a folder that is named after the label, or else after the settings."""
        out, settings = self._folder_and_settings(data, model, label, settings)
        return self._cited(tkg_jax.train(self.graphs[data], model, out=out, resume=True, **settings))

    def all_trained(self, data: str, model: str, changes: Iterable[dict[str, Any]]) -> list[tkg_jax.Run]:
        """Train a run for each set of changes, side by side as `train_many` does, into the folders of `trained`."""
        members = [self._folder_and_settings(data, model, "", settings) for settings in changes]
        runs = {run.path: run for run in train_on_all_hosts(checked_runs(self.graphs[data], model, dict(members)))}
        require(len(runs) == len(dict(members)), "A run has failed, so its table would be incomplete.")
        return [self._cited(runs[out]) for out, _ in members]

    def _folder_and_settings(
        self, data: str, model: str, label: str, settings: dict[str, Any]
    ) -> tuple[Path, dict[str, Any]]:
        arguments = self.arguments
        named = arguments.changes if label else settings | arguments.changes
        if arguments.epochs:
            named = named | {"epochs": arguments.epochs}
        parts = [Path(data).name, model, label, *(f"{key}={value}" for key, value in sorted(named.items()))]
        out, settings = arguments.runs.expanduser() / "-".join(filter(None, parts)), settings | named
        if RunFolder(out).is_started:
            # Spelling every setting out makes `train` refuse a run that was made under other defaults.
            settings = asdict(trainer_for(model).choose_settings(model, self.graphs[data], settings))
        return out, settings

    def _cited(self, run: tkg_jax.Run) -> tkg_jax.Run:
        self.report.cite(run, kept(run, "origin", origin))
        return run


def kept(run: tkg_jax.Run, name: str, measure: Callable[[], Any]) -> Any:
    """A result that stays in the run's folder until the run trains on. Ranking can take longer than training."""
    path, key = run.path / "measured.json", f"{name}, after epoch {len(run.log)}"
    results = json.loads(path.read_bytes()) if path.exists() else {}
    if key not in results:
        results[key] = measure()
        with writing_whole(path) as partial:
            partial.write_text(json.dumps(results, indent=1))
    return results[key]


def evaluated(run: tkg_jax.Run, **protocol: Any) -> dict[str, Any]:
    """What `tkg-jax evaluate --json` prints."""
    return kept(run, f"evaluate {sorted(protocol.items())}", lambda: tkg_jax.evaluate(run, **protocol).to_dict())


def mean_of(results: list[dict[str, Any]]) -> Figures:
    """Return the mean of each figure that is a number."""
    names = [name for name, value in results[0].items() if isinstance(value, float)]
    return {name: fmean(result[name] for result in results) for name in names}


def percent(metrics: Figures, names: tuple[str, ...] = ("mrr", "hits@1", "hits@3", "hits@10")) -> list[str]:
    return [f"{100 * metrics[name]:.2f}" for name in names]
