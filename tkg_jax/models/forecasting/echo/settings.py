"""Echo's settings."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from tkg_jax.models.forecasting.forecaster import ForecasterSettings
from tkg_jax.settings import Count, CountOrZero, Dropout, Positive, Range, Share, Weight


@dataclass(frozen=True, kw_only=True)
class EchoSettings(ForecasterSettings):
    epochs: Count = 2
    dim: Count = 64
    edge_dim: Count = 32
    copy_dim: Count = 64
    path_dim: Count = 16
    dropout: Dropout = 0.3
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
    own_logit: bool = True
    """Whether the subject gets a logit for being its own answer."""
    later_names: bool = False
    """Whether scores may read the names of entities that have no fact yet."""
    shuffle: bool = True
    stale_share: Share = 0.2
    """The share of steps whose history ends early, as it does in multi-step forecasts."""
    max_staleness: Count = 30
    without: Literal["nothing", "copy", "edges", "partners", "popularity", "embeddings", "names", "groups"] = "nothing"
    """A part to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay"
