"""Features of entities and relations: rows of numbers, keyed by name."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import TkgError, import_extra, require


@dataclass(frozen=True)
class FeatureTable:
    """A row of numbers for each name. It may hold names that the graph has not met yet. Equal tables hash alike.

    Attributes:
        names: distinct names. Where entities have kinds, a name may be written as `kind:name`.
        values: their rows, as float32.
        columns: the names of the columns, or nothing for plain vectors.
    """

    names: tuple[str, ...] = field(default=(), repr=False)
    values: Float[np.ndarray, "names width"] = field(
        default_factory=lambda: np.zeros((0, 0)), repr=False, compare=False
    )
    columns: tuple[str, ...] = field(default=(), repr=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        names, columns = tuple(map(str, self.names)), tuple(map(str, self.columns))
        values = np.array(self.values, "<f4", order="C")
        require(
            values.ndim == 2 and len(values) == len(names) and len(columns) in (0, values.shape[1]),
            f"The features of {len(names):,} names must have shape [{len(names)}, {len(columns) or 'width'}], "
            f"not {list(values.shape)}.",
        )
        require(len(set(names)) == len(names), "A name has two rows of features. Keep one.")
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            raise TkgError(f"The features of {names[row]!r} hold {values[row, column]}. Give finite numbers.")
        values.flags.writeable = False
        digest = hashlib.sha256(json.dumps([names, columns]).encode())
        digest.update(values.tobytes())
        vars(self).update(names=names, values=values, columns=columns, digest=digest.hexdigest())

    def __len__(self) -> int:
        return len(self.names)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def positions(self, names: Sequence[str]) -> Int[np.ndarray, " names"]:
        """Return the row of each name, or -1."""
        return np.array([self._position.get(name, -1) for name in names], int)

    def rows(self, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
        """Return the features of these names. A name that the table lacks gets zeros."""
        positions = self.positions(names)
        rows = np.zeros((len(names), self.width), np.float32)
        rows[positions >= 0] = self.values[positions[positions >= 0]]
        return rows

    @cached_property
    def _position(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}


@dataclass(frozen=True)
class Features:
    """A graph's features by id, as its models get them. Compiled code can depend on it."""

    entity_table: FeatureTable = FeatureTable()
    relation_table: FeatureTable = FeatureTable()
    entities: tuple[str, ...] = field(default=(), repr=False)
    """Each entity's name in the table."""
    relations: tuple[str, ...] = field(default=(), repr=False)

    def missing(self, part: str) -> int:
        """Count the names that have no row in the `entity_features`, or in the `relation_features`."""
        if part == "entity_features":
            return int(np.sum(self.entity_table.positions(self.entities) < 0))
        return int(np.sum(self.relation_table.positions(self.relations) < 0))

    def of_entities(self, rows: int) -> Float[np.ndarray, "rows width"]:
        """Return a row for each entity, and then zeros for padding."""
        _require_table(self.entity_table, "entity")
        return np.pad(self.entity_table.rows(self.entities), ((0, rows - len(self.entities)), (0, 0)))

    def of_relations(self, rows: int) -> Float[np.ndarray, "rows width"]:
        """Return a row for each relation id below `rows`. An inverse has its relation's row."""
        _require_table(self.relation_table, "relation")
        return self.relation_table.rows(self.relations)[np.arange(rows) % len(self.relations)]


def _require_table(table: FeatureTable, part: str) -> None:
    require(
        table,
        f"The model reads {part} features, and the graph has none. Give a table of them with --{part}-features.",
    )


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
