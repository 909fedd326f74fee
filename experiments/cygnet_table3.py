"""CyGNet's Table 3: WIKI and YAGO. `--models` takes any list of models."""

from common import Experiment, make_parser
from cygnet_protocol import HEADER, comparison

PUBLISHED = {
    "cygnet": {"wiki": (45.50, 41.73, 50.79, 52.80), "yago": (63.47, 60.04, 65.71, 68.95)},
    "transe": {"wiki": (46.68, None, 49.71, 51.71), "yago": (48.97, None, 62.45, 66.05)},
    "distmult": {"wiki": (46.12, None, 49.81, 51.38), "yago": (59.47, None, 60.91, 65.26)},
    "complex": {"wiki": (47.84, None, 50.08, 51.39), "yago": (61.29, None, 62.28, 66.82)},
    "rgcn": {"wiki": (37.57, None, 39.66, 41.90), "yago": (41.30, None, 44.44, 52.68)},
    "conve": {"wiki": (47.57, None, 50.10, 50.53), "yago": (62.32, None, 63.97, 65.60)},
    "rotate": {"wiki": (50.67, None, 50.71, 50.88), "yago": (65.09, None, 65.67, 66.16)},
    "hyte": {"wiki": (43.02, None, 45.12, 49.49), "yago": (23.16, None, 45.74, 51.94)},
    "ttranse": {"wiki": (31.74, None, 36.25, 43.45), "yago": (32.57, None, 43.39, 53.37)},
    "ta-distmult": {"wiki": (48.09, None, 49.51, 51.70), "yago": (61.72, None, 65.32, 67.19)},
}

experiment = Experiment(make_parser(__doc__, ["wiki", "yago"], ["cygnet"]))
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        published = PUBLISHED.get(model, {}).get(data)
        experiment.report.table(HEADER, comparison(f"{model} on {data}", experiment.trained(data, model), published))
