"""A table as Markdown and as LaTeX. In both, users' names stay text."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tkg_jax._util.text import printable

_LATEX = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # At the start of a row, these would be arguments of the line break or the rule before it.
    | {"[": "{[}", "*": "{*}", "(": "{(}"}
)
_LATEX_SIGNS = str.maketrans({"-": "$-$", "+": "$+$", "<": "$<$", "±": r"$\pm$", "†": r"$^\dagger$"})


class Bold(str):
    """A figure that stands out."""


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int
    """How many columns hold names. The figures follow."""
    spans: Sequence[str] = ()
    """Titles above equal shares of the figures' columns."""
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        header = list(self.header)
        for title, column in zip(self.spans, self._span_starts(), strict=True):
            header[column] = f"{title}: {header[column]}"
        rule = ["---"] * self.names + ["---:"] * (len(header) - self.names)
        rows = self._cells(_markdown, lambda figure: f"**{figure}**" if isinstance(figure, Bold) else figure)
        lines = [f"| {' | '.join(row)} |" for row in (map(_markdown, header), rule, *rows)]
        return "\n".join([*lines, *(f"\n{_markdown(note)}" for note in self.notes), ""])

    def latex(self) -> str:
        """Return a `tabular`. The notes become comments, for a caption to draw on."""
        lines = [f"% {one_line(note)}" for note in self.notes]
        lines += [rf"\begin{{tabular}}{{{('l' * self.names).ljust(len(self.header), 'r')}}}", r"\toprule"]
        if self.spans:
            starts = self._span_starts()
            titles = [rf"\multicolumn{{{starts.step}}}{{c}}{{{_latex(title)}}}" for title in self.spans]
            lines.append(_latex_row([""] * self.names + titles))
            lines.append(" ".join(rf"\cmidrule(lr){{{start + 1}-{start + starts.step}}}" for start in starts))
        lines += [_latex_row(list(map(_latex, self.header))), r"\midrule"]
        lines += map(_latex_row, self._cells(_latex, _latex_figure))
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def _span_starts(self) -> range:
        columns = len(self.header)
        return range(self.names, columns, (columns - self.names) // len(self.spans)) if self.spans else range(0)

    def _cells(self, name: Callable[[str], str], figure: Callable[[str], str]) -> list[list[str]]:
        return [[*map(name, row[: self.names]), *map(figure, row[self.names :])] for row in self.rows]


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    """Escape a text for LaTeX, where two hyphens would also join into a dash."""
    return re.sub("-(?=-)", "-{}", one_line(text).translate(_LATEX))


def _latex_figure(figure: str) -> str:
    text = figure.translate(_LATEX_SIGNS)
    return rf"\textbf{{{text}}}" if isinstance(figure, Bold) else text


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
