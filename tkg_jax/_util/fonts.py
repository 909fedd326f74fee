"""Users' names as the text of a picture: literal, short enough to fit, and in a font that has their letters."""

import textwrap
import unicodedata
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager

from tkg_jax._util.errors import warn_of

_LONGEST_NAME = 100
_REGULAR = 400
"""The weight of a font that is neither light nor bold."""


def shortened(name: str) -> str:
    """Without its middle if it is very long. Names that share a beginning tend to differ at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


class Lettering:
    """For all the names of one picture."""

    def __init__(self, *names: str) -> None:
        families = list(matplotlib.rcParams["font.family"])
        self._lacking = {letter for letter in "".join(names) if not any(letter in _letters(f) for f in families)}
        wanted = set(filter(str.isprintable, self._lacking))
        for family in _plain_families() if wanted else []:
            if found := wanted & _letters(family):
                families.append(family)
                wanted -= found
                self._lacking -= found
        self.font: dict[str, Any] = {"family": families}
        if wanted:
            warning = (
                f"No font here has letters such as {''.join(sorted(wanted)[:10])!r}, so the picture spells out their "
                f"codes. Install one, and remove Matplotlib's list of fonts from {matplotlib.get_cachedir()}."
            )
            warn_of([warning])

    def __call__(self, text: str, width: int) -> str:
        """In lines of about `width` Latin letters."""
        text = "".join(ascii(letter)[1:-1] if letter in self._lacking else letter for letter in text)
        is_wide = any(unicodedata.east_asian_width(letter) in "WF" for letter in text)
        # Matplotlib reads what stands between dollar signs as mathematics.
        return textwrap.fill(text, width // 2 if is_wide else width).replace("$", r"\$")


def _plain_families() -> list[str]:
    plain = {font.name for font in font_manager.fontManager.ttflist if font.weight == _REGULAR}
    # Matplotlib's font of last resort has a box for every letter.
    return sorted(name for name in plain if not name.startswith("Last Resort"))


@cache
def _letters(family: str) -> frozenset[str]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    return frozenset(map(chr, font.get_charmap()))
