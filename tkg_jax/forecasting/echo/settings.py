"""Echo's settings."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from tkg_jax._util.settings import Count, CountOrZero, Dropout, Positive, Range, Share, Weight
from tkg_jax.forecasting.forecaster import ForecasterSettings


@dataclass(frozen=True, kw_only=True)
class EchoSettings(ForecasterSettings):
    epochs: Count = 2
    dim: Count = 64
    edge_dim: Count = 32
    copy_dim: Count = 64
    path_dim: Count = 16
    partner_dim: CountOrZero = 16
    """How much of a partner's vector the copy mode reads. 0 also leaves out its popularity."""
    dropout: Dropout = 0.45
    entity_dropout: Dropout = 0.3
    """The chance that a step lacks an entity's whole row."""
    leniency: Annotated[float, Range(0, 0.9)] = 0.15
    """How much less the loss minds answers that it found very unlikely. 0 is the cross-entropy."""
    muon: bool = True
    """Whether the linear layers are trained by Muon, and not by Adam."""
    learning_rate: Positive = 3e-3
    weight_decay: Weight = 0.05
    batch_size: Count = 512
    max_edges: Count = 250_000
    """The most edges in a step. With `batch_size`, it bounds the memory."""
    edges_per_entity: CountOrZero = 256
    """The most edges that a query reads: its subject's strongest. 0 is all."""
    candidates: CountOrZero = 0
    """Train each step against a sample of about this many entities. 0 is all."""
    hops: Annotated[int, Range(1, 2)] = 2
    reads_rivals: bool = True
    """Whether a partner's copy logit depends on the evidence for the other partners."""
    own_logit: bool = True
    """Whether the subject gets a logit for being its own answer."""
    later_names: bool = False
    """Whether scores may read the names of entities that have no fact yet."""
    shuffle: bool = True
    latest_last: bool = True
    """Whether epochs after the first tend towards the latest snapshots."""
    stale_share: Share = 0.1
    """The share of steps whose history ends early, as it does in multi-step forecasts."""
    max_staleness: Count = 30
    without: Literal["nothing", "copy", "edges", "partners", "popularity", "embeddings", "names", "groups"] = "nothing"
    """A part to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay"
