"""The time and memory of what surrounds training: reading, answering, backtests, daily use, growth and refusals.

    python benchmarks/costs.py STUDY ...

The data is generated, and each figure has a process of its own. `refusals` needs Linux, and 4 GB of disk for a moment.
"""

import argparse
import gzip
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from workloads import in_own_process

import tkg_jax
from tkg_jax._util.compile_time import count_compilations
from tkg_jax._util.hardware import describe_machine
from tkg_jax.benchmark.instruments import peak_memory
from tkg_jax.data.generated import generate_facts, generate_graph
from tkg_jax.data.graph import MAX_FACTS, MAX_IDS, TIME, Facts
from tkg_jax.data.tables.sources import UNPACKED_BYTES
from tkg_jax.data.tables.text import MAX_CELL

CAP = 6_000_000_000
"""The limit on the address space during `refusals`, as `ulimit -v` sets it."""
BLOCK = 1_000_000
POINTS, INTERVALS = b"subject,relation,object,time\n", b"subject,relation,object,start,end\n"


@contextmanager
def measured(label: str) -> Iterator[None]:
    with peak_memory() as peak, count_compilations(all_threads=True) as compiled:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"| {label} | {wall:.1f} s | {cpu:.1f} s | {compiled.count} | {peak.bytes / 1e9:.2f} GB |", flush=True)


