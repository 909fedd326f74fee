"""The equations of docs/sequence-models.md in float64, one edge and one event at a time. It shares no library code.

Each model takes its weights, the distinct facts before the cutoff, and the facts to predict with their inverses.
It returns their logits and the training loss, without dropout.
"""

import numpy as np

from tests.forecasting.small import N, R
from tests.helpers import log_softmax

WINDOW, NEIGHBOURS = 3, 3
PARTS = [(0, 1), (2, 1), (1,), (0, 7), (7,), (2,), (12,), (14,), (14, 1)]
"""The rows of each name's parts: twice the first entity that has the part, plus 1 for a qualifier."""


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def leaky(x):
    return np.where(x > 0, x, 11 / 48 * x)


def cross_entropy(logits, answers):
    return -log_softmax(logits)[np.arange(len(answers)), answers].mean()


def block_matrix(blocks):
    a, b, c, d = map(np.diag, np.split(blocks, 4))
    return np.block([[a, b], [c, d]])


def gru(p, x, h, keep_bias=0):
    (i_r, i_z, i_n), (h_r, h_z, h_n) = (
        np.split(values, 3, axis=-1)
        for values in (x @ p["from_input"] + p["bias"][0], h @ p["from_state"] + p["bias"][1])
    )
    z = sigmoid(i_z + h_z + keep_bias)
    return (1 - z) * np.tanh(i_n + sigmoid(i_r + h_r) * h_n) + z * h


def last_state(p, inputs):
    h = np.zeros(len(p["from_state"]))
    for x in inputs:
        h = gru(p, x, h)
    return h


def edges_at(past, time):
    return [edge for s, r, o, _ in past[past[:, 3] == time] for edge in ((s, r, o), (o, r + R, s))]


def conv_decoder(p, channels, statistics, common=()):
    """Without `statistics`, batch norm takes those of these rows. Also returns those that it used."""
    used = {}

    def norm(name, x):
        rows = x.reshape(-1, x.shape[-1])
        used[name] = statistics[name] if statistics else {"mean": rows.mean(axis=0), "var": rows.var(axis=0)}
        return (x - used[name]["mean"]) / np.sqrt(used[name]["var"] + 1e-5) * p[name]["scale"] + p[name]["bias"]

    x = norm("input_norm", np.stack(channels, axis=-1))
    x = np.dstack([x, *(np.tile(vector, (len(x), 1)) for vector in common)])
    kernel = p["kernel"].T.reshape(3, x.shape[-1], -1)
    maps = np.zeros((*x.shape[:2], kernel.shape[-1]))
    for row, channel, feature in np.ndindex(len(x), *kernel.shape[1:]):
        maps[row, :, feature] += np.correlate(x[row, :, channel], kernel[:, channel, feature], "same")
    maps = np.maximum(norm("map_norm", maps), 0).transpose(0, 2, 1).reshape(len(x), -1)
    return np.maximum(norm("output_norm", maps @ p["linear"].T), 0), used


def graph_layers(p, x, q, edges):
    for w in (p[name] for name in sorted(p) if name.startswith("layers_")):
        messages = [[(x[u] + q[r]) @ w["edges"] for u, r, end in edges if end == v] for v in range(N)]
        heard = [
            np.mean(into, 0) + x[v] @ w["loop"] if into else x[v] @ w["idle_loop"] for v, into in enumerate(messages)
        ]
        x = leaky(np.array(heard))
    return unit(x)


def gated(p, h, x):
    u = sigmoid(h @ p["time_gate"]["kernel"] + p["time_gate"]["bias"])
    return u * x + (1 - u) * h


