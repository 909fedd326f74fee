from dataclasses import replace

import numpy as np

from tests.forecasting.small import FACTS, small
from tests.helpers import graph_of
from tkg_jax.forecasting.history.qualifiers import name_parts
from tkg_jax.tally.evidence import EvidenceCounter

NAMES = (
    "Militia (Houthis) (Yemen)", "Yemen", "Houthis", "Army_(New_Zealand)", "New Zealand",
    "Awami (People's) League", "People's", "Police (Yemen)", "Militia",
)  # fmt: skip
GROUPS = np.array([0, 0, 2, 3, 3, 5, 6, 0, 8])


def test_tally_and_echo_group_names_by_the_parentheses_that_end_them():
    of_tally = EvidenceCounter(replace(graph_of(FACTS), entities=NAMES)).index.group
    of_echo = small("echo", entities=NAMES).networks.by_side[None].view().index(FACTS, NAMES).tables.paths.group
    for group in of_tally, of_echo:
        np.testing.assert_array_equal(group[:, None] == group, GROUPS[:, None] == GROUPS)


def test_the_parts_that_index_saved_weights_stay_those_of_the_first_parentheses():
    part, is_qualified = name_parts(NAMES, "first")
    assert part[[0, 2, 5, 6, 7, 8]].tolist() == [[0, 1], [1, 1], [10, 11], [11, 11], [14, 2], [0, 0]]
    assert np.flatnonzero(is_qualified).tolist() == [0, 3, 5, 7]
