"""CyGNet's Figure 5: scores against alpha, a run for each value."""

from pathlib import Path

from common import Experiment, make_parser
from cygnet_protocol import HEADER, PAPER, comparison
from matplotlib.figure import Figure

# The paper gives numbers only for the points that are also in its Table 5.
PUBLISHED_MRR = {0.0: 34.58, 0.8: 46.69, 1.0: 42.60}

parser = make_parser(__doc__, ["icews18"])
parser.add_argument("--alphas", nargs="+", type=float, default=[step / 10 for step in range(11)])
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    runs = experiment.all_trained(data, "cygnet", ({"alpha": alpha} for alpha in arguments.alphas))
    rows = [row for run in runs for row in comparison(str(run.settings.alpha), run, None)]
    published = PUBLISHED_MRR if data == "icews18" else {}
    table = [[*row, published.get(float(row[0])) if row[1] == PAPER else None] for row in rows]
    experiment.report.table(["alpha", *HEADER[1:], "published MRR"], table)

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="alpha", ylabel="test MRR (%)", title=Path(data).name)
    for protocol in dict.fromkeys(row[1] for row in rows):
        axes.plot(arguments.alphas, [float(row[2]) for row in rows if row[1] == protocol], ".-", label=protocol)
    if published:
        axes.plot(list(published), list(published.values()), "k*", label="published")
    axes.legend()
    experiment.report.figure(figure, f"cygnet-figure5-{Path(data).name}")