def regcn_states(p, past, window=WINDOW, angle=10, next_states=gated):
    if "word" in p:
        words, matrices = p["word"].reshape(2 * N, -1), [block_matrix(blocks) for blocks in p["word_blocks"]]
        kinds = {1: [2], 2: [0, 1]}
        means = [np.mean([matrices[k] @ words[w] for k, w in zip(kinds[len(ws)], ws, strict=True)], 0) for ws in PARTS]
        first = unit(leaky(np.array(means)))
    else:
        first = unit(p["entity"])
    h, q, straying = first, p["relation"], 0
    for j, time in enumerate(np.unique(past[:, 3])[-window:], 1):
        edges, m = edges_at(past, time), np.zeros_like(q)
        for r in {r for _, r, _ in edges}:
            m[r] = h[list({end for u, other, v in edges if other == r for end in (u, v)})].mean(axis=0)
        q = unit(gru(p["relation_gru"], np.hstack([p["relation"], m]), q))
        h = next_states(p, h, graph_layers(p, h, q, edges))
        straying += np.maximum(np.cos(np.radians(angle * j)) - np.sum(first * unit(h), axis=1), 0).sum()
    return np.tanh(unit(h)), q, straying * ("word" in p)


def regcn(weights, past, asked):
    p, (s, r, o, _) = weights["params"], asked.T
    t, q, straying = regcn_states(p, past)
    logits = conv_decoder(p["entity_decoder"], [t[s], q[r]], weights["batch_stats"]["entity_decoder"])[0] @ t.T
    of_entities = cross_entropy(conv_decoder(p["entity_decoder"], [t[s], q[r]], None)[0] @ t.T, o)
    of_relations = cross_entropy(conv_decoder(p["relation_decoder"], [t[s], t[o]], None)[0] @ q.T, r)
    return logits, 0.7 * of_entities + 0.3 * of_relations + 0.5 * straying


def tirgn(weights, past, asked):
    p, (s, r, o, times) = weights["params"], asked.T
    t, q, straying = regcn_states(p, past, 2, 10, lambda p, h, x: unit(gru(p["entity_gru"], x, h, keep_bias=2)))
    thousands = times[0] / 1000
    clock = [p["slope"] * thousands + p["offsets"][0], np.sin(p["frequency"] * thousands + p["offsets"][1])]
    clock = p["time_gains"] * clock
    edges = {edge for time in past[:, 3] for edge in edges_at(past, time)}
    seen = np.array(
        [[(subject, relation, v) in edges for v in range(N)] for subject, relation in zip(s, r, strict=True)]
    )

    def log_mixture(statistics):
        local, global_ = (
            conv_decoder(p[name], [t[s], q[r]], statistics.get(name), clock)[0] @ t.T
            for name in ("entity_decoder", "global_decoder")
        )
        return np.log(0.7 * np.exp(log_softmax(local)) + 0.3 * np.exp(log_softmax(seen * global_)))

    of_relations = cross_entropy(conv_decoder(p["relation_decoder"], [t[s], t[o]], None, clock)[0] @ q.T, r)
    loss = 0.7 * cross_entropy(log_mixture({}), o) + 0.3 * of_relations + 0.5 * straying
    return log_mixture(weights["batch_stats"]), loss


def cen(weights, past, asked):
    p, (s, r, o, _), probabilities, losses = weights["params"], asked.T, [], []
    for length in 1, 2:
        h, name = unit(p["entity"]), f"decoders_{length - 1}"
        for time in np.unique(past[:, 3])[-length:]:
            h = unit(gated(p, h, graph_layers(p, h, p["relation"], edges_at(past, time))))
        t, own = np.tanh(h), p[name] | {"linear": p["linear"]}
        scoring, training = (
            conv_decoder(own, [t[s], p["relation"][r]], statistics)[0] @ t.T
            for statistics in (weights["batch_stats"][name], None)
        )
        probabilities.append(np.exp(log_softmax(scoring)))
        losses.append(cross_entropy(training, o))
    return np.log(np.mean(probabilities, axis=0)), np.mean(losses)


