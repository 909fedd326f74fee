"""Eight learning rates under one `vmap`, beside eight runs one after another.

python benchmarks/sweep.py [DATA]
"""

import sys

import jax
import numpy as np
from jaxtyping import Array, Float
from machine import compilations, timed, typical_seconds

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax.data import with_inverses
from tkg_jax.models import SCORING_MODELS, Sizes
from tkg_jax.steps import CompletionSettings, Examples, init_sampled, sampled_step

RATES = np.geomspace(0.01, 0.3, 8, dtype=np.float32)
STEPS, BATCH = 50, 512


def main() -> None:
    graph = tkg_jax.load(sys.argv[1] if sys.argv[1:] else "icews14")
    sizes = Sizes(len(graph.entities), len(graph.relations), graph.num_times)
    model, settings = SCORING_MODELS["tcomplex"](sizes, dim=16), CompletionSettings(sampler="uniform", negatives=16)
    facts = np.random.default_rng(0).choice(with_inverses(graph.train, sizes.relations), (STEPS, BATCH))
    batches = jax.device_put(Examples(*facts.transpose(2, 0, 1), np.ones((STEPS, BATCH), np.float32)))

    def last_loss(rate: Float[Array, ""]) -> Float[Array, ""]:
        key, parts = jax.random.key(0), dict(model=model, settings=settings.with_rates(learning_rate=rate))
        inputs = jax.random.split(key, STEPS), batches
        _, info = jax.lax.scan(lambda state, at: sampled_step(state, *at, **parts), init_sampled(key, **parts), inputs)
        return info.loss[-1]

    alone, together = jax.jit(last_loss), jax.jit(jax.vmap(last_loss))
    ways = {"one after another": lambda: list(map(alone, RATES)), "under one vmap": lambda: together(RATES)}
    print(describe_machine())
    losses = []
    for name, way in ways.items():
        with compilations() as compiling:
            losses.append(np.array(way()))
        seconds = typical_seconds(lambda way=way: timed(way)[1])
        print(f"{name}: {seconds:.2f} s, and {compiling.seconds:.1f} s to compile")
    print(f"Their last losses differ by at most {np.abs(losses[0] - losses[1]).max():.1e}.")


if __name__ == "__main__":
    main()
