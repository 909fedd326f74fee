"""TNTComplEx, from Lacroix et al., 2020: TComplEx in which each relation also has a part that ignores time.

f = Re sum(s * (r * t + r') * conj(o))
"""

from typing import ClassVar

from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed_moduli, multiply, small
from tkg_jax.completion.models.tcomplex import TComplEx
from tkg_jax.completion.scoring import Ids, Recipe, Rows

_PUBLISHED = dict(epochs=50, batch_size=1000, optimizer="adagrad", learning_rate=0.1)


class TNTComplEx(TComplEx):
    defaults: ClassVar[Recipe] = dict(dim=156, batch_size=1000, n3=0.01, smoothness=0.01)
    published: ClassVar = {
        "icews14": dict(_PUBLISHED, dim=156, n3=0.01, smoothness=0.01),
        "icews05-15": dict(_PUBLISHED, dim=128, n3=0.001, smoothness=1.0),
    }

    def setup(self) -> None:
        super().setup()
        self.static_relation = self.param("static_relation", small, self.relation.shape)

    def _time_initialiser(self) -> Initializer:
        """Start the times near zero at any width, since the static relation already leads the weights away from it."""
        return small

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(multiply(subject, self.timed_relation(relation, time) + self.static_relation[relation]))

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        static = cubed_moduli(subject) + cubed_moduli(self.static_relation[relation]) + cubed_moduli(answer)
        return super().n3(subject, relation, time, answer) + static
