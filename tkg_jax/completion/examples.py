"""What a scoring model's step takes: a batch of examples, and their negatives."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Examples(NamedTuple):
    """Queries with their answers. A subject is asked for by the inverse relation. Padding has weight 0."""

    subject: Int[Array, " batch"]
    relation: Int[Array, " batch"]
    answer: Int[Array, " batch"]
    time: Int[Array, " batch"]
    weight: Float[Array, " batch"]


class Negatives(NamedTuple):
    entities: Int[Array, "batch negatives"]
    weight: Float[Array, "batch negatives"]
    """See `Contrast.weight`."""
