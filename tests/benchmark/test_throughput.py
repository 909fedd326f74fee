import gzip
import json

import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, trainer_of
from tkg_jax.benchmark import instruments, throughput
from tkg_jax.models import SCORING_MODELS, register

KEYS = "facts_per_second", "compile_seconds", "compilations", "peak_bytes", "flops_per_step"
RATE = 1e11


@pytest.fixture(autouse=True)
def quickly_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(instruments, "_ATTEMPTS", 1)
    monkeypatch.setattr(throughput, "machine_flops_per_second", lambda _: RATE)
    monkeypatch.chdir(tmp_path)


def test_a_users_model_is_measured_by_its_real_facts_and_its_operations(command, tmp_path, own_registry):
    class Own(SCORING_MODELS["distmult"]):
        pass

    register("own", Own)
    sizes = "--facts", 1000, "--entities", 300, "--relations", 2, "--times", 10
    settings = "--model", "own", "--sampler", "none", "--dim", 64, "--batch-size", 500
    status, output, _ = command("bench", "--data", "generated", *sizes, *settings, "--json")
    result = json.loads(output)
    training, ranking = result["training"], result["ranking"]
    assert (status, training["facts"], training["steps"], ranking["facts"]) == (0, 800, 4, 100)
    # One product scores all entities, and two more give its gradients. The rest is small beside them.
    assert 1 < training["flops_per_step"] / (3 * 2 * 500 * 64 * 300) < 1.1
    for part in training, ranking:
        assert all(part[key] > 0 for key in KEYS)
        assert part["facts_per_second"] == part["facts"] / part["seconds"]
        assert part["share_of_machine"] * RATE == pytest.approx(
            part["flops_per_step"] * part["steps"] / part["seconds"]
        )
    assert list(tmp_path.iterdir()) == []


def test_a_forecaster_trains_as_in_a_run_and_its_trace_has_our_regions(graph, cygnet_run, tmp_path):
    result = tkg_jax.bench(graph, "cygnet", profile="trace", progress=False, **SMALL_CYGNET)
    assert result["training"]["first_loss"] == cygnet_run.log[0]["loss"]
    trainer = trainer_of("cygnet", graph, **SMALL_CYGNET)
    evaluator = trainer.predictor(cygnet_run.params).evaluator(trainer.task.protocol("valid"))
    assert result["ranking"]["steps"] == sum(map(len, evaluator.batches.values()))
    (trace,) = tmp_path.glob("trace/**/perfetto_trace.json.gz")
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert {"training", "ranking"} <= names and any("snapshot_step" in str(name) for name in names)


def test_tally_counts_the_facts_that_it_draws(graph):
    result = tkg_jax.bench(graph, progress=False, steps_per_epoch=2)
    assert (result["model"], result["training"]["facts"], result["training"]["steps"]) == ("tally", 256, 2)
    assert result["training"]["flops_per_step"] > 0 and result["ranking"]["flops_per_step"] > 0
    assert tkg_jax.bench(graph, progress=False, epochs=0)["training"] is None


def test_the_table_leaves_out_the_operations_of_a_fit_on_the_host(command):
    status, output, _ = command("bench", "generated", "--model", "recurrency", "--facts", 400, "--entities", 20)
    cells = {line[:30].strip(): line[30:].split() for line in output.splitlines()}
    assert (status, len(cells["facts a second"]), len(cells["operations a step"])) == (0, 2, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generated --model distmult --dim 100000000 --profile trace", "needs over"),
        ("generated --entities 0", "--entities is 0"),
        ("generated --facts 10", "cannot fill 400 times"),
        ("generated --data yago", "given twice"),
        ("yago --facts 10", "is for generated data"),
        ("--model cygnet", "No data"),
        ("generated --set profile=trace", "is no setting"),
        (f"generated --model recurrency --profile {__file__}", "is a file"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_files(command, tmp_path, arguments, cause):
    status, output, errors = command("bench", *arguments.split())
    assert (status, output, errors.count("\n")) == (2, "", 1) and cause in errors
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_size_is_refused():
    with pytest.raises(tkg_jax.TkgError, match="Did you mean entities"):
        tkg_jax.bench("generated", sizes={"entity": 10})
