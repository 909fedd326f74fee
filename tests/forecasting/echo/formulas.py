"""Echo's equations in float64, over dense counts and for one query at a time. It shares no library code."""

import zlib

import numpy as np

from tests.forecasting.small import NAMES, N, R
from tests.helpers import log_softmax

SCALES = np.array([0.5, 2, 7, 30, 120, 10_000])
GROUPS = "Elm", "Elm", "Elm", "Ash", "Ash", "Court", "Mayor", "Press", "Elm"
WORDS = np.zeros((N, 4096))
for _row, _name in zip(WORDS, NAMES, strict=True):
    for _word in ("navy", "court", "elm", "ash", "mayor", "press"):
        _row[1 + zlib.crc32(_word.encode()) % 4095] = _word in _name.lower()


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def relu(x):
    return np.maximum(x, 0)


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def lenient_loss(logits, answers, leniency, log_weight=0):
    p = np.exp(log_softmax(logits / (1 - leniency) + log_weight))[np.arange(len(answers)), answers]
    return np.mean((1 - p**leniency) / leniency if leniency else -np.log(p))


class Formulas:
    """`facts` include their inverses. `weight` is what each entity counts as a partner, under a sample."""

    def __init__(self, params, facts, cutoff, settings, weight=1.0):
        self.p, self.cutoff, self.settings, self.without = params["params"], cutoff, settings, settings.without
        self.weight = weight * np.ones(N)
        self.past = past = np.unique(facts[facts[:, 3] < cutoff], axis=0)
        self.counts = np.zeros((N, 2 * R, N, 6))
        np.add.at(self.counts, tuple(past[:, :3].T), np.exp(-(cutoff - past[:, 3:] - 1) / SCALES))
        self.roles, self.activity = np.log1p(self.counts.sum(axis=0)), np.log1p(self.counts.sum(axis=(0, 1)))
        for c in range(N if settings.candidates else 0):
            in_order = dict.fromkeys(r for _, _, r in sorted((t, s, r) for s, r, o, t in past.tolist() if o == c))
            self.roles[list(in_order)[7:], c] = 0

        p, self.is_known = self.p["describe"], self.activity.any(axis=1)[:, None]
        self.words = WORDS * ((WORDS * self.is_known).sum(axis=0) > 1)
        profile = np.einsum("rnk,rkd->nd", self.roles[..., 1::2], p["role"]["rows"])
        profile += dense(p["Dense_0"], self.activity / 3)
        if self.without != "names":
            profile += 3 * self.words @ p["word"]["rows"]
        self.vectors = 0.3 * dense(p["Dense_1"], gelu(profile))
        if self.without != "embeddings":
            self.vectors += p["entity"]["rows"] * self.is_known

    def pair(self, s, r):
        counts = np.hstack([self.counts[s].sum(axis=0), self.counts[s, r]])
        return counts, counts / (counts.sum(axis=0) + 1e-6)

    def paths(self, s, r):
        """Each as (source, window, its partner if it has one, time, end, relation)."""
        closeness = self.pair(s, r)[1][:, [1, 3, 5, 9]].sum(axis=1)
        partners = [c for c in np.argsort(-closeness)[:4] if closeness[c]]
        group = [e for e in range(N) if GROUPS[e] == GROUPS[s] and self.without != "groups"]
        for source, (members, partner) in enumerate([([s], None), (group, None), *(([c], c) for c in partners)]):
            facts = sorted((t, c, met) for e, met, c, t in self.past.tolist() if e in members)
            for window, listed in enumerate([facts, [fact for fact in facts if fact[2] == r]]):
                yield from ((source, window, partner, *fact) for fact in listed[-16:])

    def logits(self, s, r, time):
        """All of them, and what they would be without the copy mode."""
        p, vectors, activity, (pair, shares) = self.p, self.vectors, self.activity, self.pair(s, r)
        weighted, relation = shares * self.weight[:, None], 3 * p["ask"]["relation"]["rows"][r]
        staleness = min(time - self.cutoff, self.settings.max_staleness)
        situation = np.hstack([relation, np.log1p(pair.sum(axis=0)) / 3, np.log1p(staleness)])
        means = [] if self.without == "partners" else [weighted[:, 1] @ vectors, weighted[:, 9] @ vectors]
        hidden = gelu(dense(p["ask"]["Dense_0"], np.hstack([vectors[s], situation, *means])))
        query = vectors[s] * relation + dense(p["ask"]["Dense_1"], hidden)
        context = np.hstack([situation, query / 10])

        popularity, tables = np.zeros(N), p["describe"]
        if self.without != "popularity":
            popularity = self.roles[r] @ (tables["popularity"] + tables["own_popularity"]["rows"][r])
        generation = np.where(self.is_known, vectors, tables["unseen"]["rows"]) @ query + popularity
        generation += activity @ dense(p["activity_weights"], context)
        generation[s] += 3 * dense(p["own_logit"], context)[0]
        if self.without != "names":
            gates = 1 + dense(p["compare_names"]["Dense_0"], context)
            bag = gates[0] * self.words[s] + weighted[:, [1, 5, 9]] @ gates[1:] @ self.words
            importance = 0.3 + 3 * p["compare_names"]["importance"]["rows"][:, 0]
            generation += (self.words * self.is_known) @ (bag * importance)

        evidence, uncopied = [np.log1p(pair), np.sqrt(shares), activity / 3, generation / 5], generation
        if self.settings.hops == 2:
            paths, hop = self.second_hop(s, r, context, generation)
            evidence, uncopied = [*evidence, paths], generation + hop
        if self.without == "copy":
            return uncopied, uncopied
        if self.without != "edges":
            evidence.append([self.edges(s, r, c, context) for c in range(N)])
        evidence, copy = np.column_stack([*evidence, dense(p["read_partner"], vectors), popularity / 3]), p["copy_mode"]
        d = relu(dense(copy["Dense_0"], evidence) + dense(copy["Dense_1"], context))
        mixed = dense(copy["Dense_2"], d) + dense(copy["partners"], np.hstack([weighted[:, 1] @ d, context]))
        return uncopied + pair.any(axis=1) * dense(copy["Dense_3"], d + relu(mixed))[:, 0], uncopied

    def second_hop(self, s, r, context, generation):
        p, (pair, shares), width = self.p["second_hop"], self.pair(s, r), self.settings.path_dim
        summed, reached = np.zeros((N, width)), np.zeros(N, bool)
        for source, window, partner, t, c, met in self.paths(s, r):
            of_source = dense(p["source"], context).reshape(6, 2, width)[source]
            if partner is not None:
                first_hop = np.hstack([np.log1p(pair[partner]), np.sqrt(shares[partner])])
                of_source += dense(p["first_hop"], first_hop).reshape(2, width)
            z = np.array([np.log(self.cutoff - t) / 3, 1 / (self.cutoff - t), met == r, abs(met - r) == R])
            summed[c] += relu(of_source[window] + dense(p["fact"], z) + 3 * p["relation"]["rows"][met])
            reached[c] = True
        paths = summed / np.sqrt(1 + summed)
        hidden = dense(p["summed"], paths) + dense(p["end"], np.column_stack([self.activity / 3, generation / 5]))
        return paths, reached * dense(p["logit"], relu(hidden + dense(p["context"], context)))[:, 0]

    def edges(self, s, r, c, context):
        p, past, summed = self.p["read_edges"], self.past, np.zeros(self.settings.edge_dim)
        for met in np.flatnonzero(self.counts[s, :, c].any(axis=1)):
            ages = self.cutoff - past[(past[:, :3] == (s, met, c)).all(axis=1), 3]
            age, same, inverse = ages[-1], met == r, abs(met - r) == R
            timing = np.log(age) / 3, 1 / age, np.log(ages[0]) / 3, np.log1p(ages[-2:][0] - age) / 3
            flags = same, same / age, inverse, inverse / age
            x = np.hstack([np.log1p(self.counts[s, met, c]), timing, flags, 3 * p["rule"]["rows"][r, met]])
            a, a_gate = np.split(dense(p["Dense_0"], context), 2)
            b, b_gate = np.split(3 * p["relation"]["rows"][met], 2)
            summed += relu(dense(p["Dense_1"], x) + a + b) * (1 + a_gate * b_gate)
        return summed / np.sqrt(1 + abs(summed))

    def of_queries(self, subjects, relations, time):
        return np.swapaxes([self.logits(s, r, time) for s, r in zip(subjects, relations, strict=True)], 0, 1)
