"""The columns of Tally's evidence.

The evidence is one array, [queries, 1 + candidates, columns]. A query's first row holds each column's total over all
entities, and what is known of the query itself. Each further row holds one candidate's counts, or zeros as padding.
Any added columns follow those of this file, and are zero in the first row.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

TallyBatch = tuple[Float[np.ndarray, "queries 1+candidates columns"], Int[np.ndarray, "queries candidates"]]
"""The evidence and the labels."""

CANDIDATES = 64
WIDTHS = CANDIDATES, 4 * CANDIDATES, 16 * CANDIDATES
"""The lengths that a list of candidates can have. Only a hub, with many partners at once, gets a longer one."""

SCALES = 0.5, 2, 8, 32, 128, 2048
"""A fact of age a counts exp(-(a - 1) / (scale * unit)). The unit of time follows the data."""
USUAL_SPAN = SCALES[0], SCALES[-1]
AGES = 1 + len(SCALES)
"""A count has a column for the facts at the asked time itself, and then one for each scale."""
SAME_TIME, LATEST, RECENT, WEEK, MONTH, SEASON, EVER = range(AGES)
"""The offsets of those columns. Their names assume a unit of one day."""

RULE_AGES = 4
"""A rule has a strength for facts at the asked time, up to one unit old, up to seven, and older."""

Kind = Literal["meetings", "rules", "timing", "hops", "names", "popularity"]

Ties = Literal["names", "ids"]
"""What is hashed to order the facts of one time. A table's ids follow its sorted names, so a later name moves them."""

COLUMNS_OF: dict[str, list[int]] = defaultdict(list)
"""The columns of each kind of evidence."""


NAMES: list[str] = []
"""The name of each column."""


def _take(
    kind: str,
    name: str,
    parts: Sequence[str] = (),
    names: list[str] = NAMES,
    columns_of: dict[str, list[int]] = COLUMNS_OF,
) -> int:
    """Reserve the next column for a kind of evidence, or one for each of the parts, and return the first."""
    first = len(names)
    names.extend([f"{name}: {part}" for part in parts] or [name])
    columns_of[kind] += range(first, len(names))
    return first


_BY_AGE = "same time", *(f"scale {scale}" for scale in SCALES)
_OF_OTHERS = "now", "lately", "long ago", "as asked", "unweighted"
_RULE_AGES = "same time", "up to 1", "up to 7", "older"

# Facts between the subject and the candidate: under any relation, under the asked one, and under its inverse.
MET = _take("meetings", "met", _BY_AGE)
MET_AS_ASKED = _take("meetings", "met as asked", _BY_AGE)
MET_INVERSELY = _take("meetings", "met inversely", _BY_AGE)

# The same facts, each weighted by its rule: "asked relation <- the fact's relation".
BY_LIFT = _take("rules", "by lift", _BY_AGE)
BY_CONFIDENCE = _take("rules", "by confidence", _BY_AGE)
BEST_RULE = _take("rules", "best rule")

# When those facts were.
NEARNESS = _take("timing", "nearness")
NEARNESS_AS_ASKED = _take("timing", "nearness as asked")
OLDEST_AS_ASKED = _take("timing", "oldest as asked")
GAP_AS_ASKED = _take("timing", "gap as asked")
"""The wait between the two latest facts under the asked relation."""
RUN_AS_ASKED = _take("timing", "run as asked")
"""The units of time in a row for which the fact under the asked relation held, up to its latest time."""
IN_CYCLE = _take("timing", "in cycle")
"""The count of facts on the asked weekday, hour of the day or month of the year."""
LATER = _take("timing", "later", ("soon", "within a month", "within a month, as asked"))
"""The counts of facts after the asked time: soon after, within a month, and the latter under the asked relation."""
INTERVALS = _take("timing", "intervals", ("end together", "meet", "overlap"))
"""The counts of intervals that end with the asked one, that meet it end to start, and that overlap it."""

