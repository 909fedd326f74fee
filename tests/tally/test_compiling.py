"""Each test runs one small compiled function in a new process, from a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tkg_jax

PROGRAM = "from tkg_jax.tally.index import decay; print(decay(2049, 1.0)[-1], decay.stats.cache_hits.total())"


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(Path(tkg_jax.__file__).parent, tmp_path / "tkg_jax", ignore=shutil.ignore_patterns("*.nb[ic]"))
    return tmp_path


def decay_and_cache_hits(folder, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment
    out = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, text=True)
    return [round(float(number), 3) for number in out.split()]


def test_the_cache_serves_until_an_imported_constant_changes(copy):
    assert [decay_and_cache_hits(copy) for _ in range(2)] == [[0.368, 0], [0.368, 1]]
    columns = copy / "tkg_jax" / "tally" / "columns.py"
    columns.write_text(columns.read_text().replace("128, 2048", "128, 1024.0"))
    assert decay_and_cache_hits(copy) == [0.135, 0]


def test_it_compiles_where_nothing_can_be_written(copy):
    # A file in a folder's place also stops the superuser, whom permissions do not.
    blocked = copy / "tkg_jax" / "tally" / "__pycache__"
    shutil.rmtree(blocked, ignore_errors=True)
    blocked.touch()
    assert decay_and_cache_hits(copy, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == [0.368, 0]
