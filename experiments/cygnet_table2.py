"""CyGNet's Table 2: the event graphs. `--data icews14s` repeats a published rerun with alpha 0.5."""

from common import make_parser, print_table, trained
from cygnet_protocol import HEADER, comparison

PUBLISHED = {
    "icews18": (46.69, 40.58, 49.82, 57.14),
    "icews14-renet": (48.63, 41.77, 52.50, 60.29),
    "gdelt": (50.92, 44.53, 54.69, 60.99),
    "icews14s": (49.12, None, None, None),
}

arguments = make_parser(__doc__, ["icews18", "icews14-renet", "gdelt"]).parse_args()
for data in arguments.data:
    run = trained(arguments, data, "cygnet", **({"alpha": 0.5} if data == "icews14s" else {}))
    print_table(HEADER, comparison(data, run, PUBLISHED.get(data)))