# Facts between the candidate and others who stand close to the subject. Each has the same five columns.
NOW, LATELY, LONG_AGO, AS_ASKED, UNWEIGHTED = range(5)
OF_PARTNERS = _take("hops", "of partners", _OF_OTHERS)
OF_PEERS = _take("hops", "of peers", _OF_OTHERS)
"""A peer has met one of the subject's partners in the way that the subject has."""
OF_GROUP = _take("names", "of group", _OF_OTHERS)
"""A group shares a qualifier, as India and "Police (India)" do."""
SAME_GROUP = _take("names", "same group")
GROUP_MET = _take("names", "group met", ("latest", "within a week", "ever"))
"""The subject's facts with the candidate's group: at the latest times, within a week, and ever."""

OF_RELATION = _take("popularity", "of relation", _OF_OTHERS)
"""The candidate's counts as an answer among the asked relation's nearest facts."""
ACTIVITY = _take("popularity", "activity", _BY_AGE)
"""The candidate's counts over all its facts."""
POPULARITY = _take("popularity", "popularity", _BY_AGE)
"""The candidate's counts as an answer under the asked relation."""

IS_SUBJECT = _take("list", "is subject")
IS_LISTED = _take("list", "is listed")
PRIOR = _take("list", "prior")
"""The fixed score by which the candidates were chosen."""

COUNTS = PRIOR + 1
"""The columns from here on describe the query, and are zero for the candidates."""

_WAYS = "met", "met as asked", "met inversely"
RATES = len(_WAYS) * RULE_AGES + 1
REPEAT_RATES = _take("rules", "repeat rates", [*(f"{way}, {age}" for way in _WAYS for age in _RULE_AGES), "is subject"])
"""How often the relation's answer had been met in each of the three ways, by age; and how often it was the subject."""
STALENESS = _take("list", "staleness")
"""How long before the asked time the history ends."""

COLUMNS = STALENESS + 1

# The further columns of a stream. They come last, after any added ones, and the scorer reads them as it does those.

STREAM_NAMES: list[str] = []
STREAM_COLUMNS_OF: dict[str, list[int]] = defaultdict(list)
_take_further = partial(_take, names=STREAM_NAMES, columns_of=STREAM_COLUMNS_OF)

LATEST_FACTS = 1, 2, 4, 16, 64, 1500
WHOLE = 8
"""A share of 1 is written as this, which is the size of the other columns."""

MET_FURTHER = _take_further("meetings", "met", ("shortest", "shorter", "long", "longer", "longest"))
AMONG_LATEST = _take_further("timing", "share of the latest", [str(latest) for latest in LATEST_FACTS])
"""The candidate's share of so many of the subject's facts."""
PARTNER_ORDER = _take_further("timing", "order among partners")
"""One over the candidate's place among the subject's partners, the latest first."""
MEETING_NEARNESS = _take_further("timing", "nearness of meeting", ("latest", "second", "oldest", "latest as asked"))
CAME_NEXT = _take_further("timing", "came next", ("after the latest partner", "after another"))
ITS_SHARE = _take_further("timing", "subject's share of its facts")
ITS_ORDER = _take_further("timing", "subject's order in its facts")
ITS_PARTNER = _take_further("popularity", "nearness of its latest other partner", ("meeting", "first fact"))
WALKS = _take_further("hops", "walks", ("two hops", "two hops, lately", "three hops", "three hops, lately"))

_OF_AN_ENTITY = *(f"nearness of fact {n}" for n in LATEST_FACTS[:-1]), "of the first", "facts", "newcomers", "repeats"
FIRST_NEARNESS, FACTS, NEWCOMERS, REPEATS = range(len(_OF_AN_ENTITY))[-4:]
"""The last two are the shares of an entity's facts whose partner was new to the graph, and was the one before."""
OF_CANDIDATE = _take_further("popularity", "candidate", _OF_AN_ENTITY)
OF_SUBJECT = _take_further("timing", "subject", _OF_AN_ENTITY)
"""The columns from here on describe the subject, and are the same for all its candidates."""
REPLIES = _take_further("timing", "replies", ("count", "nearness"))
"""How many of the subject's latest facts followed a third entity's with the same partner, and how soon."""
