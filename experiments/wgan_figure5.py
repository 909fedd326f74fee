"""The Wasserstein paper's Figure 5: two entities on the days of their events, by PCA in 3D and 2D.

The top row shows both entities; the bottom row the first alone, coloured by month.
"""

from pathlib import Path

import numpy as np
from common import Experiment
from jaxtyping import Float
from matplotlib.figure import Figure
from wgan_arms import make_wgan_parser, runs_of

import tkg_jax
from tkg_jax._util.errors import require, require_choice
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.plots import principal_components


def path_through_time(run: tkg_jax.Run, name: str) -> tuple[Float[np.ndarray, "days dim"], np.ndarray]:
    """The entity's vector on each day on which it has a training fact, and that day's month."""
    require_choice("entity", name, run.graph.entities)
    trainer, entity = CompletionTrainer(run.model, run.graph, run.settings), run.graph.entities.index(name)
    facts, dates = trainer.points.of_facts(run.graph.train), trainer.points.dates()
    require(dates is not None, "This figure needs data with dates.")
    days = np.unique(facts[(facts[:, [0, 2]] == entity).any(axis=1), 3])
    model = trainer.critic.bind(run.params["critic"])
    return np.array(model.embed(model.lookup(np.full_like(days, entity)), days)), dates[days, 1]


def scatter(figure: Figure, row: int, vectors: Float[np.ndarray, "days dim"], labels: np.ndarray, title: str) -> None:
    points = principal_components(vectors, 3)
    for column, (dimensions, projection) in enumerate([(3, "3d"), (2, None)]):
        axes = figure.add_subplot(2, 2, 2 * row + column + 1, projection=projection, title=title)
        for colour, label in enumerate(np.unique(labels)):
            style = {"color": f"C{colour}", "marker": "o^"[colour // 10 % 2], "s": 10}
            axes.scatter(*points[labels == label, :dimensions].T, label=str(label), **style)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


parser = make_wgan_parser(__doc__, ["icews14"], ["de-simple"])
parser.add_argument("--entities", nargs=2, default=["China", "Japan"])
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        (run,) = runs_of(experiment, data, model)
        (first, months), (second, _) = (path_through_time(run, name) for name in arguments.entities)
        figure = Figure(figsize=(11, 9), layout="constrained")
        scatter(figure, 0, np.vstack([first, second]), np.repeat(arguments.entities, [len(first), len(second)]), model)
        scatter(figure, 1, first, months, f"{arguments.entities[0]} by month")
        experiment.report.figure(figure, f"wgan-figure5-{Path(data).name}-{model}")
