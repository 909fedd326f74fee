"""The Wasserstein paper's Table III: generated against uniform negatives, on sparse facts with intervals.

The paper claims mean gains of 5.1% and 5.6%.
"""

from common import Experiment
from wgan_arms import CRITICS, REGULARISERS, compare_arms, make_table_parser

parser = make_table_parser(__doc__, ["yago11k", "wikidata12k"], CRITICS, seeds=1, trials=len(REGULARISERS))
compare_arms(Experiment(parser))
