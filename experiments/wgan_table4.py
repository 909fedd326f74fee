"""The Wasserstein paper's Table IV: each critic against each backbone of the generator."""

from common import percent, print_table
from wgan_pairs import CRITICS, make_wgan_parser, run_with

import tkg_jax

BACKBONES = CRITICS[:3]

arguments = make_wgan_parser(__doc__, ["icews14"], BACKBONES).parse_args()
for data in arguments.data:
    rows = []
    for model in arguments.models:
        for backbone in BACKBONES:
            run = run_with(arguments, data, model, "wgan", backbone=backbone)
            rows.append([model, backbone, *percent(tkg_jax.evaluate(run).metrics)])
    print_table([f"critic on {data}", "backbone", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
