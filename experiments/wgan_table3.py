"""The Wasserstein paper's Table III: generated against uniform negatives, on facts with intervals.

The paper claims mean gains of 5.1% and 5.6%. The published scores are those of each model's own recipe.
"""

from common import Experiment
from wgan_pairs import CRITICS, compare_samplers, make_wgan_parser

PUBLISHED = {
    "yago11k": {"ttranse": 10.8, "ta-distmult": 16.1, "de-simple": 15.1, "tero": 18.7, "telm": 19.1},
    "wikidata12k": {"ttranse": 17.2, "ta-distmult": 21.8, "tero": 29.9, "telm": 33.2},
}

parser = make_wgan_parser(__doc__, list(PUBLISHED), CRITICS)
parser.add_argument("--samplers", nargs="+", default=["uniform", "wgan"], help="also: self-adversarial, none")
compare_samplers(Experiment(parser), PUBLISHED)
