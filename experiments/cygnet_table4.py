"""CyGNet's Table 4: subjects and objects apart."""

from common import Experiment, make_parser
from cygnet_protocol import HEADER, comparison

PUBLISHED = {("wiki", "subject"): (37.80, None, 42.20, 49.97), ("wiki", "object"): (53.04, None, 53.85, 55.91)}

experiment = Experiment(make_parser(__doc__, ["wiki"]))
for data in experiment.data_sets():
    run = experiment.trained(data, "cygnet")
    for side in "subject", "object":
        experiment.report.table(HEADER, comparison(f"{data} {side}s", run, PUBLISHED.get((data, side)), [side]))
