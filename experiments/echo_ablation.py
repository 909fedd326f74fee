"""Echo without each of its parts: validation MRR, time-aware filter."""

from common import make_parser, percent, print_table, trained

import tkg_jax

VARIANTS = {
    "whole": {},
    **{
        f"no-{part}": {"without": part}
        for part in ("copy", "edges", "partners", "popularity", "embeddings", "names", "groups")
    },
    "one-hop": {"hops": 1},
    "no-own-logit": {"own_logit": False},
    "all-edges": {"edges_per_entity": 0},
    "later-names": {"later_names": True},
    "sampled": {"candidates": 2048},
    "no-stale-history": {"stale_share": 0.0},
    "no-shuffling": {"shuffle": False},
}
HISTORIES = ["single-step", "multi-step"]

parser = make_parser(__doc__, ["icews14s"])
parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
arguments = parser.parse_args()
for data in arguments.data:
    rows = []
    for name in arguments.variants:
        run = trained(arguments, data, "echo", **VARIANTS[name])
        results = [tkg_jax.evaluate(run, split="valid", history=history) for history in HISTORIES]
        rows.append([name, *(percent(result.metrics)[0] for result in results)])
    print_table([f"Echo on {data}", *HISTORIES], rows)
