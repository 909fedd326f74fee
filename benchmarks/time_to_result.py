"""How long a user waits for a result: this checkout beside another, and beside PyTorch. It needs an idle machine.

    git worktree add ../before COMMIT
    python benchmarks/time_to_result.py ../before [--rows ROW ...]

The two checkouts take turns. Each result is saved as it comes, and the same command goes on where it stopped.
At the end it prints all that the file holds, as Markdown.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import Any

HERE = Path(__file__).resolve().parent
Results = dict[str, dict[str, dict[str, Any]]]
"""Figures by row, by case, and by who was measured: `other`, `this` or `PyTorch`."""

WHOLE = {
    "cygnet": ("cygnet", {}),
    "regcn": ("regcn", {}),
    "boxte": ("boxte", {}),
    "wasserstein": ("tcomplex", {"recipe": "wasserstein"}),
}
AGAINST_PYTORCH = {"cygnet": "icews14s", "tntcomplex": "icews14", "boxte": "icews14"}
ENTITIES = 10_000, 1_000_000
_WITHOUT_A_WIDTH = "tally", "tally-completion", "recurrency"
KEEP_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"}
"""Otherwise glibc returns each large array's pages to the system, and PyTorch pays for fresh ones in every step."""


class Checkout:
    """A copy of a checkout's package with its bytecode, as an installation has it."""

    def __init__(self, path: Path, copy: Path) -> None:
        self.path, self.copy = path.resolve(), copy
        shutil.copytree(path / "tkg_jax", copy / "tkg_jax", ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(copy, quiet=1)

    def python(self, *words: object, **variables: str) -> str:
        search = os.pathsep.join(filter(None, [str(self.copy), os.environ.get("PYTHONPATH")]))
        return _output([sys.executable, *words], self.copy, PYTHONPATH=search, **variables)

    def probe(self, name: str, variables: Mapping[str, str] = {}, **arguments: Any) -> Any:
        words = HERE / "probes.py", name, json.dumps(arguments)
        return json.loads(self.python(*words, JAX_ENABLE_COMPILATION_CACHE="false", **variables).splitlines()[-1])


def _output(command: Sequence[object], folder: Path, **variables: str) -> str:
    words = list(map(str, command))
    return subprocess.run(
        words, cwd=folder, env=os.environ | variables, check=True, capture_output=True, text=True
    ).stdout


def _empty_caches(folder: str) -> dict[str, str]:
    return {name: str(Path(folder, name)) for name in ("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR")}


class Session:
    """Measures the rows of the table, and keeps their results in a file."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self.has_failed, self._lock = arguments, scratch, False, threading.Lock()
        self.results: Results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
        paths = {"other": arguments.other, "this": HERE.parent}
        self.checkouts = {side: Checkout(path, scratch / side) for side, path in paths.items()}
        self.this = self.checkouts["this"]

    def once(self, row: str, case: str, side: str, measure: Callable[[], Any]) -> Any:
        """Return a cell's figure, and measure it if the file lacks it. A failure costs only its own cell."""
        with suppress(KeyError):
            return self.results[row][case][side]
        started = time.perf_counter()
        try:
            figure = measure()
        except subprocess.CalledProcessError as error:
            self.has_failed = True
            return print(f"{row}, {case}, {side} failed:\n{error.stderr[-2000:]}", file=sys.stderr)
        with self._lock:
            self.results.setdefault(row, {}).setdefault(case, {})[side] = figure
            partial_file = self.arguments.out.with_suffix(".partial")
            partial_file.write_text(json.dumps(self.results, indent=1))
            partial_file.replace(self.arguments.out)
        shown = len(figure) if row == "programs" else figure
        print(f"{row}, {case}, {side}: {shown} (after {time.perf_counter() - started:.0f} s)", file=sys.stderr)
        return figure

    def in_turn(self, row: str, case: str, probe: str, **arguments: Any) -> None:
        for side, checkout in self.checkouts.items():
            self.once(row, case, side, partial(checkout.probe, probe, **arguments))

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in (self.arguments.models or [name])]

    @cached_property
    def table(self) -> str:
        """The first facts of icews14 as a CSV file, which `train` splits as the model's task needs."""
        import pandas as pd

        import tkg_jax

        graph, path = tkg_jax.load("icews14"), self.scratch / "events.csv"
        facts = graph.facts[graph.facts[:, 3].argsort(kind="stable")][: self.arguments.facts]
        rows = [
            (graph.entities[s], graph.relations[r], graph.entities[o], graph.calendar.label(t)) for s, r, o, t in facts
        ]
        pd.DataFrame(rows, columns=["subject", "relation", "object", "time"]).to_csv(path, index=False)
        return str(path)

    def whole(self) -> None:
        for case in self.chosen(WHOLE):
            for side, checkout in self.checkouts.items():
                self.once("whole", case, side, partial(self._cold_and_warm, checkout, *WHOLE[case]))

    def _cold_and_warm(self, checkout: Checkout, model: str, settings: Mapping[str, Any]) -> dict[str, float]:
        changes = [f"--set={name}={value}" for name, value in {**settings, **self.arguments.settings}.items()]
        train, seconds = ["train", self.table, "--model", model, "--epochs", 3, *changes, "--out"], {}
        with tempfile.TemporaryDirectory() as folder:
            for cache in "cold", "warm":
                run, started = Path(folder, cache), time.perf_counter()
                for words in [*train, run], ["evaluate", run]:
                    checkout.python("-m", "tkg_jax", *words, **_empty_caches(folder))
                seconds[cache] = time.perf_counter() - started
        return seconds

    def programs(self) -> None:
        """Count for every model here, and in the other checkout for those of `whole`. Counts need no idle machine."""
        cases = {name: (name, {}) for name in self.this.probe("models")} | WHOLE
        cells = [
            (case, side) for case in self.chosen(cases) for side in self.checkouts if side == "this" or case in WHOLE
        ]
        table, quickly = self.table, {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        if version("jax").startswith("0.10."):  # Its older code generator takes half the time.
            quickly["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

        def count(case: str, side: str) -> None:
            model, settings = cases[case]
            settings = settings | {"epochs": 2} | ({} if model in _WITHOUT_A_WIDTH else {"dim": 12})
            probe = partial(self.checkouts[side].probe, "programs", quickly, data=table, model=model, settings=settings)
            self.once("programs", case, side, probe)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            list(pool.map(lambda cell: count(*cell), cells))

    def step(self) -> None:
        for entities in ENTITIES:
            self.in_turn("step", str(entities), "wasserstein_step", entities=entities, steps=40)

    def host(self) -> None:
        settings = {"recipe": "wasserstein", "dim": 50, "epochs": 6} | self.arguments.settings
        self.in_turn("host", "icews14", "between_epochs", data="icews14", model="tcomplex", settings=settings)

    def yago(self) -> None:
        settings = self.arguments.settings
        self.in_turn("yago", "cygnet", "first_epoch", data="yago", model="cygnet", settings=settings, every=3)

    def pytorch(self) -> None:
        for model in self.chosen(AGAINST_PYTORCH):
            task = dict(data=AGAINST_PYTORCH[model], model=model, settings=self.arguments.settings)
            probe = partial(self.this.probe, "pytorch_curve", KEEP_PAGES, **task, seconds=self.arguments.seconds)
            if theirs := self.once("pytorch", model, "PyTorch", probe):
                goal = dict(seconds=theirs[-1][0], target=max(mrr for _, mrr in theirs))
                self.once("pytorch", model, "this", partial(self.this.probe, "our_curve", **task, **goal))

    def demo(self) -> None:
        for side, checkout in self.checkouts.items():
            self.once("demo", "fresh clone", side, partial(_time_demo, checkout.path))

    def mrr(self) -> None:
        settings = {"recipe": "wasserstein", "dim": 50} | self.arguments.settings
        self.in_turn("mrr", "icews14", "best_validation", data="icews14", model="tcomplex", settings=settings)


def _time_demo(repository: Path) -> float:
    """Time the README's first command in a clone of the last commit. Only uv's cache of downloads is warm."""
    with tempfile.TemporaryDirectory() as folder:
        _output(["git", "clone", "--quiet", repository, "clone"], Path(folder))
        started = time.perf_counter()
        command = [sys.executable, "run.py", "tkg-jax", "demo"]
        _output(command, Path(folder, "clone"), PYTHONPATH="", **_empty_caches(folder))
        return time.perf_counter() - started


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
        yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _pairs(results: Results, row: str, first: str = "other") -> dict[str, tuple[Any, Any]]:
    return {case: (of[first], of["this"]) for case, of in results.get(row, {}).items() if {first, "this"} <= set(of)}


def _whole_table(results: Results) -> Iterator[str]:
    pairs, caches = _pairs(results, "whole"), ("cold", "warm")
    if len(pairs) > 1:
        sides = zip(*pairs.values(), strict=True)
        pairs["geometric mean"] = tuple({c: geometric_mean(run[c] for run in runs) for c in caches} for runs in sides)
    rows = [
        [case, *(cell for c in caches for cell in (f"{old[c]:.1f} s", f"{new[c]:.1f} s", f"{old[c] / new[c]:.2f}"))]
        for case, (old, new) in pairs.items()
    ]
    return _table(
        ["", "empty cache: before", "now", "times as fast", "warm cache: before", "now", "times as fast"], rows
    )


def _parts_table(results: Results) -> Iterator[str]:
    steps = _pairs(results, "step")
    parts = [(f"a Wasserstein step at {int(case):,} entities", pair, 1e3, " ms") for case, pair in steps.items()]
    if len(steps) == len(ENTITIES):
        growth = tuple(large / small for small, large in zip(*(steps[str(size)] for size in ENTITIES), strict=True))
        parts.append(("the second over the first", growth, 1, ""))
    for row, label, scale, unit in (
        ("mrr", "the Wasserstein recipe's validation MRR on `icews14`", 100, ""),
        ("host", "the host's time between two completion epochs", 1e3, " ms"),
        ("yago", "CyGNet's epoch on every third snapshot of `yago`", 1, " s"),
        ("demo", "the README's demo, in a fresh clone", 1, " s"),
    ):
        parts += [(label, pair, scale, unit) for pair in _pairs(results, row).values()]
    rows = [[label, *(f"{scale * figure:,.1f}{unit}" for figure in pair)] for label, pair, scale, unit in parts]
    return _table(["", "before", "now"], rows)


def _programs_table(results: Results) -> Iterator[str]:
    counted = results.get("programs", {})
    rows = [[case, str(len(old)), str(len(new))] for case, (old, new) in _pairs(results, "programs").items()]
    others = {case: len(of["this"]) for case, of in counted.items() if set(of) == {"this"}}
    for count in sorted(set(others.values())):
        rows.append([", ".join(sorted(case for case in others if others[case] == count)), "", str(count)])
    return _table(["programs compiled to train and test", "before", "now"], rows)


def _pytorch_table(results: Results) -> Iterator[str]:
    rows = []
    for model, (theirs, ours) in _pairs(results, "pytorch", "PyTorch").items():
        seconds, target = max(theirs, key=lambda point: point[1])
        reached = next((seconds for seconds, mrr in ours if mrr >= target), None)
        short_of_it = f"not reached: {100 * ours[-1][1]:.1f} after {ours[-1][0]:.1f} s", ""
        outcome = (f"{reached:.1f} s", f"{seconds / reached:.2f}") if reached else short_of_it
        rows.append([f"{model} on `{AGAINST_PYTORCH[model]}`", f"{100 * target:.1f}", f"{seconds:.1f} s", *outcome])
    return _table(["", "PyTorch's best validation MRR", "PyTorch", "tkg-jax", "times as fast"], rows)


def as_markdown(results: Results) -> str:
    tables = _whole_table, _parts_table, _programs_table, _pytorch_table
    return "\n\n".join(text for table in tables for text in table(results))


def main(words: Sequence[str] | None = None) -> None:
    usual = ["whole", "step", "host", "yago", "pytorch", "programs"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--rows", nargs="*", choices=[*usual, "demo", "mrr"], default=usual, help="none: only print")
    parser.add_argument("--models", nargs="+", help="only these, in the rows that have several")
    parser.add_argument("--again", action="store_true", help="measure this checkout's cells in these rows anew")
    parser.add_argument("--facts", type=int, default=8_000, help="for whole runs and programs")
    parser.add_argument("--seconds", type=float, default=30, help="PyTorch trains until an epoch ends after so many")
    parser.add_argument("--settings", type=json.loads, default={}, help="as JSON, for a quick trial: '{\"dim\": 8}'")
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-result.json"))
    arguments = parser.parse_args(words)
    if not (arguments.other / "tkg_jax").is_dir():
        parser.error(f"{arguments.other} is no checkout of tkg-jax.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        session = Session(arguments, Path(scratch))
        machine = session.once("machine", "all", "this", partial(session.this.probe, "machine"))
        for row in arguments.rows:
            for case, figures in session.results.get(row, {}).items() if arguments.again else ():
                if row not in ("whole", "programs", "pytorch") or session.chosen([case]):
                    figures.pop("this", None)
            getattr(session, row)()
    print(machine, as_markdown(session.results), sep="\n\n")
    sys.exit(session.has_failed)


if __name__ == "__main__":
    main()
