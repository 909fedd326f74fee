"""Protocols, ranks and metrics, for any function from queries to scores."""

from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.metrics import Evaluation, metrics_of
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import rank_answers
from tkg_jax.evaluation.shortlists import ShortLists, Tail

__all__ = [
    "Evaluation",
    "Evaluator",
    "Protocol",
    "Queries",
    "Scorer",
    "ShortLists",
    "Tail",
    "metrics_of",
    "rank_answers",
]
