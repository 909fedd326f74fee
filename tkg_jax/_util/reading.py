"""The options for reading and splitting tables. They are outside `data`, so that `--help` need not import pandas."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tkg_jax._util.errors import require, require_choice

ROLES = ("subject", "relation", "object", "time", "start", "end")
KIND_ROLES = "subject_kind", "object_kind"
COLUMN_ROLES = *ROLES, *KIND_ROLES, "weight"
FEATURE_TABLES = "entity_features", "relation_features"
"""The options that name tables of features. They apply to any data, and are not saved with the other options."""
SPLITTING = "split", "valid_share", "test_share", "valid_from", "test_from"
"""The options that set the split. They apply to built-in data sets as well as to tables."""
FIXED_BY_A_RUN = "period", "tgb", *SPLITTING
"""The options that cannot be given for a run that exists already."""
TEXT_LISTS = "missing", "as_name"
"""The options that may be repeated. Values given to `observe` are added to those saved with the run."""
NOBODY = "(nobody)"


def _option(explanation: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": explanation})


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to turn tables into a graph. Each field is a keyword of `load` and a command-line option."""

    subject_column: str | None = _option("The subjects' column, by name or by number from 1.")
    relation_column: str | None = _option("The relations' column.")
    object_column: str | None = _option("The objects' column.")
    time_column: str | None = _option("The column of times, for facts at a point in time.")
    start_column: str | None = _option("The column of starts, for facts that hold over an interval.")
    end_column: str | None = _option("The column of ends.")
    weight_column: str | None = _option("The column of weights, such as a number of events. Default: 1 for each row.")
    implied_relation: str | None = _option("The relation of every fact, for a table without a relation column.")
    subject_kind: str | None = _option("The kind of every subject, such as user. Kinds keep equal names apart.")
    object_kind: str | None = _option("The kind of every object, such as item.")
    subject_kind_column: str | None = _option("The column that holds each subject's kind.")
    object_kind_column: str | None = _option("The column that holds each object's kind.")
    no_header: bool = _option("The first row is data. Give the columns by number.", False)
    sheet: str | None = _option("The sheet of an Excel workbook.")
    encoding: str | None = _option("The encoding of a text file that is not UTF-8, such as cp1252 or utf-16.")
    date_format: str | None = _option("Such as %d/%m/%Y, step, year, seconds, excel, unix or unix-ms (-us, -ns).")
    first_date: str | None = _option("Drop the rows before this date.")
    last_date: str | None = _option("Drop the rows after this date.")
    missing: list[str] | None = _option("A text that stands for a blank cell, such as NA. May be repeated.")  # noqa: RUF009
    as_name: list[str] | None = _option("A name that looks like a blank, such as NA for Namibia. May be repeated.")  # noqa: RUF009
    skip_bad_lines: bool = _option("Drop and count the lines that cannot be split into their fields.", False)
    keep_one_sided: bool = _option(f"Keep events with one actor. The other becomes {NOBODY}.", False)
    mirror: bool = _option("Also add each fact with its subject and object swapped.", False)
    overlap: str | None = _option("For a row in two tables: add counts it twice, and repeat counts it once.")
    period: str | None = _option("The time step: 15min, 6h, day, week, month, 4year... Default: the dates' spacing.")
    split: str | None = _option("time or random. Default: time, but random to train a completion model.")
    valid_share: float | None = _option("The share of the facts that validates. Default: 0.1.")
    test_share: float | None = _option("The share of the facts that tests. Default: 0.1.")
    valid_from: str | None = _option("The date at which validation begins, in place of a share.")
    test_from: str | None = _option("The date at which the test begins, in place of a share.")
    entity_features: str | None = _option("A table with a row for each entity: its name, and then numbers.")
    relation_features: str | None = _option("The same for the relations.")
    tgb: bool = _option("The data is a set of TGB or DyGLib. Use its own ids, times and split.", False)

    def __post_init__(self) -> None:
        require_choice("split", self.split or "time", ("time", "random"))
        require_choice("overlap", self.overlap or "add", ("add", "repeat"))
        for name in "implied_relation", *KIND_ROLES, "encoding", "date_format":
            text = getattr(self, name)
            require(not text or isinstance(text, str), f"{flag(name)} must be text, not {text!r}.")
        for name in "valid_share", "test_share":
            share = getattr(self, name)
            is_share = share is None or (isinstance(share, float) and 0 < share < 1)
            require(is_share, f"{flag(name)} must lie between 0 and 1, not {share!r}.")
        require(
            self.split != "random" or (self.valid_from is None and self.test_from is None),
            "A random split has no dates. Leave --valid-from and --test-from out, or use --split time.",
        )
        require(
            not (self.time_column and (self.start_column or self.end_column)),
            "Facts are points or intervals. Give either --time-column, or --start-column and --end-column.",
        )
        for column, fixed in ("relation_column", "implied_relation"), *((f"{r}_column", r) for r in KIND_ROLES):
            has_both = getattr(self, column) and getattr(self, fixed)
            require(not has_both, f"Give either {flag(column)} or {flag(fixed)}, not both.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Reading":
        for name in options:
            require_choice("reading option", name, [option.name for option in fields(cls)])
        return cls(**options)

    @property
    def changes(self) -> dict[str, Any]:
        """The options that were given, fit for JSON."""
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        plain = {name: value if isinstance(value, bool | float) else str(value) for name, value in given.items()}
        return plain | {name: self.texts_of(name) for name in TEXT_LISTS if name in given}

    def texts_of(self, option: str) -> list[str]:
        """Return the texts of one of the `TEXT_LISTS`, which may also be given as one text alone."""
        given = getattr(self, option)
        texts = given if isinstance(given, list | tuple | set) else [given]
        return sorted({str(text).strip() for text in texts if text is not None})

    @property
    def columns(self) -> dict[str, str]:
        given = {role: getattr(self, f"{role}_column") for role in COLUMN_ROLES}
        return {role: str(column) for role, column in given.items() if column is not None}


def features_apart(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split reading options into the tables of features that are given, and the others."""
    tables = {name: options[name] for name in FEATURE_TABLES if options.get(name) is not None}
    return tables, {name: value for name, value in options.items() if name not in FEATURE_TABLES}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
