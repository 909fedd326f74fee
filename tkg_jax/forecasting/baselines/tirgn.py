"""TiRGN: Li, Sun and Zhao, "TiRGN: Time-Guided Recurrent Graph Network with Local-Global Historical Patterns for
Temporal Knowledge Graph Reasoning", IJCAI 2022. Equation numbers are those of `docs/sequence-models.md`.

All that it imports is also public, in `tkg_jax.history`, `tkg_jax.layers`, `tkg_jax.models` or `tkg_jax.steps`.

<https://www.ijcai.org/proceedings/2022/299>
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from tkg_jax._util.maths import score_entities
from tkg_jax._util.settings import Count, CountOrZero, Share
from tkg_jax.forecasting.baselines.graph_layers import ConvDecoder
from tkg_jax.forecasting.baselines.layers import GRU, unit
from tkg_jax.forecasting.baselines.regcn import REGCN, Evolved, REGCNSettings
from tkg_jax.forecasting.forecaster import Batch, Candidates, Loss
from tkg_jax.forecasting.history.answers import Answers
from tkg_jax.forecasting.history.combined import Views
from tkg_jax.forecasting.sampling import sample_entities

Logits = Float[Array, "queries entities"]

_TIME_UNIT = 1000
"""Time is divided by this many steps. Otherwise one update of a frequency would scramble the phases of late times."""
_KEEP_BIAS = 2.0
"""The bias of the GRU's update gate. It first keeps 88% of a state, which stays within the angle of equation 7."""
_HISTORY_FAVOUR = 10.0
"""How much likelier a query's earlier answers are to be sampled. The global mode needs most of them as negatives."""


@dataclass(frozen=True, kw_only=True)
class TiRGNSettings(REGCNSettings):
    filters: Count = 16
    candidates: CountOrZero = 256
    history_rate: Share = 0.3
    """The global mode's share of the probability."""


class TiRGN(REGCN):
    """RE-GCN with a GRU for the entities, time vectors in its decoders, and a global mode for repeated facts."""

    settings: TiRGNSettings = TiRGNSettings()

    by_data: ClassVar = {
        "icews14s": {"angle": 14.0},
        "icews18": {"window": 10},
        "icews05-15": {"window": 15},
        "icews05-15s": {"window": 15},
        "wiki": {"window": 2, "names": False},
        "yago": {"window": 1, "layers": 1, "names": False},
        "gdelt": {"window": 7, "names": False},
    }

    def setup(self) -> None:
        super().setup()
        dim = self.settings.dim
        self.entity_gru = GRU(dim, changing=dim, keep_bias=_KEEP_BIAS)
        self.global_decoder = ConvDecoder(self.settings.filters, self.settings.dropout, self.axis_name)
        self.slope = self.param("slope", nn.initializers.normal(1), (dim,))
        self.frequency = self.param("frequency", nn.initializers.normal(_TIME_UNIT), (dim,))
        self.offsets = self.param("offsets", nn.initializers.normal(1), (2, dim))
        self.time_gains = self.param("time_gains", nn.initializers.zeros, (2, 1))

    def view(self) -> Views:
        return Views(recent=super().view(), answers=Answers(self.entities))

    def encode(self, past: Any) -> Evolved:
        return super().encode(past.recent)

    def next_states(
        self, states: Float[Array, "entities dim"], aggregated: Float[Array, "entities dim"]
    ) -> Float[Array, "entities dim"]:
        return unit(self.entity_gru.step(aggregated, states))  # (17)

    def time_vectors(self, time: Int[ArrayLike, ""]) -> Float[Array, "2 dim"]:
        """Return the two time channels of equation 18: one linear in the time, and one periodic."""
        drifting, phase = jnp.stack([self.slope, self.frequency]) * (time / _TIME_UNIT) + self.offsets
        return self.time_gains * jnp.stack([drifting, jnp.sin(phase)])

    @classmethod
    def with_later_origin(cls, arrays: PyTree, settings: TiRGNSettings, *, periods: int, years: int) -> PyTree:
        """Return offsets that keep each date's time vectors the same, for data that begins `periods` steps later."""
        rates = jnp.stack([arrays["params.slope"], arrays["params.frequency"]])
        return {"params.offsets": arrays["params.offsets"] + rates * (periods / _TIME_UNIT)}

    def modes(
        self, encoded: Evolved, asked: Any, seen: Bool[Array, "queries entities"], facts: Array | None = None
    ) -> tuple[Logits, Logits]:
        """Return the logits of the local mode and of the global mode (equation 19)."""
        inputs = encoded.entities[asked.subject], encoded.relations[asked.relation], facts
        local, global_ = (
            score_entities(decoder(*inputs, common=self.time_vectors(asked.time)), encoded.entities)
            for decoder in (self.entity_decoder, self.global_decoder)
        )
        return local, jnp.where(seen, global_, 0)

    def mixed(self, log_local: Float[Array, "*n"], log_global: Float[Array, "*n"]) -> Float[Array, "*n"]:
        """Return the log of the mixture of the two modes' probabilities (equation 20)."""
        rate = self.settings.history_rate
        return jnp.logaddexp(jnp.log1p(-rate) + log_local, jnp.log(rate) + log_global)

    def query(self, encoded: Evolved, asked: Any) -> Logits:  # type: ignore[override]
        """Return the log probabilities of all entities, since each mode's softmax needs them all."""
        return self.mixed(*map(self.log_softmax, self.modes(encoded, asked, asked.answers.seen)))

    def match(self, encoded: Evolved, query: Logits, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return query[:, candidates]

    def explain(self, encoded: Evolved, asked: Any) -> Float[Array, "queries entities"]:
        """Return the share of each earlier answer's probability that comes from the global mode."""
        log_local, log_global = map(self.log_softmax, self.modes(encoded, asked, asked.answers.seen))
        return asked.answers.seen * self.settings.history_rate * jnp.exp(log_global - self.mixed(log_local, log_global))

    def loss(self, past: Any, batch: Batch) -> Loss:
        seen = batch.queries.answers.seen
        favour = jnp.where(seen.any(axis=0), _HISTORY_FAVOUR, 1)
        recent, batch, log_weight = sample = sample_entities(self, past.recent, batch, self.settings.candidates, favour)
        encoded = super().encode(recent)
        modes = self.modes(encoded, batch.queries, seen[:, recent.ids], batch.facts_per_query())
        log_likelihood = self.mixed(*(batch.log_likelihood(logits + log_weight) for logits in modes))
        of_entities = -jnp.average(log_likelihood, weights=batch.weight)
        return self.whole_loss(of_entities, encoded, sample, self.time_vectors(batch.queries.time))
