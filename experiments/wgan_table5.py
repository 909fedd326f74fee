"""The Wasserstein paper's Table V: uniform and generated negatives for a few training facts, by name."""

import jax
import numpy as np
from common import Experiment
from wgan_arms import make_wgan_parser, runs_of

from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.completion.wgan.generator import GeneratorBatch
from tkg_jax.completion.wgan.round import make_generator
from tkg_jax.data import with_inverses

experiment = Experiment(make_wgan_parser(__doc__, ["icews14"], ["ttranse"]))
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        (run,), rng, rows = runs_of(experiment, data, model), np.random.default_rng(0), []
        trainer, names = CompletionTrainer(model, run.graph, run.settings), np.array(run.graph.entities)
        known = with_inverses(trainer.points.of_facts(run.graph.train), trainer.points.relations)
        generator = make_generator(trainer.critic, run.settings).bind(run.params["generator"])
        critic = trainer.critic.bind(run.params["critic"])
        for fact in rng.choice(run.graph.train, 4, replace=False):
            subject, relation, answer, time = fact
            date = run.graph.calendar.label(time)
            text = f"{names[subject]}, {run.graph.relations[relation]}, {names[answer]}, {date}"
            examples = with_inverses(trainer.points.of_facts(fact[None])[:1], trainer.points.relations)
            batch = GeneratorBatch.of(*examples[:, [0, 1, 3]].T, critic, jax.random.split(jax.random.key(0)))
            logits = np.array(generator.log_prob(batch, batch.candidates.entities))
            for example, scores in zip(examples, logits, strict=True):
                scores[known[(known[:, [0, 1, 3]] == example[[0, 1, 3]]).all(axis=1), 2]] = -np.inf
                generated = np.argsort(-scores - rng.gumbel(size=len(names)))[:3]
                rows.append([text, names[example[2]], "; ".join(rng.choice(names, 3)), "; ".join(names[generated])])
        experiment.report.table([f"fact ({model})", "replaced", "uniform", "generated"], rows)
