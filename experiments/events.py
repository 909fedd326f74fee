"""The daily top ten of a forecaster beside the ten most frequent past facts, on the test split."""

from common import make_parser, print_table, trained

import tkg_jax

arguments = make_parser(__doc__, ["icews14s"], ["echo"]).parse_args()
for data in arguments.data:
    for model in arguments.models:
        check = tkg_jax.evaluate_forecasts(trained(arguments, data, model))
        rows = [
            [rival, f"{figures['precision']:.1%}", f"{figures['mean_probability']:.1%}", f"{figures['brier']:.3f}"]
            for rival, figures in check.to_dict().items()
            if rival in ("model", "frequency")
        ]
        print_table([f"{model} on {data}", "precision", "mean probability", "Brier score"], rows)
        check.plot().savefig(arguments.runs / f"reliability-{model}.png", dpi=100)
