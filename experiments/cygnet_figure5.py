"""CyGNet's Figure 5: scores against alpha, a run for each value."""

from pathlib import Path

from common import make_parser, print_table, trained
from cygnet_protocol import HEADER, PAPER, comparison
from matplotlib.figure import Figure

# The paper gives numbers only for the points that are also in its Table 5.
PUBLISHED_MRR = {0.0: 34.58, 0.8: 46.69, 1.0: 42.60}

parser = make_parser(__doc__, ["icews18"])
parser.add_argument("--alphas", nargs="+", type=float, default=[step / 10 for step in range(11)])
arguments = parser.parse_args()
for data in arguments.data:
    published, rows = PUBLISHED_MRR if data == "icews18" else {}, []
    for alpha in arguments.alphas:
        rows += comparison(str(alpha), trained(arguments, data, "cygnet", alpha=alpha), None)
    table = [[*row, published.get(float(row[0])) if row[1] == PAPER else None] for row in rows]
    print_table(["alpha", *HEADER[1:], "published MRR"], table)

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="alpha", ylabel="test MRR (%)", title=Path(data).name)
    for protocol in dict.fromkeys(row[1] for row in rows):
        axes.plot(arguments.alphas, [float(row[2]) for row in rows if row[1] == protocol], ".-", label=protocol)
    if published:
        axes.plot(list(published), list(published.values()), "k*", label="published")
    axes.legend()
    figure.savefig(path := arguments.runs / f"cygnet-figure5-{Path(data).name}.png", dpi=150)
    print(f"Wrote {path}")
