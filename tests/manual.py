"""The pages of the manual, for the tests that run its examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}
"""The text of each page, by its path."""


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
