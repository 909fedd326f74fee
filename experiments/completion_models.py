"""Scoring models under their default recipes, beside published scores and beside ranking by frequency."""

from common import make_parser, percent, print_table, trained
from frequency import by_frequency

import tkg_jax
from tkg_jax.models import SCORING_MODELS

PUBLISHED_ON_ICEWS14 = {
    "ttranse": 25.5,
    "hyte": 29.7,
    "ta-transe": 27.5,
    "ta-distmult": 47.7,
    "de-transe": 32.6,
    "de-distmult": 50.1,
    "de-simple": 52.6,
    "tero": 56.2,
    "telm": 62.5,
    "boxte": 58.2,
    "tcomplex": 56,
    "tntcomplex": 56,
}

parser = make_parser(__doc__, ["icews14"], list(SCORING_MODELS))
arguments = parser.parse_args()
for data in arguments.data:
    rows = [["entity frequency", *percent(by_frequency(tkg_jax.load(data))), None, None]]
    for model in arguments.models:
        run = trained(arguments, data, model)
        curve = ", ".join(f"{e['epoch']}: {100 * e['valid']['mrr']:.1f}" for e in run.log if "valid" in e)
        published = PUBLISHED_ON_ICEWS14.get(model) if data == "icews14" else None
        rows.append([model, *percent(tkg_jax.evaluate(run).metrics), published, curve])
    print_table([data, "MRR", "Hits@1", "Hits@3", "Hits@10", "published MRR", "validation MRR by epoch"], rows)
