import json
import subprocess

import pytest
import time_to_result
from time_to_result import Checkout, as_markdown, main


def test_a_second_call_measures_only_what_the_first_could_not(tmp_path, monkeypatch, capsys, request):
    asked, out = [], tmp_path / "results.json"

    def probe(checkout, name, entities=0, **_):
        asked.append((checkout.copy.name, entities))
        if len(asked) == 4:
            raise subprocess.CalledProcessError(1, name, stderr="no memory")
        return (entities / 1e6 if checkout.copy.name == "other" else 0.02) if entities else "a machine"

    monkeypatch.setattr(Checkout, "probe", probe)
    monkeypatch.setattr(time_to_result.compileall, "compile_dir", lambda *_, **__: None)
    for has_failed in True, False:
        with pytest.raises(SystemExit) as stop:
            main([str(request.config.rootpath), "--rows", "step", "--out", str(out)])
        assert stop.value.code == has_failed
    assert asked[1:] == [("other", 10**4), ("this", 10**4), ("other", 10**6), ("this", 10**6), ("other", 10**6)]
    assert json.loads(out.read_text())["step"]["1000000"] == {"other": 1, "this": 0.02}
    assert "| the second over the first | 100.0 | 1.0 |" in capsys.readouterr().out


def test_the_tables_on_paper():
    def run(cold, warm):
        return {"cold": cold, "warm": warm}

    theirs = [[10, 0.3], [20, 0.5], [30, 0.4]]
    results = {
        "whole": {"a": {"other": run(8, 3), "this": run(1, 1)}, "b": {"other": run(2, 3), "this": run(4, 1)}},
        "pytorch": {
            "boxte": {"PyTorch": theirs, "this": [[4, 0.4], [8, 0.5]]},
            "cygnet": {"PyTorch": theirs, "this": [[31, 0.45]]},
        },
    }
    lines = as_markdown(results).splitlines()
    assert "| geometric mean | 4.0 s | 2.0 s | 2.00 | 3.0 s | 1.0 s | 3.00 |" in lines
    assert "| boxte on `icews14` | 50.0 | 20.0 s | 8.0 s | 2.50 |" in lines
    assert "| cygnet on `icews14s` | 50.0 | 20.0 s | not reached: 45.0 after 31.0 s |  |" in lines
