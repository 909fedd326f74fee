"""The Wasserstein paper's Table II: generated against uniform negatives, on event graphs.

The paper claims mean gains of 2.3 and 2.0 points, and 1.3 on gdelt500.
"""

from common import Experiment
from wgan_arms import CRITICS, compare_arms, make_table_parser

compare_arms(Experiment(make_table_parser(__doc__, ["icews14", "icews05-15"], CRITICS, seeds=3, trials=1)))
