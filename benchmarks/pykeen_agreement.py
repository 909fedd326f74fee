"""Given the same weights, do the static models score and rank as PyKEEN's do?

    python benchmarks/pykeen_agreement.py [DATA]

PyKEEN's interactions, R-GCN layer, filter and ranks get our random weights. The benchmark fails if they disagree.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pykeen
import torch
from pykeen.evaluation.evaluator import create_sparse_positive_filter_, filter_scores_
from pykeen.evaluation.ranks import Ranks
from pykeen.nn import modules
from pykeen.nn.message_passing import RGCNLayer
from pykeen.nn.weighting import InverseInDegreeEdgeWeighting
from torch import Tensor

import tkg_jax
from tkg_jax.data import Graph, sample_graph, with_inverses
from tkg_jax.evaluation import Evaluator, Protocol, Queries
from tkg_jax.models import SCORING_MODELS, Sizes

DIM, FACTS = 12, 300
Weights = dict[str, Any]
Peer = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Scores of broadcast (head, relation, tail) ids."""


def as_complex(rows: Tensor) -> Tensor:
    return torch.complex(*rows.chunk(2, dim=-1))


def plain(interaction: modules.Interaction, entity: Tensor, relation: Tensor) -> Peer:
    return lambda h, r, t: interaction(entity[h], relation[r], entity[t])


def simple(w: Weights, sizes: Sizes) -> Peer:
    (head, tail), (forward, backward) = w["entity"].chunk(2, dim=1), w["relation"].chunk(2)
    interaction = modules.SimplEInteraction()
    return lambda h, r, t: interaction((head[h], tail[h]), (forward[r], backward[r]), (tail[t], head[t]))


def conve(w: Weights, sizes: Sizes) -> Peer:
    interaction = modules.ConvEInteraction(embedding_dim=DIM).eval()
    (image, _, convolution, maps, *_), (linear, _, hidden, _) = interaction.hr2d, interaction.hr1d
    for layer, name in (image, "image_norm"), (maps, "map_norm"), (hidden, "hidden_norm"):
        layer.weight.data, layer.bias.data = w[name]["scale"], w[name]["bias"]
        layer.running_mean, layer.running_var = w["batch_stats"][name]["mean"], w["batch_stats"][name]["var"]
    # PyTorch puts channels first.
    convolution.weight.data, convolution.bias = w["convolve"]["kernel"].permute(3, 2, 0, 1).contiguous(), None
    linear.weight.data, linear.bias = w["project"]["kernel"].reshape(-1, 32, DIM).permute(2, 1, 0).flatten(1), None
    entity, bias = w["entity"][:, :-1], w["entity"][:, -1]
    return lambda h, r, t: interaction(entity[h], w["relation"][r], (entity[t], bias[t]))


def rgcn(w: Weights, sizes: Sizes) -> Peer:
    """PyKEEN gives an edge's two directions one weight, so the inverses go in as edges of their own."""
    layer = RGCNLayer(2 * sizes.relations, DIM, use_bias=False, decomposition_kwargs={"num_bases": 2}).eval()
    own, *bases = w["layer_0"]["weight"].chunk(3)
    layer.self_loop.weight.data = own.T
    for part, values in ("base", torch.stack(bases)), ("weight", w["layer_0"]["mixing"]):
        for weight in getattr(layer.fwd.relation_representations, part).parameters():
            weight.data = values.reshape(weight.shape)
    for weight in layer.bwd.parameters():
        weight.data.zero_()
    source, relation, target = torch.tensor(sizes.edges).long().T
    # Its layer sums messages at what it calls the source.
    nodes = layer(w["entity"], target, source, relation, InverseInDegreeEdgeWeighting()(source, target))
    return plain(modules.DistMultInteraction(), nodes, w["relation"])