def rgcn(p, past, time):
    def layer(w, x):
        messages = [[block_matrix(w["blocks"][r]) @ x[u] for u, r, end in edges if end == v] for v in range(N)]
        return x @ w["loop"] + np.array([np.mean(into or [0 * x[0]], axis=0) for into in messages])

    edges = edges_at(past, time)
    return layer(p["second_layer"], np.maximum(layer(p["first_layer"], p["entity"]), 0))


def linear(p, x):
    return x @ p["weight"].T + p["bias"]


def decoded(p, states, asked):
    logits = linear(p["decoder"], np.hstack([p["entity"][asked[:, 0]], states, p["relation"][asked[:, 1]]]))
    return logits, cross_entropy(logits, asked[:, 2])


def renet(weights, past, asked):
    p, states, for_relations = weights["params"], [], []
    for s, r, _, _ in asked:
        times = np.unique(past[past[:, 0 if r < R else 2] == s, 3])[-WINDOW:]
        g, e = [rgcn(p, past, time)[s] for time in times], p["entity"][s]
        states.append(last_state(p["entity_gru"], [np.hstack([g_k, e, p["relation"][r]]) for g_k in g]))
        for_relations.append(np.hstack([e, last_state(p["relation_gru"], [np.hstack([g_k, e]) for g_k in g])]))
    logits, loss = decoded(p, states, asked)
    return logits, loss + 0.1 * cross_entropy(linear(p["relation_decoder"], np.array(for_relations)), asked[:, 1] % R)


def rgcrn(weights, past, asked):
    p = weights["params"]
    snapshots = [rgcn(p, past, time) for time in np.unique(past[:, 3])[-WINDOW:]]
    return decoded(p, [last_state(p["gru"], [x[s] for x in snapshots]) for s in asked[:, 0]], asked)


def events_of(past):
    """Each event as its ends (entity, other, relation, scaled gap), in order."""
    last = {}
    for s, r, o, t in sorted(past.tolist(), key=lambda fact: (fact[3], fact)):
        ends = [(s, o, r), (o, s, r + R)][: 1 if s == o else 2]
        yield t, [(*end, 24e-4 * (t - last.get(end[0], t))) for end in ends]
        last[s] = last[o] = t


def know_evolve(weights, past, asked):
    p, previous = weights["params"], {}
    v = np.tanh(p["entity"])
    for _, ends in events_of(past):
        old = v.copy()
        for own, other, r, gap in ends:
            x = np.hstack([old[own], old[other], np.tanh(p["relation"][previous.get(own, r)])])
            v[own] = np.tanh(p["drift"][r // R] * gap + np.tanh(x @ p["to_hidden"]) @ p["from_hidden"])
            previous[own] = r
    return decoded(p, v[asked[:, 0]], asked)


def dyrep(weights, past, asked):
    p, ties, began = weights["params"], [{} for _ in range(N)], {}
    z, psi = sigmoid(p["entity"]), np.exp(p["log_softness"][0])
    for t, ends in events_of(past):
        at_start, old, old_ties = began.setdefault(t, z.copy()), z.copy(), list(ties)
        for own, other, r, gap in ends:
            h = np.zeros(z.shape[1])
            if old_ties[other]:
                q = np.exp(log_softmax(np.array(list(old_ties[other].values()))))
                messages = at_start[list(old_ties[other])] @ p["neighbour_weight"] + p["neighbour_bias"]
                h = sigmoid(q[:, None] * messages).max(axis=0)
            z[own] = sigmoid(h @ p["from_neighbours"] + old[own] @ p["from_self"] + p["drift"] * gap + p["relation"][r])
            kept = [(partner, a) for partner, a in old_ties[own].items() if partner != other][: NEIGHBOURS - 1]
            intensity = psi * np.log1p(np.exp(np.hstack([old[own], old[other]]) @ p["affinity"] / psi))
            row = dict([(other, 1 / (len(kept) + 1) + intensity), *kept])
            ties[own] = {partner: a / sum(row.values()) for partner, a in row.items()}
    return decoded(p, z[asked[:, 0]], asked)
