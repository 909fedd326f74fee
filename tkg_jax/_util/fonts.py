"""Names of entities and relations as plot labels: escaped, short enough to fit, and in a font with their letters."""

import textwrap
import unicodedata

import matplotlib
from matplotlib import font_manager

from tkg_jax._util.text import printable

_LONGEST_NAME = 100
_OTHER_SCRIPTS = (
    *("Noto Sans", "Droid Sans Fallback", "WenQuanYi"),  # Linux
    *("Arial Unicode", "Hiragino Sans", "PingFang"),  # macOS
    *("Segoe UI", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),  # Windows
)
"""Prefixes of the names of fonts that cover non-Latin scripts."""


def font_families() -> list[str]:
    """Return the fonts to draw names in. Matplotlib takes each letter from the first that has it."""
    installed = sorted(name for name in font_manager.get_font_names() if name.startswith(_OTHER_SCRIPTS))
    return [*matplotlib.rcParams["font.family"], *installed]


def shortened(name: str) -> str:
    """Cut the middle out of a very long name. Names that share a beginning tend to differ at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def wrapped(text: str, width: int) -> str:
    """Break a text into lines as wide as about `width` Latin letters."""
    is_wide = any(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    # Matplotlib reads what stands between dollar signs as mathematics.
    return textwrap.fill(printable(text), width // 2 if is_wide else width).replace("$", r"\$")
