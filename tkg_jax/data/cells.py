"""A table as cells of text that remember their line."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tkg_jax._util.errors import TkgError, require

INTEGER = re.compile(r"-?[0-9]{1,18}")
_MAX_COLUMNS = 8


@dataclass(frozen=True)
class Cells:
    path: Path | str
    frame: pd.DataFrame
    """Stripped text, indexed by line number. Blank lines are gone."""
    unit: str = "line"

    @classmethod
    def read(cls, path: Path) -> "Cells":
        """Read a file of a benchmark folder: tab-separated, without a header or quoting."""
        require(
            path.is_file(),
            f"{path} is missing. A benchmark folder needs train.txt and test.txt. To read tables, name their files.",
        )
        try:
            frame = pd.read_csv(
                path,
                sep="\t",
                names=range(_MAX_COLUMNS),
                dtype=str,
                quoting=csv.QUOTE_NONE,
                na_filter=False,
                skip_blank_lines=False,
            )
        except UnicodeDecodeError:
            raise TkgError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except pd.errors.ParserError as error:
            raise TkgError(f"{path}: {str(error).strip()}. Correct that line.") from None
        # pandas makes an index of the surplus fields of a first line.
        require(isinstance(frame.index, pd.RangeIndex), f"{path}, line 1: too many fields. Correct that line.")
        frame = frame.apply(lambda column: column.str.strip())
        frame.index += 1
        frame = frame[(frame != "").any(axis=1)]
        require(len(frame), f"{path} is empty. Add its rows, or restore it from its source.")
        return cls(path, frame)

    @property
    def first_row(self) -> list[str]:
        return [cell for cell in self.frame.iloc[0] if cell]

    def require_width(self, width: int, expected: str) -> None:
        """Refuse a row that does not fill exactly its first `width` cells."""
        wrong = ((self.frame != "") != (np.arange(_MAX_COLUMNS) < width)).any(axis=1)
        if wrong.any():
            found = [cell for cell in self.frame[wrong].iloc[0] if cell]
            raise self.error(wrong.idxmax(), f"expected {expected}, separated by tabs, but found {found}")

    def parse(self, column: int | str, convert: Callable[[str], Any]) -> np.ndarray:
        """Convert each distinct text once. `convert` raises a ValueError that says what is wrong."""
        codes, texts = pd.factorize(self.frame[column])
        values = []
        for code, text in enumerate(texts):
            try:
                values.append(convert(text))
            except ValueError as error:
                raise self.error(self.frame.index[codes == code][0], str(error)) from None
        return np.array(values)[codes]

    def place(self, line: object) -> str:
        return f"{self.path}, {self.unit} {line}"

    def error(self, line: object, problem: str, remedy: str = "") -> TkgError:
        return TkgError(f"{self.place(line)}: {problem}. {remedy or f'Correct that {self.unit}'}.")


def whole_number(text: str) -> int:
    if not INTEGER.fullmatch(text):
        raise ValueError(f"expected a whole number, but found {text!r}")
    return int(text)
