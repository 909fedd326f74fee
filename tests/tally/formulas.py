"""Tally in plain float64 NumPy, for graphs so small that a query reads all their facts."""

import numpy as np

from tests.helpers import log_softmax
from tkg_jax.tally import columns as col


def decay(age, unit):
    return np.array([age == 0, *((age > 0) * np.exp(-max(age - 1, 0) / (scale * unit)) for scale in col.SCALES)])


def age_class(age, unit):
    return 0 if age == 0 else 1 if age <= unit else 2 if age <= 7 * unit else 3


def directed(facts, relations):
    return [(s, r, o, t) for s, r, o, t in facts.tolist()] + [(o, r + relations, s, t) for s, r, o, t in facts.tolist()]


def rules_of(facts, relations, unit, completes, asked_in):
    """Lift and confidence by (asked, seen, age), and the repeat rates, over the facts that `asked_in` picks."""
    counts, repeats = np.zeros((3, 2 * relations, 2 * relations, 4)), np.zeros((2 * relations, 14))
    for fact in filter(asked_in, facts.tolist()):
        others = directed(facts[(facts != fact).any(axis=1)], relations)
        for s, r, o, t in directed(np.array([fact]), relations):
            read = [(p, c, age_class(abs(t - k), unit)) for a, p, c, k in others if a == s and (completes or k < t)]
            flags = np.zeros(14)
            for p, c, age in read:
                partners = [partner for _, partner, other in read if other == age]
                counts[:, r, p, age] += np.array([c == o, partners.count(o) / len(partners), 1]) / len(partners) ** 0.5
                if c == o:
                    flags[[age, 4 + age, 8 + age]] += 1, p == r, p == (r + relations) % (2 * relations)
            repeats[r] += np.append(flags[:12] > 0, [s == o, 1])
    hits, expected, seen = counts
    is_rule = hits.any(axis=2, keepdims=True)
    usual = hits.sum(axis=(0, 1)) / ((seen * is_rule).sum(axis=(0, 1)) + 1)
    lift = np.where(is_rule, (hits + 0.5) / (expected + 0.5), 0.5)
    confidence = np.where(is_rule, (hits + 2 * usual) / (seen + 2), usual / 2)
    rates = (repeats[:, :13] + 3 * repeats[:, :13].sum(axis=0) / repeats[:, 13].sum()) / (repeats[:, 13:] + 3)
    return lift, confidence, rates


