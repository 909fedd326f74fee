"""Tally's own explanations: how far an answer's score falls without a fact, or without a rule."""

import numpy as np
import pandas as pd

from tkg_jax.data.graph import OBJECT, RELATION, Facts, Side, orient
from tkg_jax.data.index import unpack
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.predictor import Effects, Explanation
from tkg_jax.tally.counting import OWN_FACTS
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.index import ID, TallyQuery, query_rows
from tkg_jax.tally.rules import ALL_FOLDS, RULE_AGE_LIMITS
from tkg_jax.tally.shortlists import ShortLister

_MEETINGS, _OTHERS = 20, 10
"""So many facts are left out in turn: between the two entities, and between the answer and a third one."""
_NOTICEABLE = 1e-3
"""A fact with a third entity is listed only if the score falls by more."""
_FEWEST_HITS = 3
"""A rule with fewer hits is not listed as a strong one."""


def explain(lister: ShortLister, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
    """Explain each fact as the answer for this side. A relation or a time is explained as the object is."""
    side = "subject" if side == "subject" else "object"
    subject, relation, answers, time = orient(facts, side).T
    queries = map(TallyQuery._make, lister.counter.ask(Queries(side, subject, relation, time, horizon)).tolist())
    return [_explain(lister, query, answer) for query, answer in zip(queries, answers.tolist(), strict=True)]


def _explain(lister: ShortLister, query: TallyQuery, answer: int) -> Explanation:
    counter, subject = lister.counter, query.subject
    own, of_answer = (counter.nearest_facts(entity, query, OWN_FACTS) for entity in (subject, answer))
    meetings = own[own[:, OBJECT] == answer]
    third, group = of_answer[:, OBJECT], counter.index.group
    is_close = np.isin(third, own[:, OBJECT]) | (group[third] == group[subject])
    is_as_asked = of_answer[:, RELATION] == (query.relation + counter.index.relations) % (2 * counter.index.relations)
    others = of_answer[(third != subject) & (is_close | is_as_asked)][:_OTHERS]
    direct = pd.unique(meetings[:_MEETINGS, ID])
    ids, rules = pd.unique(np.append(direct, others[:, ID])), pd.unique(meetings[:, RELATION])

    changes = [*(("hidden", fact) for fact in ids), *(("muted", seen) for seen in rules), ("unmet", answer)]
    variants = query_rows(**query._asdict()).repeat(1 + len(changes))
    for row, (field, value) in enumerate(changes, 1):
        variants[field][row] = value
    lists = lister(variants)
    scores = lists.at(np.arange(len(variants)), np.full(len(variants), answer))
    of_facts, of_rules, (of_all_meetings,) = np.split(scores[0] - scores[1:], [len(ids), -1])
    by_fall, rules_by_fall = (np.argsort(-falls, kind="stable") for falls in (of_facts, of_rules))
    by_fall = by_fall[(by_fall < len(direct)) | (of_facts[by_fall] > _NOTICEABLE)]
    effects = Effects(
        facts=counter.facts[ids[by_fall]],
        of_facts=of_facts[by_fall],
        rules=[rule_text(counter, query.relation, seen) for seen in rules[rules_by_fall]],
        of_rules=of_rules[rules_by_fall],
        note=_note(counter, subject, has_history=len(own) > 0, is_listed=answer in lists.entity[lists.query == 0]),
    )
    copy = -np.expm1(-max(of_all_meetings, 0))
    return Explanation(counter.facts[pd.unique(meetings[:, ID])], copy, effects=effects)


def _note(counter: EvidenceCounter, subject: int, has_history: bool, is_listed: bool) -> str:
    if not has_history:
        name = counter.graph.labels[subject]
        return f"{name} has no history, so this is the tail's ranking: by popularity, and by any group that it has."
    return "" if is_listed else "This answer is outside the short list, and has the tail's ranking: by its activity."


def rule_text(counter: EvidenceCounter, asked: int, seen: int) -> str:
    """Write out the rule of two directed relations, from the side of the fact that it predicts."""
    names, count = counter.graph.relations, counter.index.relations
    first, second = "XY" if (asked < count) == (seen < count) else "YX"
    return f"X | {names[asked % count]} | Y <- {first} | {names[seen % count]} | {second}"


def strongest_rules(counter: EvidenceCounter, relation: int | None) -> pd.DataFrame:
    """List the rules by their hits times the log of their lift, each at its strongest age and side."""
    rules = counter.rules
    lift, confidence = rules.lift[ALL_FOLDS, :-1], rules.confidence[ALL_FOLDS, :-1]
    is_wanted = (relation is None) | (unpack(rules.pair)[0] % counter.index.relations == relation)
    rule, age = np.nonzero((rules.hits >= _FEWEST_HITS) & (lift > 1) & is_wanted[:, None])
    asked, seen = unpack(rules.pair[rule])
    _, latest, week = (f"{limit * counter.index.unit:g}" for limit in RULE_AGE_LIMITS)
    ages = "same period", f"up to {latest} apart", f"up to {week} apart", f"over {week} apart"
    table = pd.DataFrame(
        {
            "rule": [rule_text(counter, *pair) for pair in zip(asked, seen, strict=True)],
            "asked": np.where(asked < counter.index.relations, "Y", "X"),
            "when": np.array(ages)[age],
            "confidence": confidence[rule, age],
            "lift": lift[rule, age],
            "hits": rules.hits[rule, age],
        }
    )
    strength = table["hits"] * np.log(table["lift"])
    return table.iloc[np.argsort(-strength, kind="stable")].drop_duplicates("rule").reset_index(drop=True)