def as_table(facts: Facts, entity: str = "{}", relation: str = "{}") -> pd.DataFrame:
    def names(pattern: str, ids: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(ids, [pattern.format(i) for i in range(ids.max() + 1)])

    dates = (np.datetime64("2000") + np.arange(10_000, dtype="m8[D]")).astype(str)
    days = pd.Categorical.from_codes(facts[:, TIME], dates)
    columns = names(entity, facts[:, 0]), names(relation, facts[:, 1]), names(entity, facts[:, 2]), days
    return pd.DataFrame(dict(zip(("subject", "relation", "object", "time"), columns, strict=True)))


def tables(folder: Path) -> None:
    for rows in 500_000, 5_000_000:
        facts, path = generate_facts(rows, rows // 25, 250, 3_650), folder / "events.csv"
        as_table(facts, "Ministry of Trade (Region {})", "Express intent to cooperate {}").to_csv(path, index=False)
        in_own_process(_load, path, rows)


def _load(path: Path, rows: int) -> None:
    load = tkg_jax.load  # The name's first use imports the readers.
    with measured(f"loading {rows:,} rows, {path.stat().st_size / 1e6:.0f} MB"):
        load(path)


def queries(folder: Path) -> None:
    """Ask for both sides of 50,000 test facts by name, for the top ten, beside evaluating them."""
    graph = generate_graph(125_000, 2_000, 50, 250, held_out=0.4)
    facts = as_table(graph.test).astype(str)
    asked = pd.concat([facts.assign(object="?"), facts.assign(subject="?")], ignore_index=True)
    run = tkg_jax.train(graph, "cygnet", out=folder, epochs=1, dim=32, progress=False)
    for attempt in "first", "again":
        with measured(f"evaluating {len(asked):,} queries, {attempt}"):
            tkg_jax.evaluate(run, progress=False)
        with measured(f"predicting them, {attempt}"):
            tkg_jax.predict(run, asked)


def backtest(folder: Path) -> None:
    """Backtest a quarter and a year of facts like those of icews14s, beside ranking the year's."""
    graph = generate_graph(250 * 495, times=495)
    train, valid, test = np.split(graph.facts, np.searchsorted(graph.facts[:, TIME], [100, 130]))
    tkg_jax.train(replace(graph, train=train, valid=valid, test=test), out=folder, epochs=0, progress=False)
    for periods in None, 91, 365:
        in_own_process(_backtest_or_rank, folder, periods)


def _backtest_or_rank(folder: Path, periods: int | None) -> None:
    run = tkg_jax.open_run(folder)
    tkg_jax.predict(run, subject="0", relation="0")
    with measured(f"a backtest of {periods} periods" if periods else "ranking the facts of 365 periods"):
        if periods:
            until = run.graph.calendar.label(run.graph.test[0, TIME] + periods - 1)
            tkg_jax.backtest(run, until=until, progress=False).to_dict()
        else:
            tkg_jax.evaluate(run, progress=False).to_dict()


def daily(folder: Path) -> None:
    """Use a small run of Echo for a year, with one `observe` and one `predict` a day."""
    trained, quarter = 30, 91
    length = trained + 4 * quarter
    events = as_table(generate_facts(40 * length, 1_000, 10, length), "entity {}", "relation {}").astype(str)
    days = [of_day for _, of_day in events.groupby("time")]
    run = tkg_jax.train(days[:trained], "echo", out=folder, epochs=1, dim=8, progress=False)
    for first in range(trained, length, quarter):
        with measured(f"days {first + 1} to {first + quarter}"):
            for day in days[first : first + quarter]:
                tkg_jax.observe(run, day)
                tkg_jax.predict(run, subject=day["subject"].iloc[0], relation=day["relation"].iloc[0])


def growth(folder: Path) -> None:
    """Train Tally for an epoch and test it, from 100,000 facts on 400 days among 7,000 entities and 230 relations."""
    cases = {
        "2,000 facts, to warm Numba's cache": dict(facts=2_000, times=20),
        "100,000 facts": {},
        "ten times the days": dict(facts=1_000_000, times=4_000),
        "ten times the entities": dict(entities=70_000),
        "ten times the relations": dict(relations=2_300),
        "a time of its own for each fact": dict(times=100_000),
    }
    for number, (label, sizes) in enumerate(cases.items()):
        in_own_process(_train_and_test, label, folder / str(number), "tally", sizes, {"epochs": 1})


def large(folder: Path) -> None:
    """Train and test Tally at the size of tkgl-wikidata, and DistMult with sparse updates on a million entities."""
    sizes = dict(facts=9_856_203, entities=1_226_440, relations=596, times=2_025, held_out=0.006)
    in_own_process(_train_and_test, "Tally at tkgl-wikidata's size", folder / "tally", "tally", sizes, {})
    sizes = dict(facts=10_000_000, entities=1_000_000, relations=100, times=10_000, held_out=0)
    settings = dict(dim=100, sampler="uniform", negatives=8, batch_size=1024, both_sides=False, epochs=1)
    in_own_process(_train_and_test, "DistMult on a million entities", folder / "distmult", "distmult", sizes, settings)


def _train_and_test(label: str, folder: Path, model: str, sizes: dict[str, Any], settings: dict[str, Any]) -> None:
    graph = generate_graph(**sizes)
    with measured(f"{label}: training"):
        run = tkg_jax.train(graph, model, out=folder, progress=False, **settings)
    with measured(f"{label}: testing {len(graph.test):,} facts"):
        tkg_jax.evaluate(run, progress=False)


def refusals(folder: Path) -> None:
    """Give input just past each stated limit, under a cap on memory."""
    import resource  # Windows lacks it.

    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    _refuse_tables(folder)
    graph = generate_graph(facts=2_000, entities=1_200_000, relations=3_000, times=200, held_out=0.005)
    _refuse("a model's size", partial(tkg_jax.train, graph, "cygnet", out=folder / "cygnet"))
    with measured("fitting Recurrency to 1.2 million entities and 3,000 relations"):
        run = tkg_jax.train(graph, "recurrency", out=folder / "recurrency", progress=False)
    asked = pd.DataFrame({"subject": range(100), "relation": 0})
    _refuse("answers", partial(tkg_jax.predict, run, asked, top=len(graph.entities)))


def _refuse_tables(folder: Path) -> None:
    def past(limit: int, block: bytes) -> Iterator[bytes]:
        """Repeat a block that holds `BLOCK` of whatever is limited, until there is too much."""
        return repeat(block, limit // BLOCK + 1)

    def numbered(row: bytes, rows: int) -> Iterator[bytes]:
        return (row.replace(b"#", b"%d" % number) for number in range(rows))

    def refuse(limit: str, header: bytes, body: Iterable[bytes], name: str = "events.csv", **reading: str) -> None:
        with (folder / name).open("wb") as file:
            file.write(header)
            file.writelines(body)
        _refuse(limit, partial(tkg_jax.load, folder / name, **reading))
        (folder / name).unlink()

    refuse("entities", POINTS, numbered(b"a#,r,b#,1\n", MAX_IDS // 2 + 1))
    refuse("relations", POINTS, numbered(b"a,r#,b,1\n", MAX_IDS + 1))
    refuse("periods", POINTS, [b"a,r,b,2020-01-01 12:00\n", b"a,r,b,9999-01-01 12:00\n"], period="15min")
    refuse("rows", POINTS, past(MAX_FACTS, b"a,r,b,1\n" * BLOCK))
    refuse("a cell", POINTS + b'"', past(MAX_CELL, b"a,r,b,1\n" * (BLOCK // 8)))
    refuse("intervals", INTERVALS, numbered(b"a#,r,b,1900-01-01,2020-01-01\n", 2_000), period="day")
    refuse("an archive", b"", past(UNPACKED_BYTES, gzip.compress(bytes(BLOCK))), "events.csv.gz")


def _refuse(limit: str, work: Callable[[], object]) -> None:
    with measured(f"refusing {limit}"):
        try:
            work()
        except tkg_jax.TkgError as refusal:
            print(refusal, file=sys.stderr)
        else:
            raise SystemExit(f"The limit on {limit} was not enforced.")


def main() -> None:
    studies = {study.__name__: study for study in (tables, queries, backtest, daily, growth, large, refusals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=studies)
    names = parser.parse_args().studies
    print(in_own_process(describe_machine), end="\n\n")
    print("| | time | CPU time | programs compiled | peak memory |\n|---|---:|---:|---:|---:|", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(studies[name], Path(folder))


if __name__ == "__main__":
    main()
