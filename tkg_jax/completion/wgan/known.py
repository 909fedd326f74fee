"""The training answers of each query, which a generator may be kept from proposing."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.settings import PASSED, Parts
from tkg_jax.data.graph import MAX_IDS, Facts
from tkg_jax.data.index import FOREVER, HistoryIndex, Slices

Answers = Int[Array, "batch most_answers"]
"""Some answers of each query, padded with an id that no entity has."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class MostAnswers:
    """The most answers that any query has. These static numbers give all batches the same shapes."""

    same_time: int
    any_time: int


class KnownAnswers(NamedTuple):
    """Each query's answers among the training facts, as slices of `answers`."""

    answers: Int[ArrayLike, " index"]
    same_time: Slices
    any_time: Slices
    most_answers: MostAnswers

    def of(self, queries: Int[Array, "..."] | int) -> "KnownAnswers":
        """Return the known answers of these rows of the training examples."""
        slices = self.same_time, self.any_time
        same_time, any_time = jax.tree.map(lambda values: jnp.asarray(values)[queries], slices)
        return self._replace(same_time=same_time, any_time=any_time)

    def at_same_time(self) -> Answers:
        return self._padded(self.same_time, self.most_answers.same_time)

    def at_any_time(self) -> Answers:
        return self._padded(self.any_time, self.most_answers.any_time)

    def none(self) -> Answers:
        return self._padded(self.same_time, 0)

    def true_share(self, entities: Int[Array, "batch negatives"]) -> Float[Array, " batch"]:
        """Return the share of each query's `entities` that are true answers at the query's time."""
        return (entities[:, :, None] == self.at_same_time()[:, None]).any(axis=2).mean(axis=1)

    def _padded(self, slices: Slices, width: int) -> Answers:
        start, length = (jnp.asarray(values)[:, None] for values in slices)
        place = jnp.arange(width)
        return jnp.where(place < length, jnp.asarray(self.answers)[start + place], MAX_IDS)


MASKS = Parts(
    "mask",
    {
        "none": KnownAnswers.none,
        "same-time": KnownAnswers.at_same_time,
        "any-time": KnownAnswers.at_any_time,
        PASSED: KnownAnswers.none,
    },
)


class TrainingSet(NamedTuple):
    """The training examples, and the known answers to the query of each. Only a generator needs those."""

    examples: Int[np.ndarray, "examples 4"]
    known: KnownAnswers | None


def training_set(examples: Facts) -> TrainingSet:
    """Index the answers that a generator may be kept from proposing.

    Args:
        examples: rows of (subject, relation, answer, time). To train both sides, use `with_inverses`.

    Returns:
        The examples, and `known`. `wgan_round` takes `known.of(rows)`, for the rows that make up its batches.
    """
    index, (subject, relation, _, time) = HistoryIndex(examples), examples.T
    same_time = index.occurrences.between(subject, relation, time, time + 1)
    any_time = index.vocabulary.before(subject, relation, FOREVER)
    any_time = any_time._replace(start=any_time.start + len(index.occurrences.answers))
    answers = np.concatenate([index.occurrences.answers, index.vocabulary.answers])
    most_answers = MostAnswers(int(np.max(same_time.length)), int(np.max(any_time.length)))
    return TrainingSet(examples, KnownAnswers(answers, same_time, any_time, most_answers))
