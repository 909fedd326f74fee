import os
import signal
from unittest import mock

import chex
import jax
import numpy as np
import optax
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, graph_of, random_facts
from tkg_jax._util.progress import ignore_progress
from tkg_jax.runs import loop, saver
from tkg_jax.runs.folder import RunFolder
from tkg_jax.steps import TrainState
from tkg_jax.training.optimizers import average_weights, evaluation_params


def saves_of(monkeypatch, epoch_seconds, save_seconds, mrrs):
    """Train in simulated time. Return the epochs of the state and of the best weights in each save."""
    clock, saves = [0.0], []
    monkeypatch.setattr(saver, "time", mock.Mock(monotonic=lambda: clock[0]))

    def commit(log, state, best_params, *rest):
        clock[0] += save_seconds
        saves.append((int(state.params), None if best_params is None else int(best_params)))

    folder, log = mock.Mock(commit=commit), []
    with saver.Saver() as saving:
        for epoch, mrr in enumerate(mrrs, 1):
            clock[0] = epoch * epoch_seconds  # A save runs beside the next epoch.
            log.append({"epoch": epoch, "fingerprint": "", "valid": {"mrr": mrr}})
            saving.keep(folder, log, state := TrainState(jax.device_put(np.int32(epoch)), ()))
            state.params.delete()  # As the next epoch does.
            saving.save_if_due()
            saving._wait()
    return saves


def test_quick_epochs_are_saved_for_a_tenth_of_the_time_and_at_the_end_with_the_best_weights(monkeypatch):
    saves = saves_of(monkeypatch, 0.25, 1, [1] * 97 + [2, 1, 1])
    assert [last for last, _ in saves] == [1, 41, 81, 100] and saves[-1] == (100, 98)


@pytest.mark.parametrize(("epoch_seconds", "saved"), [(12, [1, 3, 5, 6]), (100, [1, 2, 3, 4, 5, 6])])
def test_slow_saves_still_put_no_more_than_a_minute_or_an_epoch_at_risk(monkeypatch, epoch_seconds, saved):
    assert [last for last, _ in saves_of(monkeypatch, epoch_seconds, 30, range(6))] == saved


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_within_an_epoch_keeps_those_before(graph, cygnet_run, tmp_path, monkeypatch, number, raised):
    def train_epoch(trainer, state, epoch, report, original=loop.train_epoch):
        results = original(trainer, state, epoch, report)  # It consumes the state.
        if epoch == 3:
            os.kill(os.getpid(), number)
        return results

    monkeypatch.setattr(saver, "SHARE_OF_TIME", -1)
    monkeypatch.setattr(signal, "raise_signal", ending := mock.Mock())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(loop, "train_epoch", train_epoch), pytest.raises(raised):
        tkg_jax.train(graph, "cygnet", out=tmp_path, progress=False, **SMALL_CYGNET)
    signal.signal(signal.SIGINT, before)
    assert ending.called == (number == signal.SIGTERM) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert len(tkg_jax.open_run(tmp_path).log) == 2
    chex.assert_trees_all_equal(tkg_jax.train(None, out=tmp_path, resume=True).params, cygnet_run.params)


def test_a_failed_save_loses_no_other_run():
    broken, healthy = mock.Mock(**{"commit.side_effect": OSError("full")}), mock.Mock()
    with pytest.raises(OSError, match="full"), saver.Saver() as saving:
        for folder in broken, healthy:
            saving.keep(folder, [{"epoch": 1, "fingerprint": ""}], TrainState(jax.device_put(np.ones(1)), ()))
    assert healthy.commit.called


def test_a_failed_save_stops_the_run_and_no_later_epoch_is_saved(graph, cygnet_run, tmp_path, monkeypatch):
    def commit(folder, log, *rest, original=RunFolder.commit):
        if len(log) == 2:
            raise OSError(5, "Input/output error")
        original(folder, log, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(RunFolder, "commit", commit)
        patch.setattr(saver, "SECONDS_AT_RISK", 0)
        tkg_jax.train(graph, "cygnet", out=tmp_path, progress=False, **SMALL_CYGNET)
    assert len(tkg_jax.open_run(tmp_path).log) == 1
    chex.assert_trees_all_equal(tkg_jax.train(None, out=tmp_path, resume=True).params, cygnet_run.params)


def test_an_optimizers_own_weights_are_validated_and_saved_and_training_resumes_from_the_others(tmp_path):
    def averaged(rate):
        return optax.chain(optax.adam(rate), average_weights(0.9))

    def train(name, epochs):
        settings = dict(dim=4, batch_size=64, optimizer=averaged, epochs=epochs, validate_every=1, progress=False)
        return tkg_jax.train(graph_of(random_facts(0)), "distmult", out=tmp_path / name, resume=True, **settings)

    first = train("stopped", 1)
    state, _ = first.trainer.train_epoch(first.trainer.init(), 1, ignore_progress)
    chex.assert_trees_all_equal(first.params, evaluation_params(state))
    assert first.log[0]["valid"] == tkg_jax.evaluate(first, split="valid").metrics
    assert first.log[0]["valid"] != first.trainer.validate(state.params).metrics
    resumed, whole = train("stopped", 3), train("whole", 3)
    assert [entry["loss"] for entry in resumed.log] == [entry["loss"] for entry in whole.log]
    chex.assert_trees_all_equal(resumed.params, whole.params)
