"""CyGNet's Table 4: subjects and objects apart."""

from common import make_parser, print_table, trained
from cygnet_protocol import HEADER, comparison

PUBLISHED = {("wiki", "subject"): (37.80, None, 42.20, 49.97), ("wiki", "object"): (53.04, None, 53.85, 55.91)}

arguments = make_parser(__doc__, ["wiki"]).parse_args()
for data in arguments.data:
    run = trained(arguments, data, "cygnet")
    for side in "subject", "object":
        print_table(HEADER, comparison(f"{data} {side}s", run, PUBLISHED.get((data, side)), [side]))
