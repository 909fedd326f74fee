import re

import jax
import pytest

from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax import TkgError
from tkg_jax.training import devices
from tkg_jax.training.memory import require_memory

GRAPH = graph_of(random_facts(0, entities=1000), entities=1000)


@pytest.mark.parametrize("memory", [500_000, 4_200_000], ids=["state", "batch"])
def test_a_model_that_does_not_fit_is_told_the_fewest_devices_that_hold_it(monkeypatch, memory):
    trainer = trainer_of("cygnet", GRAPH, dim=8)
    monkeypatch.setattr(devices, "memory_bytes", lambda: memory)
    with pytest.raises(TkgError, match="Sharded by entity") as refusal:
        require_memory(trainer)
    needed = int(re.search(r"it needs (\d+) such devices", str(refusal.value))[1])

    monkeypatch.setattr(devices, "in_use", lambda: (*jax.devices(),) * needed)
    require_memory(trainer)
    monkeypatch.setattr(devices, "in_use", lambda: (*jax.devices(),) * (needed - 1))
    with pytest.raises(TkgError, match=f"it needs {needed} such devices"):
        require_memory(trainer)


def test_more_devices_are_no_remedy_for_a_model_that_each_holds_whole(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda: 1000)
    with pytest.raises(TkgError, match="needs over") as refusal:
        require_memory(trainer_of("rgcrn", GRAPH, dim=8))
    assert "such devices" not in str(refusal.value)
