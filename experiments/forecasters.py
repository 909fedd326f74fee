"""The three forecasters beside published scores: test MRR, time-aware filter."""

import numpy as np
from common import Experiment, evaluated, make_parser

DATA = ["yago", "wiki", "icews14s", "icews18", "gdelt"]
PUBLISHED = {
    ("Recurrency", "single-step"): (90.9, 81.4, 37.4, 28.7, 24.5),
    ("RE-GCN", "single-step"): (82.2, 78.7, 42.1, 32.6, 19.8),
    ("TiRGN", "single-step"): (88.0, 81.7, 44.0, 33.7, 21.7),
    ("Recurrency", "multi-step"): (81.7, 64.3, 31.7, 24.6, 19.2),
    ("RE-GCN", "multi-step"): (75.4, 62.7, 37.8, 29.0, 19.6),
    ("CyGNet", "multi-step"): (69.02, 58.26, 36.12, 26.01, 19.08),
}

parser = make_parser(__doc__, DATA, ["recurrency", "cygnet", "echo"])
parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    rows = []
    for model in arguments.models:
        seeds = [] if model == "recurrency" else range(1, arguments.seeds)
        runs = experiment.all_trained(data, model, [{}, *({"seed": seed} for seed in seeds)])
        for history in "single-step", "multi-step":
            scores = [100 * evaluated(run, history=history)["mrr"] for run in runs]
            rows.append([model, history, f"{np.mean(scores):.2f}", " ".join(f"{score:.2f}" for score in scores)])
    if data in DATA:
        rows += [
            [f"{name}, published", history, mrr[DATA.index(data)], None] for (name, history), mrr in PUBLISHED.items()
        ]
    experiment.report.table([data, "history", "MRR", "by seed"], sorted(rows, key=lambda row: row[1], reverse=True))
