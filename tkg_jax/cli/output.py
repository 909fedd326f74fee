"""Writing users' names to files and to the terminal, where they must stay text."""

import io
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkg_jax._util.errors import import_extra, require
from tkg_jax._util.files import writing_whole

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"
TABLE_SUFFIXES = ".csv", ".parquet"
PICTURE_SUFFIXES = ".png", ".svg", ".pdf"


def printable(text: object) -> str:
    """Control characters are spelled out, so that a name cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def require_new_file(path: Path | None, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Checked before the work begins."""
    if path:
        require(not path.exists(), f"{path} already exists. Choose another name.")
        require(path.parent.is_dir(), f"There is no folder {path.parent}. Create it first.")
        require(path.suffix.lower() in suffixes, f"{path} names no format. End it in {' or '.join(suffixes)}.")
        if path.suffix.lower() == ".parquet":
            import_extra("pyarrow", "parquet")


def write_table(frame: "pd.DataFrame", path: Path) -> None:
    """In a CSV, text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with writing_whole(path) as partial:
        if path.suffix.lower() == ".parquet":
            frame.rename(columns=str).to_parquet(partial, index=False)
        else:
            texts = {name: column.map(_as_cell) for name, column in frame.items() if column.dtype.kind == "O"}
            frame.assign(**texts).to_csv(partial, index=False, lineterminator="\r\n")  # type: ignore[arg-type]


def write_figure(figure: "Figure", path: Path) -> None:
    drawn = io.BytesIO()  # Matplotlib's PDF writer would hide a full disk behind an error of its own.
    figure.savefig(drawn, format=path.suffix[1:].lower(), dpi=150)
    with writing_whole(path) as partial:
        partial.write_bytes(drawn.getvalue())


def _as_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
