"""A forecaster's online score beside its single-step score. The online rate is chosen on validation."""

from common import make_parser, percent, print_table, trained

import tkg_jax

parser = make_parser(__doc__, ["icews14s"], ["echo"])
parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 3e-4, 1e-3])
arguments = parser.parse_args()
for data in arguments.data:
    for model in arguments.models:
        run = trained(arguments, data, model)
        valid = {
            rate: tkg_jax.evaluate(run, split="valid", history="online", online_rate=rate).metrics
            for rate in arguments.rates
        }
        rate = max(valid, key=lambda rate: valid[rate]["mrr"])
        rows = [["valid", "single-step", *percent(tkg_jax.evaluate(run, split="valid").metrics)]]
        rows += [["valid", f"online at {each}", *percent(metrics)] for each, metrics in valid.items()]
        rows.append(["test", "single-step", *percent(tkg_jax.evaluate(run).metrics)])
        online = tkg_jax.evaluate(run, history="online", online_rate=rate)
        rows.append(["test", f"online at {rate}", *percent(online.metrics)])
        print_table([f"{model} on {data}", "history", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
