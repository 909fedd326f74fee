"""A forecaster's online score beside its single-step score. The online rate is chosen on validation."""

from common import Experiment, evaluated, make_parser, percent

parser = make_parser(__doc__, ["icews14s"], ["echo"])
parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 3e-4, 1e-3])
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        run = experiment.trained(data, model)
        valid = {rate: evaluated(run, split="valid", history="online", online_rate=rate) for rate in arguments.rates}
        rate = max(valid, key=lambda rate: valid[rate]["mrr"])
        rows = [["valid", "single-step", *percent(evaluated(run, split="valid"))]]
        rows += [["valid", f"online at {each}", *percent(metrics)] for each, metrics in valid.items()]
        rows.append(["test", "single-step", *percent(evaluated(run))])
        online = evaluated(run, history="online", online_rate=rate)
        rows.append(["test", f"online at {rate}", *percent(online)])
        experiment.report.table([f"{model} on {data}", "history", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
