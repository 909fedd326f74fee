"""The paper's generator beside KBGAN and uniform negatives, with the same critic, loss and number of epochs."""

from itertools import product

from common import Experiment, evaluated, percent
from wgan_arms import make_wgan_parser, runs_of

import tkg_jax


def valid_mrr(run: tkg_jax.Run) -> float:
    return run.log[run.best_epoch - 1]["valid"]["mrr"]


parser = make_wgan_parser(__doc__, ["icews14"], ["tcomplex"])
parser.add_argument("--pools", nargs="+", type=int, default=[20, 100], help="the sizes of pool that KBGAN tries")
parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.01], help="the learning rates that it tries")
experiment = Experiment(parser)
arguments = experiment.arguments
grid = list(product(arguments.pools, arguments.rates))
trials = [dict(generator="kbgan", generator_candidates=pool, generator_learning_rate=rate) for pool, rate in grid]
for data in experiment.data_sets():
    for model in arguments.models:
        kbgans = runs_of(experiment, data, model, trials)
        rows = [[pool, rate, f"{100 * valid_mrr(run):.2f}"] for (pool, rate), run in zip(grid, kbgans, strict=True)]
        experiment.report.table(["KBGAN's pool", "learning rate", "validation MRR"], rows)
        runs = {
            "the paper's generator": runs_of(experiment, data, model)[0],
            "KBGAN": max(kbgans, key=valid_mrr),
            "uniform": runs_of(experiment, data, model, arm="uniform")[0],
        }
        rows = [[name, *percent(evaluated(run))] for name, run in runs.items()]
        experiment.report.table([f"{model} on {data}", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