PEERS: dict[str, Callable[[Weights, Sizes], Peer]] = {
    "transe": lambda w, _: plain(modules.TransEInteraction(p=2), w["entity"], w["relation"]),
    "distmult": lambda w, _: plain(modules.DistMultInteraction(), w["entity"], w["relation"]),
    "complex": lambda w, _: plain(modules.ComplExInteraction(), as_complex(w["entity"]), as_complex(w["relation"])),
    "simple": simple,
    "rotate": lambda w, _: plain(modules.RotatEInteraction(), as_complex(w["entity"]), torch.exp(1j * w["angle"])),
    "conve": conve,
    "rgcn": rgcn,
}
OPTIONS = {"rotate": {"norm": "l2"}}
"""PyKEEN's RotatE has only this norm."""
OWN_INVERSES = "complex", "conve"


def peer_ranks(scores: Tensor, asked: Tensor, known: Tensor, column: int) -> np.ndarray:
    rows = torch.arange(len(asked))
    own = scores[rows, asked[:, column]]
    filtered = filter_scores_(scores.clone(), create_sparse_positive_filter_(asked, known, filter_col=column)[0])
    filtered[rows, asked[:, column]] = own
    return Ranks.from_scores(own[:, None], filtered).realistic.numpy()


def compare(name: str, graph: Graph) -> tuple[float, float, float]:
    """Return the largest score difference over the spread, the share of equal ranks, and the largest rank gap."""
    relations, rng, one = len(graph.relations), np.random.default_rng(0), np.zeros(1, int)
    sizes = Sizes(len(graph.entities), relations, 1).with_edges(with_inverses(graph.train, relations))
    model = SCORING_MODELS[name](sizes, dim=DIM, **OPTIONS.get(name, {}))
    shapes = jax.eval_shape(model.init, jax.random.key(0), one, one, one, one[None])
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)
    variables["batch_stats"] = jax.tree.map(np.exp, variables.get("batch_stats", {}))
    peer = PEERS[name](jax.tree.map(torch.tensor, variables["params"] | variables), sizes)

    @jax.jit
    def score(variables: Weights, subject: np.ndarray, relation: np.ndarray) -> jax.Array:
        bound = model.bind(variables)
        return bound.rank_all(bound.lookup(subject), relation, jnp.array(0))

    def scorer(queries: Queries) -> jax.Array:
        return score(variables, queries.subject, queries.directed(relations))

    ranks = Evaluator(graph, Protocol("test", "static", None))(scorer).ranks
    asked, known = (torch.tensor(facts[:, :3]).long() for facts in (graph.test[:FACTS], graph.facts))
    (h, r, t), everyone = asked.T[:, :, None], torch.arange(sizes.entities)[None]
    heads = peer(t, r + relations, everyone) if name in OWN_INVERSES else peer(everyone, r, t)
    errors, gaps = [], []
    for side, theirs, column in ("object", peer(h, r, everyone), 2), ("subject", heads, 0):
        ours = scorer(Queries(side, asked[:, 2 - column].numpy(), asked[:, 1].numpy(), 0, 0))
        errors.append(np.abs(ours - theirs.numpy()).max() / np.std(ours))
        gaps.append(np.abs(ranks[side][:FACTS] - peer_ranks(theirs, asked, known, column)))
    return max(errors), np.mean(np.equal(gaps, 0)), np.max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="default: a generated graph")
    data = parser.parse_args().data
    graph = tkg_jax.load(data) if data else sample_graph()
    print(f"PyKEEN {pykeen.get_version()} on the first {FACTS} test facts of {graph.name}, both sides, static filter")
    for name in PEERS:
        with torch.no_grad():
            error, equal, gap = compare(name, graph)
        print(f"{name:9} scores differ by {error:.1e} of their spread; {equal:.1%} of ranks equal, at most {gap} apart")
        # Rounding may swap two neighbours.
        if error > 1e-3 or gap > 2 or equal < 0.98:
            raise SystemExit(f"{name} disagrees with PyKEEN.")


if __name__ == "__main__":
    main()
