"""The Wasserstein paper's Figure 4: scores against the width of the embeddings."""

from pathlib import Path

from common import Experiment, evaluated
from matplotlib.figure import Figure
from wgan_arms import CRITICS, make_wgan_parser, runs_of

parser = make_wgan_parser(__doc__, ["icews14"], CRITICS[:3])
parser.add_argument("--dims", nargs="+", type=int, default=[25, 50, 100, 200, 400])
parser.add_argument("--split", choices=["test", "valid"], default="test")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    figure, rows = Figure(layout="constrained"), []
    axes = figure.add_subplot(xlabel="dimension", ylabel=f"{arguments.split} MRR (%)", title=Path(data).name)
    for model in arguments.models:
        runs = runs_of(experiment, data, model, ({"dim": dim} for dim in arguments.dims))
        scores = [round(100 * evaluated(run, split=arguments.split)["mrr"], 2) for run in runs]
        axes.plot(arguments.dims, scores, ".-", label=model)
        rows.append([model, *scores])
    experiment.report.table([f"MRR on {data}", *map(str, arguments.dims)], rows)
    axes.legend()
    experiment.report.figure(figure, f"wgan-figure4-{Path(data).name}")
