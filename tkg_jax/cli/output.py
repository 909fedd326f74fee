"""Writing results to files, where users' names must stay text."""

import io
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkg_jax._util.errors import counted, import_extra, require
from tkg_jax._util.files import writing_whole
from tkg_jax._util.text import CONTROL_CHARACTERS, printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FORMULA_STARTS = "=", "+", "-", "@"
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
TABLE_SUFFIXES = ".csv", ".parquet"
PICTURE_SUFFIXES = ".png", ".svg", ".pdf"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def deliver(frame: "pd.DataFrame", row: str, show: Callable[[Any], None], out: Path | None, as_json: bool) -> None:
    """Write a table to a file, print it as JSON, or else show it. `row` is what one row is called."""
    if out:
        write_table(frame, out)
    if as_json:
        print_json(frame.astype("O").where(frame.notna(), None).to_dict("records"))
    elif out:
        print(f"Wrote {counted(len(frame), row)} to {out}.")
    else:
        show(frame)


def require_new_file(path: Path | None, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Refuse a file that exists or cannot be written, before the work begins."""
    if path:
        require(not path.exists(), f"{path} already exists. Choose another name.")
        require(path.parent.is_dir(), f"There is no folder {path.parent}. Create it first.")
        require(path.suffix.lower() in suffixes, f"{path} names no format. End it in {' or '.join(suffixes)}.")
        if path.suffix.lower() == ".parquet":
            import_extra("pyarrow", "parquet")


def write_table(frame: "pd.DataFrame", path: Path) -> None:
    """Write Parquet or CSV. A CSV spells out control characters, and puts an apostrophe before a would-be formula."""
    with writing_whole(path) as partial:
        if path.suffix.lower() == ".parquet":
            frame.rename(columns=str).to_parquet(partial, index=False)
        else:
            # Times are the calendar's own text, and begin with a minus before the year 0.
            users_columns = frame.drop(columns="time", errors="ignore").items()
            texts = {name: column.map(_as_cell) for name, column in users_columns if column.dtype.kind == "O"}
            frame.assign(**texts).to_csv(partial, index=False, lineterminator="\r\n")  # type: ignore[arg-type]


def write_figure(figure: "Figure", path: Path) -> None:
    drawn = io.BytesIO()  # Matplotlib's PDF writer would hide a full disk behind an error of its own.
    figure.savefig(drawn, format=path.suffix[1:].lower(), dpi=150)
    with writing_whole(path) as partial:
        partial.write_bytes(drawn.getvalue())


def _as_cell(value: Any) -> Any:
    if isinstance(value, list):
        text = json.dumps(value, ensure_ascii=False)
        return CONTROL_CHARACTERS.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return _as_harmless_text(value) if isinstance(value, str) else value


@cache
def _as_harmless_text(text: str) -> str:
    is_formula = text.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(text)
    return printable(f"'{text}" if is_formula else text)
