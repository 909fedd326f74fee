"""Echo without each of its parts: validation MRR, time-aware filter."""

from common import Experiment, evaluated, make_parser, percent

VARIANTS = {
    "whole": {},
    **{
        f"no-{part}": {"without": part}
        for part in ("copy", "edges", "partners", "popularity", "embeddings", "names", "groups")
    },
    "one-hop": {"hops": 1},
    "cross-entropy": {"leniency": 0.0},
    "all-edges": {"edges_per_entity": 0},
    "32-edges": {"edges_per_entity": 32},
    "sampled": {"candidates": 2048},
    "no-stale-history": {"stale_share": 0.0},
    "no-shuffling": {"shuffle": False},
}
HISTORIES = ["single-step", "multi-step"]

parser = make_parser(__doc__, ["icews14s"])
parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    rows, runs = [], experiment.all_trained(data, "echo", map(VARIANTS.get, arguments.variants))
    for name, run in zip(arguments.variants, runs, strict=True):
        results = [evaluated(run, split="valid", history=history) for history in HISTORIES]
        rows.append([name, *(percent(result)[0] for result in results)])
    experiment.report.table([f"Echo on {data}", *HISTORIES], rows)
