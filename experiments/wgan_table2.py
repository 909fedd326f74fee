"""The Wasserstein paper's Table II: generated against uniform negatives, on event graphs.

The paper claims mean gains of 2.3, 2.0 and 1.3 points. The published scores are those of each model's own recipe.
"""

from common import Experiment
from wgan_pairs import CRITICS, compare_samplers, make_wgan_parser

PUBLISHED = {
    "icews14": dict(zip(CRITICS, (25.5, 47.7, 52.6, 56.2, 62.5, 61.5), strict=True)),
    "icews05-15": dict(zip(CRITICS, (27.1, 47.4, 51.3, 58.6, 67.8, 66.7), strict=True)),
    "gdelt500": dict(zip(CRITICS, (11.5, 20.6, 23.0, 24.5, 35.0, 35.2), strict=True)),
}

parser = make_wgan_parser(__doc__, list(PUBLISHED), CRITICS)
parser.add_argument("--samplers", nargs="+", default=["uniform", "wgan"], help="also: self-adversarial, none")
compare_samplers(Experiment(parser), PUBLISHED)
