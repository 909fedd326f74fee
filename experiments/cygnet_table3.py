"""CyGNet's Table 3: WIKI and YAGO."""

from common import make_parser, print_table, trained
from cygnet_protocol import HEADER, comparison

PUBLISHED = {"wiki": (45.50, 41.73, 50.79, 52.80), "yago": (63.47, 60.04, 65.71, 68.95)}

arguments = make_parser(__doc__, ["wiki", "yago"]).parse_args()
for data in arguments.data:
    print_table(HEADER, comparison(data, trained(arguments, data, "cygnet"), PUBLISHED.get(data)))
