"""The paper's generator beside KBGAN and uniform negatives, with the same critic, loss and number of epochs."""

from itertools import product

from common import Experiment, evaluated, percent
from wgan_arms import make_wgan_parser, run_of, valid_mrr

parser = make_wgan_parser(__doc__, ["icews14"], ["tcomplex"])
parser.add_argument("--pools", nargs="+", type=int, default=[20, 100], help="the sizes of pool that KBGAN tries")
parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.01], help="the learning rates that it tries")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        runs = {"the paper's": run_of(experiment, data, model), "uniform": run_of(experiment, data, model, "uniform")}
        for pool, rate in product(arguments.pools, arguments.rates):
            changes = dict(generator="kbgan", generator_candidates=pool, generator_learning_rate=rate)
            runs[f"KBGAN, pool {pool}, rate {rate}"] = run_of(experiment, data, model, **changes)
        tested = "the paper's", "uniform", max(list(runs)[2:], key=lambda name: valid_mrr(runs[name]))
        rows = [
            [name, f"{100 * valid_mrr(run):.2f}", *(percent(evaluated(run)) if name in tested else [""] * 4)]
            for name, run in runs.items()
        ]
        experiment.report.table([f"{model} on {data}", "validation MRR", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
