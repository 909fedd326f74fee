"""Echo's settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tkg_jax.models.forecasting.forecaster import ForecasterSettings
from tkg_jax.settings import Count, Dropout, Positive, Share, Weight


@dataclass(frozen=True, kw_only=True)
class EchoSettings(ForecasterSettings):
    epochs: Count = 2
    dim: Count = 64
    edge_dim: Count = 32
    copy_dim: Count = 64
    dropout: Dropout = 0.3
    learning_rate: Positive = 3e-3
    weight_decay: Weight = 0.05
    batch_size: Count = 512
    max_edges: Count = 250_000
    """The most edges in a step. With `batch_size`, it bounds the memory."""
    shuffle: bool = True
    stale_share: Share = 0.2
    """The share of steps whose history ends early, as it does in multi-step forecasts."""
    max_staleness: Count = 30
    without: Literal["nothing", "copy", "edges", "partners", "popularity", "embeddings", "names"] = "nothing"
    """A part to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay"