def evidence_of(facts, group, relations, unit, cycle, completes, rules, s, r, t, cutoff, strength=None):
    """The first row, and a row for each entity. `strength` has an entry for each fact."""
    strength = np.ones(len(facts)) if strength is None else strength
    strength = dict(zip(directed(facts, relations), np.tile(strength, 2), strict=True))
    read = [(*fact, abs(cutoff - fact[3])) for fact in directed(facts, relations) if completes or fact[3] < cutoff]
    x, inverse, (lifts, confidences, rates) = (
        np.zeros((len(group), col.COLUMNS)),
        (r + relations) % (2 * relations),
        rules,
    )
    x[s, [col.IS_SUBJECT, col.IS_LISTED]] = 1
    for _, p, c, k, age in (fact for fact in read if fact[0] == s):
        w, rule = decay(age, unit), (r, p, age_class(age, unit))
        columns = col.MET, col.MET_AS_ASKED, col.MET_INVERSELY, col.BY_LIFT, col.BY_CONFIDENCE
        for column, weight in zip(columns, (1, p == r, p == inverse, lifts[rule], confidences[rule]), strict=True):
            x[c, column : column + 7] += strength[s, p, c, k] * weight * w
        best, near = [col.BEST_RULE, col.NEARNESS, col.NEARNESS_AS_ASKED, col.IS_LISTED], 30 / (1 + age / unit)
        x[c, best] = np.maximum(x[c, best], [5 * confidences[rule], near, near * (p == r), 1])
        x[c, col.IN_CYCLE] += w[4] * ((t - k) % cycle == 0)
        x[c, col.LATER : col.LATER + 3] += (k > t) * np.array([w[2], w[4], w[4] * (p == r)])
    for c in range(len(group)):
        if ages := sorted({age / unit for a, p, o, k, age in read if (a, p, o) == (s, r, c) and k < cutoff}):
            x[c, col.OLDEST_AS_ASKED], x[c, col.GAP_AS_ASKED] = ages[-1], ages[min(1, len(ages) - 1)] - ages[0]
            for age in ages:
                x[c, col.RUN_AS_ASKED] += age < ages[0] + x[c, col.RUN_AS_ASKED] + 0.5

    def count_others(chosen, column, weight):
        for _, p, c, _, age in (fact for fact in chosen if s not in (fact[0], fact[2])):
            w, x[c, col.IS_LISTED] = decay(age, unit), 1
            weighted = [w[0] + 0.3 * w[1], w[2], w[0] + w[6], (w[0] + w[5]) * (p == r)]
            x[c, column : column + 5] += [*(weight * np.array(weighted)), w[3]]

    close = x[:, col.BY_LIFT : col.BY_LIFT + 7] @ [1, 0, 1, 0, 0.2, 0, 0.02] * (np.arange(len(group)) != s)
    alike = np.zeros(len(group))
    for partner in np.flatnonzero(close):
        weight, chosen = 3 * close[partner] / close.sum(), [fact for fact in read if fact[0] == partner]
        count_others(chosen, col.OF_PARTNERS, weight)
        met_by = min((k >= cutoff, age, p) for a, p, c, k, age in read if (a, c) == (s, partner))[2]
        for _, p, c, _, age in chosen:
            if c != s and p == (met_by + relations) % (2 * relations):
                alike[c] += weight * (decay(age, unit) @ [1.1, 0, 0, 1, 0, 0, 0.1]) / len(chosen)
    for peer in np.flatnonzero(alike):
        count_others([fact for fact in read if fact[0] == peer], col.OF_PEERS, 3 * alike[peer] / alike.sum())
    count_others([fact for fact in read if group[fact[0]] == group[s]], col.OF_GROUP, 1)
    count_others([fact for fact in read if fact[1] == r], col.OF_RELATION, 1)

    shares = x / (x.sum(axis=0) + 1)
    x[:, col.PRIOR] = shares[:, col.BY_LIFT : col.BY_LIFT + 7] @ [1, 0, 1, 0, 0, 1, 0.3]
    x[:, col.PRIOR] += (
        shares[:, col.MET_AS_ASKED + 1] + shares[:, col.MET_AS_ASKED + 6] + 0.01 * shares[:, col.IS_SUBJECT]
    )
    far = [col.OF_PARTNERS + 2, col.OF_PEERS + 3, col.OF_RELATION + 2, col.OF_GROUP + 2, col.OF_GROUP + 3]
    x[:, col.PRIOR] += shares[:, far] @ [0.2, 0.2, 0.3, 0.4, 0.2]
    for _, p, c, _, age in read:
        x[c, col.ACTIVITY : col.ACTIVITY + 7] += decay(age, unit)
        x[c, col.POPULARITY : col.POPULARITY + 7] += decay(age, unit) * (p == r)
    totals = x.sum(axis=0)
    met = np.column_stack([x[:, col.MET] + x[:, col.MET + 1], x[:, col.MET + 3], x[:, col.MET + 6]])
    x[:, col.GROUP_MET : col.GROUP_MET + 3], totals[col.GROUP_MET : col.GROUP_MET + 3] = (
        (group[:, None] == group) @ met,
        met.sum(0),
    )
    x[:, col.SAME_GROUP], totals[col.SAME_GROUP] = group == group[s], 1
    totals[col.REPEAT_RATES : col.REPEAT_RATES + 13], totals[col.STALENESS] = rates[r], (t - cutoff) / unit
    return totals, x


def step(params, evidence, labels, leniency):
    """The log probabilities of the candidates and of the tail, and the loss."""

    def layer(name, inputs):
        return inputs @ params["params"][name]["kernel"] + params["params"][name].get("bias", 0)

    results = []
    for (totals, *rows), label in zip(evidence.astype(np.float64), labels, strict=True):
        is_listed = np.array(rows)[:, col.IS_LISTED] > 0
        x, label = np.array(rows)[is_listed, : col.COUNTS], label[is_listed]
        z = layer("context", np.append(np.log1p(totals) / 3, 2 * totals[col.REPEAT_RATES : col.REPEAT_RATES + 13]))
        context = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
        h = layer("counts", np.log1p(x) / 2) + layer("shares", 2 * np.sqrt(x / (totals[: col.COUNTS] + 0.05)))
        h = np.maximum(h + layer("shift", context), 0) * (1 + layer("gate", context))
        summary = np.append(np.exp(log_softmax(layer("attention", h)[:, 0])) @ h, context)
        logits = layer("logit", h + np.maximum(layer("mix", h) + layer("field", summary), 0))[:, 0]
        logits, unlisted = logits + np.log(x[:, col.PRIOR] + 1e-4) / 2, 1 / (1 + np.exp(-layer("tail", summary)[0]))
        loss = -0.1 * np.log(1 - unlisted if 1 in label else unlisted)
        if 1 in label:
            sharp = np.exp(log_softmax(logits[label >= 0] / (1 - leniency)))
            loss += (1 - sharp[label[label >= 0] == 1][0] ** leniency) / leniency
        results.append((log_softmax(logits) + np.log(1 - unlisted), np.log(unlisted), loss))
    listed, tails, losses = zip(*results, strict=True)
    return np.concatenate(listed), np.array(tails), np.mean(losses)
