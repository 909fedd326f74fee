"""Imports go one way, as `docs/layout.md` lists the parts."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "tkg_jax"
ROWS = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "layout.md").read_text("utf-8"), re.MULTILINE)
LEVEL = {part: level for level, row in enumerate(ROWS) for part in re.findall(r"`(\w+)`", row)}


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def goes_down(part, imported):
    package, target, *_ = *imported.split("."), "cli"  # The package itself offers all that the command uses.
    if package != "tkg_jax":
        return part == "data" and package in ("jax", "flax", "optax")
    return LEVEL.get(target, LEVEL["cli"]) > LEVEL[part]


def test_the_map_lists_every_part():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "py"} == set(LEVEL)


def test_no_module_imports_from_below():
    modules = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
    wrong = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for path in sorted(modules)
        for imported in imports_of(path.read_text("utf-8"))
        if goes_down(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), imported)
    ]
    assert wrong == []


def test_an_import_from_below_would_be_found():
    for source in "from tkg_jax.steps import x", "from tkg_jax import steps", "import tkg_jax", "import jax.numpy":
        assert goes_down("data", *imports_of(source))
