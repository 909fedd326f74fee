"""R-GCRN+MLP, a reconstruction: the baseline of RE-NET's and CyGNet's papers, whose code was never released.

Equation numbers are those of `docs/sequence-models.md`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tkg_jax._util.settings import Count
from tkg_jax.forecasting.baselines.layers import GRU, BlockLayer, MLPDecoded, SequenceSettings
from tkg_jax.forecasting.history.episodes import Hop
from tkg_jax.forecasting.history.view import Asked
from tkg_jax.forecasting.history.window import Recent, Window


@dataclass(frozen=True, kw_only=True)
class RGCRNSettings(SequenceSettings):
    window: Count = 10


class ActiveStates(NamedTuple):
    """The R-GCN states of the entities that have a fact, in each snapshot of the window."""

    entity: Int[Array, "length nodes"]
    state: Float[Array, "length nodes dim"]
    exists: Bool[Array, " length"]


class RGCRN(MLPDecoded):
    settings: RGCRNSettings = RGCRNSettings()

    def setup(self) -> None:
        super().setup()
        self.first_layer = BlockLayer(self.relations, self.settings)
        self.second_layer = BlockLayer(self.relations, self.settings)
        self.gru = GRU(self.settings.dim, changing=self.settings.dim)

    def view(self) -> Window:
        return Window(self.relations, self.settings.window)

    def encode(self, past: Recent) -> ActiveStates:
        """Run the R-GCN (equation 9) on all snapshots at once, as the disconnected parts of one graph."""
        snapshots = past.snapshots
        length, nodes = snapshots.entity.shape
        first_node = nodes * jnp.arange(length)[:, None]
        edges = snapshots.source + first_node, snapshots.target + first_node, snapshots.relation, snapshots.weight
        hop = Hop(jnp.arange(length * nodes), *map(jnp.ravel, edges))
        hidden = nn.relu(self.first_layer(self.entity[snapshots.entity.ravel()], hop))
        states = self.second_layer(hidden, hop).reshape(length, nodes, -1)
        return ActiveStates(snapshots.entity, states, snapshots.exists)

    def query(self, encoded: ActiveStates, asked: Asked) -> Float[Array, "queries 3*dim"]:
        """Run the GRU for the queries' subjects alone. That suffices, as the R-GCN never reads the GRU's state."""
        subject = jnp.asarray(asked.subject)
        when_idle = self.second_layer.self_loop(nn.relu(self.first_layer.self_loop(self.entity[subject])))

        def state_in(entity: Int[Array, " nodes"], state: Float[Array, "nodes dim"]) -> Float[Array, "queries dim"]:
            node = jnp.searchsorted(entity, subject)
            return jnp.where((entity[node] == subject)[:, None], state[node], when_idle)

        sequence = jax.vmap(state_in)(encoded.entity, encoded.state)
        state = self.gru(sequence, encoded.exists[:, None])  # (12)
        return self.decoder_input(subject, state, jnp.asarray(asked.relation))
