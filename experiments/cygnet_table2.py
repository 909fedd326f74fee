"""CyGNet's Table 2: the event graphs. `--models` takes any list of models.

`--data icews14s` repeats a published rerun of CyGNet with alpha 0.5.
"""

from common import Experiment, make_parser
from cygnet_protocol import HEADER, comparison

DATA = ["icews18", "icews14-renet", "gdelt"]
PUBLISHED = {
    "cygnet": [(46.69, 40.58, 49.82, 57.14), (48.63, 41.77, 52.50, 60.29), (50.92, 44.53, 54.69, 60.99)],
    "transe": [(17.56, 2.48, 26.95, 43.87), (18.65, 1.12, 31.34, 47.07), (16.05, 0.00, 26.10, 42.29)],
    "distmult": [(22.16, 12.13, 26.00, 42.18), (19.06, 10.09, 22.00, 36.41), (18.71, 11.59, 20.05, 32.55)],
    "complex": [(30.09, 21.88, 34.15, 45.96), (24.47, 16.13, 27.49, 41.09), (22.77, 15.77, 24.05, 36.33)],
    "rgcn": [(23.19, 16.36, 25.34, 36.48), (26.31, 18.23, 30.43, 45.34), (23.31, 17.24, 24.96, 34.36)],
    "conve": [(36.67, 28.51, 39.80, 50.69), (40.73, 33.20, 43.92, 54.35), (35.99, 27.05, 39.32, 49.44)],
    "rotate": [(23.10, 14.33, 27.61, 38.72), (29.56, 22.14, 32.92, 42.68), (22.33, 16.68, 23.89, 32.29)],
    "hyte": [(7.31, 3.10, 7.50, 14.95), (11.48, 5.64, 13.04, 22.51), (6.37, 0.00, 6.72, 18.63)],
    "ttranse": [(8.36, 1.94, 8.71, 21.93), (6.35, 1.23, 5.80, 16.65), (5.52, 0.47, 5.01, 15.27)],
    "ta-distmult": [(28.53, 20.30, 31.57, 44.96), (20.78, 13.43, 22.80, 35.26), (29.35, 22.11, 31.56, 41.39)],
}

experiment = Experiment(make_parser(__doc__, DATA, ["cygnet"]))
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        settings, published = {}, dict(zip(DATA, PUBLISHED.get(model, []), strict=False)).get(data)
        if (model, data) == ("cygnet", "icews14s"):
            settings, published = {"alpha": 0.5}, (49.12, None, None, None)
        experiment.report.table(
            HEADER, comparison(f"{model} on {data}", experiment.trained(data, model, **settings), published)
        )
