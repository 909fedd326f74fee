"""CyGNet's Table 5: the ablations, each trained on its own."""

from common import Experiment, make_parser
from cygnet_protocol import HEADER, comparison

VARIANTS = {
    "Copy-only": ({"alpha": 1.0}, (42.60, 38.47, 44.93, 49.00)),
    "Generation-only": ({"alpha": 0.0}, (34.58, 25.94, 38.39, 51.05)),
    "Generation-new": ({"generation_new": True}, (43.88, 37.17, 47.03, 56.25)),
    "CyGNet": ({}, (46.69, 40.58, 49.82, 57.14)),
}

parser = make_parser(__doc__, ["icews18"])
parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
experiment = Experiment(parser)
for data in experiment.data_sets():
    names, rows = experiment.arguments.variants, []
    for name, run in zip(names, experiment.all_trained(data, "cygnet", (VARIANTS[n][0] for n in names)), strict=True):
        rows += comparison(f"{data} {name}", run, VARIANTS[name][1] if data == "icews18" else None)
    experiment.report.table(HEADER, rows)
