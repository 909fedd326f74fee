"""Each setting of each forecaster changes the result that it should, and the optimizers follow their formulas."""

import re
from dataclasses import fields
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.forecasting.small import LEARNED, small, step_arguments, step_at
from tests.helpers import weights_of
from tkg_jax._util.settings import Settings
from tkg_jax.forecasting.step import optimizer_of
from tkg_jax.models import FORECASTERS
from tkg_jax.steps import forecast_step
from tkg_jax.training.step import Hyperparameters

WEIGHTS, GRADIENTS = np.float32([0.5, -2]), np.float32([[3, 4], [0.1, -0.2], [0.3, 0.1], [-0.1, 0.1]])
STEPS = 20


def first_module(trainer):
    return next(iter(trainer.networks.by_side.values()))


def sizes(trainer):
    return sum(leaf.size for leaf in jax.tree.leaves(trainer.shapes().params))


def loss(trainer):
    """With a history that ends two steps early, and with a key for dropout and sampling."""
    return step_at(trainer, weights_of(trainer), 11, cutoff=9, key=jax.random.key(0)).loss


def time_gradient(trainer):
    (params, *rest), static = step_arguments(trainer, weights_of(trainer), 9)
    return jax.jit(jax.grad(lambda p: forecast_step(p, *rest, **static).loss))(params)["params"]["time_unit"]


def is_sparse(trainer):
    """The loss is the same either way. Only the sparse one sums over a list of the history's ones."""
    arguments, static = step_arguments(trainer, weights_of(trainer), 9)
    return "f32[36] = scatter-add" in str(forecast_step.trace(*arguments, **static).jaxpr)


def epoch(trainer):
    """The times and cutoffs of its steps. One short epoch may come out in order, or with no early cutoff, by chance."""
    batches, _ = next(iter(trainer._training.values()))
    epochs = [batches.epoch(0, number).batches.queries for number in (1, 2, 3)]
    return [[queries.time, queries.cutoff] for queries in epochs]


def edges_read(trainer):
    return trainer._training[None][0].epoch(0, 1).batches.queries.edges.length.sum()


def groups(trainer):
    names = "Militia (Houthis) (Yemen)", "Yemen", "Houthis"
    return first_module(trainer).view().index(np.array([[0, 0, 1, 0]]), names).tables.paths.group


def updates(trainer):
    optimizer, weights = (
        optimizer_of(first_module(trainer), Hyperparameters(trainer.settings, STEPS)),
        {"rows": WEIGHTS},
    )
    state, found = optimizer.init(weights), []
    for gradient in GRADIENTS:
        update, state = optimizer.update({"rows": gradient}, state, weights)
        found.append(update["rows"])
    return np.array(found)


# For each setting: another value, the result that it must change, and any further settings of both sides.
OF_ALL = {
    "dim": (6, sizes),
    "batch_size": (2, epoch),
    "learning_rate": (0.5, updates),
    "optimizer": ("sgd", updates),
    "schedule": ("cosine", updates, {"optimizer": "sgd"}),
}
OF_SEQUENCE_MODELS = OF_ALL | {"dropout": (0.3, loss), "anneal": (False, updates), "l2": (0.5, updates)}
SHALLOW = {"window": 1, "layers": 1}
OF_EVOLVING = OF_SEQUENCE_MODELS | {
    "layers": (3, sizes),
    "filters": (3, sizes),
    "dropout": (0.3, loss, SHALLOW),
    "candidates": None,
}
OF_REGCN = OF_EVOLVING | {
    "names": (False, sizes),
    "window": (2, loss, SHALLOW),
    "angle": (1, loss, SHALLOW),
    "angle_weight": (0.1, loss, SHALLOW),
    "relation_share": (0.6, loss, SHALLOW),
}
CHANGES = {
    "cygnet": OF_ALL | {
        "alpha": (0.9, loss),
        "generation_new": (True, loss),
        "regularisation": (0.5, loss),
        "train_time": (True, time_gradient),
        "predict_relations": (True, sizes),
        "dense_history": (True, is_sparse),
    },
    "echo": OF_ALL | {
        **dict.fromkeys(["edge_dim", "copy_dim", "path_dim", "partner_dim"], (7, sizes)),
        "hops": (1, sizes),
        "without": ("names", sizes),
        "dropout": (0.3, loss, {"hops": 1}),
        "entity_dropout": (0.5, loss, {"hops": 1}),
        "leniency": (0.4, loss, {"hops": 1}),
        "candidates": (2, loss, {"hops": 1}),
        "weight_decay": (0.5, updates),
        "max_edges": (1, epoch),
        "qualifier": ("first", groups),
        "edges_per_entity": (2, edges_read),
        "shuffle": (False, epoch),
        "stale_share": (1.0, epoch),
        "max_staleness": (1, epoch, {"stale_share": 1.0}),
    },
    "regcn": OF_REGCN,
    "tirgn": OF_REGCN | {"history_rate": (0.99, loss, SHALLOW)},
    "cen": OF_EVOLVING | {"window": (1, sizes), "dropout": (0.9, loss, SHALLOW)},
    "renet": OF_SEQUENCE_MODELS | {"window": (1, loss), "relation_weight": (0.5, loss)},
    "rgcrn": OF_SEQUENCE_MODELS | {"window": (1, loss)},
    "know-evolve": OF_SEQUENCE_MODELS,
    "dyrep": OF_SEQUENCE_MODELS | {"neighbours": (1, loss)},
}  # fmt: skip


