"""The parts that RE-GCN, TiRGN and CEN are made of, for a forecaster of your own."""

from tkg_jax._util.maths import as_pytorch, relu_xavier, score_entities
from tkg_jax._util.settings import Count, CountOrZero, Dropout, Positive, Share, Weight
from tkg_jax.forecasting.baselines.graph_layers import ConvDecoder, GraphLayer
from tkg_jax.forecasting.baselines.layers import GRU, SequenceModel, SequenceSettings, drop, unit
from tkg_jax.forecasting.baselines.regcn import REGCN, Evolved, REGCNSettings
from tkg_jax.forecasting.forecaster import HELD_COPIES, Candidates, Loss
from tkg_jax.forecasting.sampling import Sample, sample_entities

__all__ = [
    "GRU",
    "HELD_COPIES",
    "REGCN",
    "Candidates",
    "ConvDecoder",
    "Count",
    "CountOrZero",
    "Dropout",
    "Evolved",
    "GraphLayer",
    "Loss",
    "Positive",
    "REGCNSettings",
    "Sample",
    "SequenceModel",
    "SequenceSettings",
    "Share",
    "Weight",
    "as_pytorch",
    "drop",
    "relu_xavier",
    "sample_entities",
    "score_entities",
    "unit",
]
