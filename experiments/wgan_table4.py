"""The Wasserstein paper's Table IV: each critic against each backbone of the generator."""

from common import Experiment, evaluated, percent
from wgan_arms import CRITICS, make_wgan_parser, runs_of

BACKBONES = CRITICS[:3]

experiment = Experiment(make_wgan_parser(__doc__, ["icews14"], BACKBONES))
arguments = experiment.arguments
for data in experiment.data_sets():
    rows = []
    for model in arguments.models:
        runs = runs_of(experiment, data, model, ({"backbone": backbone} for backbone in BACKBONES))
        rows += [[model, run.settings.backbone, *percent(evaluated(run))] for run in runs]
    experiment.report.table([f"critic on {data}", "backbone", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
