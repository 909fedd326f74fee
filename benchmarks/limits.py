"""Input just past each stated limit, under a cap on memory. It needs Linux, and 4 GB of disk for a moment.

python benchmarks/limits.py
"""

import gzip
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

import pandas as pd
from generated import generate_graph
from machine import peak_host_bytes

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax.data.graph import MAX_FACTS, MAX_IDS
from tkg_jax.data.tables.sources import UNPACKED_BYTES
from tkg_jax.data.tables.text import MAX_CELL

CAP = 6_000_000_000
"""Of the address space, as `ulimit -v` sets it."""
BLOCK = 1_000_000
POINTS, INTERVALS = b"subject,relation,object,time\n", b"subject,relation,object,start,end\n"


def past(limit: int, block: bytes) -> Iterator[bytes]:
    """For a block that holds `BLOCK` of whatever is limited."""
    return repeat(block, limit // BLOCK + 1)


def numbered(row: bytes, rows: int) -> Iterator[bytes]:
    return (row.replace(b"#", b"%d" % number) for number in range(rows))


def show_refusal(limit: str, work: Callable[[], object]) -> None:
    started = time.process_time()
    try:
        work()
    except tkg_jax.TkgError as refusal:
        print(f"{limit}: {time.process_time() - started:.1f} s of CPU. {refusal}", flush=True)
    else:
        raise SystemExit(f"{limit}: accepted")


def show_table(limit: str, path: Path, header: bytes, body: Iterable[bytes], **reading: str) -> None:
    with path.open("wb") as file:
        file.write(header)
        file.writelines(body)
    show_refusal(limit, partial(tkg_jax.load, path, **reading))
    path.unlink()


def show_tables(folder: Path) -> None:
    path = folder / "events.csv"
    show_table("entities", path, POINTS, numbered(b"a#,r,b#,1\n", MAX_IDS // 2 + 1))
    show_table("relations", path, POINTS, numbered(b"a,r#,b,1\n", MAX_IDS + 1))
    show_table("periods", path, POINTS, [b"a,r,b,2020-01-01 12:00\n", b"a,r,b,9999-01-01 12:00\n"], period="15min")
    show_table("rows", path, POINTS, past(MAX_FACTS, b"a,r,b,1\n" * BLOCK))
    show_table("cell", path, POINTS + b'"', past(MAX_CELL, b"a,r,b,1\n" * (BLOCK // 8)))
    show_table("intervals", path, INTERVALS, numbered(b"a#,r,b,1900-01-01,2020-01-01\n", 2_000), period="day")
    show_table("archive", folder / "events.csv.gz", b"", past(UNPACKED_BYTES, gzip.compress(bytes(BLOCK))))


def show_models(folder: Path) -> None:
    graph = generate_graph(facts=2_000, entities=1_200_000, relations=3_000, times=200, held_out=0.005)
    show_refusal("model", partial(tkg_jax.train, graph, "cygnet", out=folder / "cygnet"))
    started = time.process_time()
    run = tkg_jax.train(graph, "recurrency", out=folder / "recurrency", progress=False)
    print(f"Recurrency fits 1.2 million entities and 3,000 relations: {time.process_time() - started:.1f} s of CPU")
    queries = pd.DataFrame({"subject": range(100), "relation": 0})
    show_refusal("answers", partial(tkg_jax.predict, run, queries, top=len(graph.entities)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        show_tables(Path(folder))
        show_models(Path(folder))
    print(f"{peak_host_bytes() / 1e9:.2f} GB at the peak, under a cap of {CAP / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
