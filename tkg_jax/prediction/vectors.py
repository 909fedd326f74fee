"""A run's embeddings, with their names."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from tkg_jax._util.errors import require, require_choice
from tkg_jax.prediction.queries import BLANK, time_id
from tkg_jax.predictor import HasEmbeddings
from tkg_jax.runs.run import RunOrPath, ready_to_answer


def embeddings(run: RunOrPath, of: Literal["entities", "relations"] = "entities", *, time: Any = None) -> pd.DataFrame:
    """A row of numbers for each name.

    Args:
        run: a run, or its folder.
        of: entities or relations.
        time: the date at which the model sees the entities. By default, the latest.
    """
    require_choice("kind of embedding", of, ("entities", "relations"))
    require(of == "entities" or time is None, "Relations are exported without time. Leave the time out.")
    run = ready_to_answer(run)
    step, predictor = time_id(run.graph, time), HasEmbeddings.of(run.predictor)
    if of == "entities":
        names = run.graph.labels
        vectors = predictor.entity_vectors(None if step == BLANK else step)
    else:
        names = run.graph.relations
        vectors = predictor.relation_vectors()[: len(names)]
    return pd.DataFrame(np.array(vectors).reshape(len(names), -1), pd.Index(names, name="name"))
