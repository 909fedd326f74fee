"""The wasserstein recipe on a model that brings no settings: the one of `docs/own-model.md`."""

import flax.linen as nn
from common import Experiment
from wgan_arms import compare_arms, make_table_parser

from tkg_jax.completion.scoring import Ids, Rows
from tkg_jax.models import ProductModel, register


class Seasonal(ProductModel):
    seasons: int = 7

    def setup(self) -> None:
        self.entity = self.param("entity", nn.initializers.normal(0.1), (self.sizes.entities, self.dim))
        self.relation = self.param("relation", nn.initializers.ones, (2 * self.sizes.relations, self.dim))
        self.season = self.param("season", nn.initializers.ones, (self.seasons, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(subject) * self.relation[relation] * self.season[time % self.seasons]


register("seasonal", Seasonal)
compare_arms(Experiment(make_table_parser(__doc__, ["icews14"], ["seasonal"], seeds=3, trials=1)))
