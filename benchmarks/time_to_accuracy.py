"""Validation MRR against seconds of training, for our models and the PyTorch baselines, in one plot.

Each contestant trains in a process of its own. Its seconds include compiling, and leave validation out.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from machine import in_own_process, isolate_measurements, timed
from matplotlib.figure import Figure
from workloads import Workload

from tkg_jax._util.hardware import describe_machine
from tkg_jax._util.progress import ignore_progress
from tkg_jax.runs.loop import train_epoch
from tkg_jax.training.trainer import Trainer

Curve = list[tuple[float, float]]
"""For each epoch: the seconds so far, and the validation MRR."""


class Contestant(NamedTuple):
    workload: Workload
    library: Literal["tkg-jax", "PyTorch"] = "tkg-jax"


_OWN_NEGATIVES = {"sampler": "frequency", "negatives": 32}
_IN_BOTH = {
    "tntcomplex": Workload("tntcomplex", "icews14"),
    "boxte": Workload("boxte", "icews14"),
    "wgan": Workload("ttranse", "icews14", {"sampler": "wgan"}),
    "cygnet": Workload("cygnet", "icews14s"),
}
CONTESTANTS = {
    **{name: Contestant(workload) for name, workload in _IN_BOTH.items()},
    **{f"{name}-pytorch": Contestant(workload, "PyTorch") for name, workload in _IN_BOTH.items()},
    "tero": Contestant(Workload("tero", "icews14")),
    **{f"{model}-unshared": Contestant(Workload(model, "icews14", _OWN_NEGATIVES)) for model in ("boxte", "tero")},
}


def race(contestant: Contestant, seconds: float, compiled: bool) -> Curve:
    """To the end of its recipe, or of the first epoch that passes `seconds`."""
    trainer, curve = contestant.workload.trainer(one_side=False), [(0.0, 0.0)]
    epochs = _in_pytorch(trainer, compiled) if contestant.library == "PyTorch" else _ours(trainer)
    for took, mrr in epochs:
        curve.append((curve[-1][0] + took, mrr))
        if curve[-1][0] > seconds:
            break
    return curve[1:]


def _ours(trainer: Trainer) -> Iterator[tuple[float, float]]:
    state = trainer.init()
    for epoch in range(1, trainer.settings.epochs + 1):
        (state, _), took = timed(lambda state=state, epoch=epoch: train_epoch(trainer, state, epoch, ignore_progress))
        yield took, trainer.validate(state.params).metrics["mrr"]


def _in_pytorch(trainer: Trainer, compiled: bool) -> Iterator[tuple[float, float]]:
    if trainer.task.forecasts:
        import torch_cygnet

        return torch_cygnet.validated_epochs(trainer)
    import torch_completion

    return torch_completion.validated_epochs(trainer, compiled)


def plot(curves: dict[str, Curve]) -> Figure:
    """A colour for each model, dashed in PyTorch and dotted with negatives of each query's own."""
    figure = Figure((7.5, 4.5), layout="constrained")
    axes, models = figure.subplots(), list(dict.fromkeys(name.partition("-")[0] for name in curves))
    for name, curve in curves.items():
        model, _, variant = name.partition("-")
        style = {"": "-", "pytorch": "--", "unshared": ":"}[variant]
        label = f"{name} ({CONTESTANTS[name].workload.data})"
        seconds, mrr = zip(*curve, strict=True)
        axes.plot(seconds, [100 * value for value in mrr], f".{style}C{models.index(model)}", label=label)
    axes.set(xlabel="seconds of training", ylabel="validation MRR")
    axes.set_xlim(left=0)
    axes.set_title(describe_machine(), fontsize="small")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each")
    parser.add_argument("--changes", type=json.loads, default={}, help="settings for all of them, as JSON")
    parser.add_argument("--compiled", action="store_true", help="run the completion baselines under torch.compile")
    parser.add_argument("--out", type=Path, default=Path("time-to-accuracy.png"), help="the curves go beside it")
    arguments = parser.parse_args()
    isolate_measurements()

    curves = {}
    for name in arguments.contestants:
        workload, library = CONTESTANTS[name]
        contestant = Contestant(workload.on(None, **arguments.changes), library)
        curves[name] = in_own_process(race, contestant, arguments.seconds, arguments.compiled)
        points = (f"{100 * mrr:.1f} at {seconds:.1f} s" for seconds, mrr in curves[name])
        print(f"{name}: {', '.join(points)}", flush=True)
        arguments.out.with_suffix(".json").write_text(json.dumps(curves))
    plot(curves).savefig(arguments.out, dpi=150)


if __name__ == "__main__":
    main()
