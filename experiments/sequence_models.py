"""The five sequence models beside ranking by frequency: test MRR under three protocols."""

from common import make_parser, percent, print_table, trained
from frequency import by_frequency

import tkg_jax

PROTOCOLS = [("single-step", "time-aware"), ("multi-step", "time-aware"), ("multi-step", "raw")]

parser = make_parser(__doc__, ["icews14s"], ["regcn", "renet", "rgcrn", "know-evolve", "dyrep"])
arguments = parser.parse_args()
for data in arguments.data:
    rows = []
    for model in arguments.models:
        run = trained(arguments, data, model)
        results = [tkg_jax.evaluate(run, history=history, filter=filter_) for history, filter_ in PROTOCOLS]
        rows.append([model, *(percent(result.metrics, ("mrr",))[0] for result in results)])
    for name, per_relation in ("frequency", False), ("frequency under the relation", True):
        (mrr,) = percent(by_frequency(tkg_jax.load(data), per_relation=per_relation), ("mrr",))
        rows.append([name, mrr, mrr, None])
    print_table([data, *map(", ".join, PROTOCOLS)], rows)