@cache
def result_of(model, result, **changes):
    return np.asarray(result(small(model, **changes)), float)


@pytest.mark.parametrize("model", LEARNED)
def test_every_setting_is_listed(model):
    """But for those of the training loop, which all models share."""
    own = {field.name for field in fields(small(model).settings)} - {field.name for field in fields(Settings)}
    assert set(CHANGES[model]) == own


@pytest.mark.parametrize("model", LEARNED)
def test_the_defaults_are_the_documented_ones(model):
    """A cell holds a value for each of its row's settings, or a usual value and then those of single models."""
    page = Path(__file__).parents[2] / "docs" / f"{model if model in ('echo', 'cygnet') else 'sequence-models'}.md"
    table = page.read_text("utf-8").split("| setting | default |")[1].split("\n\n")[0]
    documented = {}
    for names, cell in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE):
        own = re.search(rf"; {model} (\S+?)(;|$)", cell.lower().replace("-", ""))
        values = [own[1]] if own else cell.split("On all other data ")[-1].split(";")[0].split(", ")
        documented |= zip(re.findall(r"\w+", names), values, strict=False)
    defaults = vars(FORECASTERS[model].settings)
    assert set(CHANGES[model]) - set(documented) == {"optimizer", "schedule"}
    for name in documented.keys() & defaults.keys():
        text, default = documented[name].strip("`").replace(",", ""), defaults[name]
        assert str(default).lower() == text if isinstance(default, bool | str) else default == float(text), name


def test_the_numbers_of_weights_stay():
    """Saved runs need them. The formulas would not notice a row that nothing reads, or one more bias."""
    expected = {
        "echo": 23308,
        "cygnet": 580,
        "regcn": 564,
        "tirgn": 746,
        "cen": 256,
        "renet": 765,
        "rgcrn": 465,
        "know-evolve": 257,
        "dyrep": 250,
    }
    assert {model: int(result_of(model, sizes)) for model in LEARNED} == expected


ELSEWHERE = [
    *(("tirgn", setting) for setting in ("dropout", "window", "angle", "angle_weight", "relation_share")),
    *((model, "candidates") for model in ("regcn", "tirgn", "cen")),
]
"""TiRGN leaves the first to RE-GCN's code, and `test_sampling.py` has the others."""


@pytest.mark.parametrize(
    ("model", "setting"),
    [(model, setting) for model in CHANGES for setting in CHANGES[model] if (model, setting) not in ELSEWHERE],
)
def test_a_setting_changes_its_result(model, setting):
    value, result, *further = CHANGES[model][setting]
    shared = dict(*further)
    before, after = result_of(model, result, **shared), result_of(model, result, **shared | {setting: value})
    assert np.isfinite(after).all()
    assert before.shape != after.shape or not np.allclose(before, after, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("model", "changes"), [("echo", {"weight_decay": 0.3}), ("renet", {"l2": 0.3})], ids=str)
def test_clipped_adam_with_a_cosine_matches_numpy(model, changes):
    """Echo decays the weights as AdamW does, and the sequence models as PyTorch's Adam does."""
    rates = 0.1 * np.array([0, 0.5, 1, (1 + np.cos(np.pi / (STEPS - 2))) / 2])
    found, mean, square = updates(small(model, learning_rate=0.1, **changes)), 0, 0
    for step, (gradient, rate, update) in enumerate(zip(np.float64(GRADIENTS), rates, found, strict=True), 1):
        gradient = gradient / max(np.linalg.norm(gradient), 1) + changes.get("l2", 0) * WEIGHTS
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        move = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        np.testing.assert_allclose(update, -rate * (move + changes.get("weight_decay", 0) * WEIGHTS), atol=1e-5)
