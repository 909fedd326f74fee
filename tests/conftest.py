import contextlib
import functools
import gc
import logging
import os
import re
from pathlib import Path
from unittest import mock

import jax
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, frame_of
from tkg_jax._util.plugins import REGISTERED
from tkg_jax.cli import main
from tkg_jax.completion.settings import BACKBONES, GENERATORS, LOSSES, SAMPLERS
from tkg_jax.data import sample_graph
from tkg_jax.models import FORECASTERS, SCORING_MODELS
from tkg_jax.runs.untrained import OWN_TRAINERS
from tkg_jax.tally.added import ADDED_COLUMNS
from tkg_jax.tally.network import SCORERS
from tkg_jax.training.optimizers import OPTIMIZERS, SCHEDULES


def pytest_configure():
    """The tests' time goes into tracing and compiling, so make those cheap."""
    # Each further part of a program is set up anew, and the other cores have their own tests.
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # The older code generator takes half the time. A later XLA would abort.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys([*os.environ.get("XLA_FLAGS", "").split(), *flags]))
    # Idle BLAS threads spin. The workers, and the processes that tests start, inherit this.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Every test of Tally then fails at an index out of bounds, which would otherwise corrupt memory.
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    # JAX's caches hold millions of objects, which each full collection would walk.
    gc.set_threshold(100_000, 10, 10_000)
    # glibc would hand freed memory back to the system, and then fault each page in again.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_TOP_PAD_=str(2**26))


def pytest_collection_modifyitems(items):
    """Run the scripts last. Two workers would else begin with Tally at the same time, and both compile its counting."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/experiments/"))


def pytest_sessionfinish():
    gc.freeze()  # Pytest and Python would each search all objects for garbage, only to end the process.


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, worker_id):
    """Keep tests, and the processes that they start, away from the user's data and caches."""
    root, base = tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()
    for_all_workers = (base if worker_id == "master" else base.parent) / "compiled"
    compiled = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(for_all_workers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root))
        patch.setenv("TKG_JAX_DATA", str(root / "data"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        # Tests spend their time compiling, and not running.
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
        patch.setenv("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
        jax.config.update("jax_include_full_tracebacks_in_locations", False)
        jax.config.update("jax_compilation_cache_dir", compiled)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Each compiled kernel maps memory, and XLA crashes once a process has Linux's limit of 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def graph():
    return sample_graph(days=20, facts_per_day=40)


@pytest.fixture(scope="session")
def cygnet_run(graph, tmp_path_factory):
    return tkg_jax.train(graph, "cygnet", out=tmp_path_factory.mktemp("run"), progress=False, **SMALL_CYGNET)


@pytest.fixture(scope="session")
def runs(graph, tmp_path_factory):
    """A small run of any model on the graph's table, trained on first use. Copy it before changing it."""
    small = {"echo": dict(dim=8, epochs=1), "cygnet": SMALL_CYGNET | {"predict_relations": True}, "recurrency": {}}

    @functools.cache
    def trained(model):
        settings = small.get(model, dict(dim=8, epochs=3))
        return tkg_jax.train(frame_of(graph), model, out=tmp_path_factory.mktemp(model), progress=False, **settings)

    return trained


@pytest.fixture
def own_registry():
    """What a test registers is removed afterwards."""
    tables = FORECASTERS, SCORING_MODELS, REGISTERED, LOSSES, OPTIMIZERS, SAMPLERS, BACKBONES, SCHEDULES
    tables += ADDED_COLUMNS, SCORERS, OWN_TRAINERS, GENERATORS
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.enter_context(mock.patch.dict(table))
        yield


@pytest.fixture
def command(capsys):
    """Runs `tkg-jax`, and returns its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def compilations(caplog):
    """A context that yields a list, and fills it with the names of the functions compiled inside."""

    @contextlib.contextmanager
    def record():
        names = []
        caplog.clear()
        with caplog.at_level(logging.WARNING), jax.log_compiles():
            yield names
        names += re.findall(r"Compiling jit\((\w+)\)", caplog.text)

    return record
