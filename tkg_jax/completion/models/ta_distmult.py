"""TA-DistMult: García-Durán, Dumančić and Niepert, "Learning Sequence Encoders for Temporal Knowledge Graph
Completion", 2018.
https://arxiv.org/abs/1809.03202

f = sum(s * p * o), where an LSTM makes p from the relation and the digits of the date.
"""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import uniform, unit_rows
from tkg_jax.completion.models.diachronic import PUBLISHED
from tkg_jax.completion.scoring import EXACT_GENERATOR, NARROW_BELOW, Ids, ProductModel, Recipe, Rows

DEFAULTS = dict(
    sampler="frequency",
    optimizer="adam",
    learning_rate=0.01,
    # At this rate the LSTM, which has no tanh, blows up within ten epochs unless its recurrent weights stay small.
    constraint="clip",
    bound=3.0,
    bounds="recurrent:0.03",
)
UNBOUNDED = dict(constraint="none", bound=1.0, bounds="")
"""These settings undo the clipping of `DEFAULTS`."""


def date_tokens(date: Int[Array, "batch 3"]) -> Int[Array, "7 batch"]:
    """Return each date as seven tokens. Year digits are tokens 0 to 9, months 10 to 21 and day digits 22 to 31."""
    year, month, day = date.T
    return jnp.stack([*(year // 10**power % 10 for power in (3, 2, 1, 0)), 9 + month, 22 + day // 10, 22 + day % 10])


class TimeAwareRelation(nn.Module):
    """Embeds a relation at a date, as the last state of an LSTM without tanh that reads the relation and the date."""

    relations: int
    dim: int
    value_bias: float = 0
    """Added to the initial bias of the values that the LSTM writes to its cell."""

    @nn.compact
    def __call__(self, relation: Ids, date: Int[Array, "batch 3"]) -> Rows:
        relations = self.param("relation", unit_rows, (self.relations, self.dim))
        tokens = self.param("token", unit_rows, (32, self.dim))
        init = uniform(1 / math.sqrt(self.dim))
        w, u = (self.param(name, init, (4 * self.dim, self.dim)) for name in ("input", "recurrent"))
        bias = self.param("bias", lambda *args: init(*args).at[3 * self.dim :].add(self.value_bias), (4 * self.dim,))

        def gated(cell: Rows, gates: Float[Array, "batch 4*dim"]) -> tuple[Rows, Rows]:
            write, keep, read, value = jnp.split(gates + bias, 4, axis=1)
            cell = nn.sigmoid(keep) * cell + nn.sigmoid(write) * value
            return cell, nn.sigmoid(read) * cell

        def read_token(state: tuple[Rows, Rows], inputs: Array) -> tuple[tuple[Rows, Rows], None]:
            return gated(state[0], inputs + state[1] @ u.T), None

        first = gated(jnp.zeros((len(relation), self.dim)), relations[relation] @ w.T)
        (_, hidden), _ = jax.lax.scan(read_token, first, (tokens @ w.T)[date_tokens(date)])
        return hidden


class TADistMult(ProductModel):
    defaults: ClassVar[Recipe] = dict(DEFAULTS, epochs=30, dropout=0.2, n3=0.003)
    wgan_defaults: ClassVar[Recipe] = dict(EXACT_GENERATOR, **UNBOUNDED, epochs=50, n3=0.001)
    published: ClassVar = dict.fromkeys(["icews14", "icews05-15"], PUBLISHED)

    def setup(self) -> None:
        # A few large entries make the first scores mostly noise, which the LSTM would silence for good by returning 0.
        # So a narrow model starts with entries of about 0.1, and with a p that is well above 0.
        length, value_bias = (math.sqrt(self.dim / 100), 1.0) if self.dim < NARROW_BELOW else (1, 0.0)
        self.entity = self.param("entity", lambda *args: length * unit_rows(*args), (self.sizes.entities, self.dim))
        self.predicate = TimeAwareRelation(self.sizes.relations, self.dim, value_bias)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        subject, predicate = self.features(subject, relation, time)
        return self.drop(subject) * self.drop(predicate)

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [subject, self.predicate(self.direction(relation)[0], self.date(time))]
