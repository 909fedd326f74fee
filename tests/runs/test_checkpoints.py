import os
import shutil
import sys

import chex
import jax
import numpy as np
import pytest
import tensorstore

import tkg_jax
from tests.helpers import files_in
from tkg_jax._util.sharding import AXIS, Sharded
from tkg_jax.runs import checkpoints

ARRAYS = {"table": np.arange(6.0).reshape(2, 3), "count": np.array(7)}


def folder_names():
    rng = np.random.default_rng(0)
    letters = [*"[]*?\\{}%#:|<>\"'`$&;~=+@!() .\t\nzé中", os.fsdecode(b"\xff")]
    drawn = ["x" + "".join(rng.choice(letters, 6)) for _ in range(12)]
    return ["Project [2024]", "a\\b", "..\\up", "a.__lock", "a.orbax-checkpoint-tmp", "gs:", "a%20b", " ", *drawn]


@pytest.mark.parametrize("name", folder_names(), ids=ascii)
def test_arrays_are_saved_inside_a_folder_of_any_name(tmp_path, name):
    checkpoints.save(tmp_path / name / "params", ARRAYS)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    chex.assert_trees_all_equal(checkpoints.load(tmp_path / name / "params"), ARRAYS)
    moved = (tmp_path / name).rename(tmp_path / "plain")
    chex.assert_trees_all_equal(checkpoints.load(moved / "params"), ARRAYS)


@pytest.mark.parametrize("name", ["copy [old]", *folder_names()[-2:]], ids=ascii)
def test_a_run_resumes_and_opens_in_a_folder_of_any_name(cygnet_run, tmp_path, name):
    copy = shutil.copytree(cygnet_run.path, tmp_path / name)
    for epochs in 4, 5:
        resumed = tkg_jax.train(None, out=copy, resume=True, epochs=epochs, progress=False)
    best = max(entry["valid"]["mrr"] for entry in resumed.log)
    assert len(resumed.log) == 5 and tkg_jax.evaluate(copy, split="valid").metrics["mrr"] == best


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def test_sharded_tables_load_without_their_padding_and_a_changed_row_is_noticed(tmp_path, restless_threads):
    by_entity = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), AXIS), jax.P(AXIS))
    padded = {f"table{n}": np.arange(n, n + 24, dtype=np.float32).reshape(12, 2) for n in range(12)}
    tables = {name: Sharded(jax.device_put(rows, by_entity), 0, 9) for name, rows in padded.items()}
    checkpoints.save(path := tmp_path / "params", tables | {"count": np.array(7)})
    expected = {name: rows[:9] for name, rows in padded.items()} | {"count": np.array(7)}
    chex.assert_trees_all_equal(checkpoints.load(path), expected)
    store = {"driver": "ocdbt", "base": f"file://{path}/", "path": "sharded.tables.table3"}
    tensorstore.open({"driver": "zarr", "kvstore": store}).result()[8].write(7).result()
    with pytest.raises(tkg_jax.TkgError, match="checksum is wrong"):
        checkpoints.load(path)


def test_no_checkpoint_goes_before_its_successor_has_been_read_back(cygnet_run, tmp_path, monkeypatch):
    copy = shutil.copytree(cygnet_run.path, tmp_path / "copy")
    before, save = files_in(copy / "checkpoints"), checkpoints.ocp.Checkpointer.save

    def save_and_lose_a_file(checkpointer, path, *arguments, **keywords):
        save(checkpointer, path, *arguments, **keywords)
        (path / "manifest.ocdbt").unlink()

    monkeypatch.setattr(checkpoints.ocp.Checkpointer, "save", save_and_lose_a_file)
    with pytest.raises(OSError, match="cannot be read back"):
        tkg_jax.train(None, out=copy, resume=True, epochs=4, progress=False)
    assert files_in(copy / "checkpoints") == before and tkg_jax.open_run(copy).log == cygnet_run.log
