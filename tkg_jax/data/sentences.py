"""Features from the names themselves, by a pretrained sentence model."""

from collections.abc import Iterable

from tkg_jax._util.errors import TkgError, import_extra, require
from tkg_jax.data.features import FeatureTable


def sentence_vectors(names: Iterable[str], model: str) -> FeatureTable:
    """Return a vector of length 1 for each name, to be given as `entity_features` or `relation_features`.

    It needs the extra `text`. Underscores are read as spaces.

    Args:
        names: such as a graph's `labels` or `relations`.
        model: a model of sentence-transformers: its name on Hugging Face, from which it is downloaded, or its folder.
    """
    distinct = sorted(set(names))
    require(distinct and not isinstance(names, str), "Give a list of names, such as a graph's labels.")
    library = import_extra("sentence_transformers", "text")
    try:
        encoder = library.SentenceTransformer(model)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TkgError(f"The model {model} cannot be loaded: {cause}. Check its name, or give its folder.") from None
    vectors = encoder.encode([name.replace("_", " ") for name in distinct], normalize_embeddings=True)
    return FeatureTable(tuple(distinct), vectors)
