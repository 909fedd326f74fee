import hashlib
import http.server
import re
import shutil
import threading
from dataclasses import replace
from functools import partial

import pytest

from tkg_jax import TkgError, load
from tkg_jax.data import CATALOGUE, Calendar
from tkg_jax.data.catalogue import Benchmark, _matches

FILES = {"train.txt": b"0\t0\t1\t0\n", "valid.txt": b"1\t0\t0\t24\n", "test.txt": b"0\t0\t1\t48\n"}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A catalogue entry `toy`, served from the folder that this returns."""
    (remote := tmp_path / "remote").mkdir()
    for name, content in FILES.items():
        (remote / name).write_bytes(content)
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=remote))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setitem(CATALOGUE, "toy", Benchmark("toy", "forecasting", "", url, checksums, Calendar("2018", "year")))
    monkeypatch.setenv("TKG_JAX_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield remote
    server.shutdown()
    server.server_close()


def test_downloads_once_with_progress(served, capsys):
    graph = load("toy")
    assert graph.calendar.label(graph.test[0, 3]) == "2020"
    assert "100%" in capsys.readouterr().err
    (served / "train.txt").unlink()
    assert load("TOY").fingerprint == graph.fingerprint


def test_a_bad_download_is_not_kept(served, tmp_path):
    (served / "valid.txt").write_bytes(b"other")
    with pytest.raises(TkgError, match=r"valid.txt has the wrong checksum"):
        load("toy")
    assert [path.name for path in (tmp_path / "data" / "toy").iterdir()] == ["train.txt"]


def test_a_changed_file_is_refused_and_left_alone(served, tmp_path):
    load("toy")
    (edited := tmp_path / "data" / "toy" / "test.txt").write_bytes(b"1\t0\t1\t48\n")
    with pytest.raises(TkgError, match="wrong checksum"):
        load("toy")
    assert load(edited.parent).test.tolist() == [[1, 0, 1, 2]]


def test_a_failed_download_says_where_to_put_the_file(served, monkeypatch):
    monkeypatch.setitem(CATALOGUE, "toy", replace(CATALOGUE["toy"], url=CATALOGUE["toy"].url + "gone/"))
    with pytest.raises(TkgError, match=r"Could not download .* save it as .*train.txt"):
        load("toy")


def test_an_archive_is_checked_and_gives_the_missing_files_whatever_it_calls_them(served, tmp_path, monkeypatch):
    (served / "valid.txt").rename(served / "dev")
    archive = shutil.move(shutil.make_archive(tmp_path / "all", "zip", served), served / "all.zip")
    zipped = replace(CATALOGUE["toy"], url=CATALOGUE["toy"].url + archive.name, archive="0" * 64)
    monkeypatch.setitem(CATALOGUE, "toy", zipped)
    with pytest.raises(TkgError, match=r"all.zip has the wrong checksum"):
        load("toy")
    monkeypatch.setitem(CATALOGUE, "toy", replace(zipped, archive=hashlib.sha256(archive.read_bytes()).hexdigest()))
    assert load("toy").valid.tolist() == [[1, 0, 0, 1]]
    (edited := tmp_path / "data" / "toy" / "test.txt").write_bytes(b"1\t0\t1\t48\n")
    (edited.parent / "train.txt").unlink()
    with pytest.raises(TkgError, match=r"test.txt has the wrong checksum"):
        load("toy")


def test_git_blob_ids(tmp_path):
    (path := tmp_path / "file").write_bytes(b"hello\n")
    assert _matches(path, "git:ce013625030ba8dba906f756967f9e9ca394464a")
    assert not _matches(path, "git:" + "0" * 40)


def test_every_entry_is_pinned():
    assert len(CATALOGUE) == 12
    for benchmark in CATALOGUE.values():
        assert re.search("/[0-9a-f]{40}/", benchmark.url)
        assert {"train.txt", "test.txt"} <= set(benchmark.files)
        assert all(re.fullmatch("[0-9a-f]{64}|git:[0-9a-f]{40}", value) for value in benchmark.files.values())
        assert (benchmark.calendar is not None) == (benchmark.task == "forecasting")
