"""Write the tables of `docs/results.toml` into the README and the manual, and draw their pictures.

python experiments/results.py
"""

import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES = 7.5, 0.3, 1.2
_DOTS_PER_INCH = 110
_MARKED_TABLE = re.compile(r"(?P<marker><!-- results: (?P<name>\S+) -->\n)(\n(\|.*\n)+)?")
_REFERENCE = re.compile(r"\{(.+?)\}")
_NUMBER = re.compile(r"-?[\d.,]+%?")

Table = dict[str, Any]
"""`columns` and `rows`, and perhaps a `picture`."""


def read_tables(text: str) -> dict[str, Table]:
    # Decimals keep their trailing zeros.
    tables = tomllib.loads(text, parse_float=Decimal)
    for name, table in tables.items():
        for row in table["rows"]:
            if len(row) != len(table["columns"]):
                raise ValueError(f"The table {name} has {len(table['columns'])} columns, but its row {row} has not.")
    return tables


def quoted(reference: str, tables: dict[str, Table]) -> str:
    """The figure that `table / the row's first cells / column` names, to at most one decimal."""
    name, *first_cells, column = reference.split(" / ")
    columns, rows = [*map(_plain, tables[name]["columns"])], tables[name]["rows"]
    found = [row for row in rows if [*map(_plain, row[: len(first_cells)])] == first_cells]
    if len(found) != 1:
        raise ValueError(f"{{{reference}}} must name one row, but names {len(found)}.")
    return str(round(found[0][columns.index(column)], 1))


def markdown(table: Table, tables: dict[str, Table]) -> str:
    """Columns with numbers are set to the right, and a first cell that repeats the one above is left blank."""
    rows = [
        [_REFERENCE.sub(lambda found: quoted(found[1], tables), str(cell)) for cell in row] for row in table["rows"]
    ]
    has_numbers = [any(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True)]
    lines = [_line(table["columns"]), "|" + "".join("---:|" if right else "---|" for right in has_numbers)]
    above = None
    for first, *others in rows:
        lines.append(_line(["" if first == above else first, *others]))
        above = first
    return "\n".join(lines) + "\n"


def with_tables(page: str, tables: dict[str, Table]) -> str:
    """The page, with the table NAME under each `<!-- results: NAME -->`."""
    return _MARKED_TABLE.sub(lambda found: f"{found['marker']}\n{markdown(tables[found['name']], tables)}", page)


def beside_published(table: Table) -> Figure:
    """A line for each row that has both an `MRR` and a `published MRR`."""
    positions = [table["columns"].index(column) for column in ("MRR", "published MRR")]
    rows = [row for row in table["rows"] if all(row[position] != "" for position in positions)]
    names = [_plain(row[0]) for row in rows]
    ours, published = ([float(row[position]) for row in rows] for position in positions)
    figure = _figure(len(rows))
    axes = figure.add_subplot(xlabel="test MRR (%)")
    axes.hlines(names, ours, published, color="lightgrey", zorder=0)
    axes.scatter(ours, names, label="tkg-jax")
    axes.scatter(published, names, label="published", marker="|", color="black", s=120)
    axes.invert_yaxis()
    axes.legend()
    return figure


def by_data(table: Table) -> Figure:
    """A panel for each data set, with a bar for each row. Published scores are grey."""
    history, *data_sets = map(_plain, table["columns"])
    names, *columns = zip(*table["rows"], strict=True)
    colours = ["darkgrey" if re.search("published|claim", name) else "C0" for name in names]
    figure = _figure(len(names))
    panels = figure.subplots(1, len(data_sets), sharey=True, squeeze=False)[0]
    for axes, data, scores in zip(panels, data_sets, columns, strict=True):
        axes.barh([*map(_plain, names)], [float(score or 0) for score in scores], color=colours)
        axes.set_title(data, fontsize="medium")
    panels[0].invert_yaxis()
    figure.supxlabel(f"{history} test MRR (%)", fontsize="medium")
    return figure


PLOTS = {"beside-published": beside_published, "by-data": by_data}


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/**/*.md"))]


def write(root: Path) -> None:
    tables = read_tables((root / "docs" / "results.toml").read_text("utf-8"))
    for page in pages(root):
        page.write_text(with_tables(page.read_text("utf-8"), tables), "utf-8", newline="\n")
    for table in tables.values():
        if picture := table.get("picture"):
            # The file carries its table, by which a test tells a stale picture whatever Matplotlib drew it.
            metadata = {"Description": markdown(table, tables)}
            figure = PLOTS[picture["plot"]](table)
            figure.savefig(root / "docs" / picture["file"], dpi=_DOTS_PER_INCH, metadata=metadata)


def _plain(cell: Any) -> str:
    return re.sub(r"[*`]", "", str(cell))


def _line(cells: list[Any]) -> str:
    return "|" + "".join(" |" if cell == "" else f" {cell} |" for cell in cells)


def _figure(rows: int) -> Figure:
    return Figure(figsize=(_WIDTH_INCHES, _MARGIN_INCHES + _ROW_INCHES * rows), layout="constrained")


if __name__ == "__main__":
    write(ROOT)
