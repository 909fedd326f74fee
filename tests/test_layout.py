"""Imports go one way, as `docs/layout.md` lists the parts, and never in a circle."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "tkg_jax"
PAGE = (ROOT / "docs" / "layout.md").read_text("utf-8")
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("\n## ")[0], re.MULTILINE)
LEVEL = {part: level for level, row in enumerate(ROWS) for part in re.findall(r"`(\w+)`", row)}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports_of(tree):
    """A name that is imported from a module of ours stands for that module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def is_forbidden(part, imported):
    package, target, *_ = *imported.split("."), "cli"  # The package itself offers all that the command uses.
    if package != "tkg_jax":
        return part == "data" and package in ("jax", "flax", "optax")
    return target != part and LEVEL[target] >= LEVEL[part]


def test_the_map_lists_every_part():
    assert {module.split(".")[1] for module in TREES if "." in module} == set(LEVEL)


def test_the_map_names_only_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert named and [name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []


def test_a_part_imports_only_from_the_rows_above_it():
    wrong = [
        f"{module} imports {imported}"
        for module, tree in TREES.items()
        for imported in imports_of(tree)
        if "." in module and is_forbidden(module.split(".")[1], imported)
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("data", "from tkg_jax.steps import x"),
        ("data", "from tkg_jax import steps"),
        ("data", "import tkg_jax"),
        ("data", "import jax.numpy"),
        ("forecasting", "from tkg_jax.completion import losses"),
    ],
)
def test_a_forbidden_import_would_be_found(part, source):
    assert is_forbidden(part, *imports_of(ast.parse(source)))


def test_no_modules_import_each_other_in_a_circle():
    try:
        TopologicalSorter({module: set(imports_of(tree)) for module, tree in TREES.items()}).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_only_a_run_uses_its_private_members():
    uses = [
        f"{module}, line {node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Call) and re.match(r"run\._|vars\(run\)", ast.unparse(node))
    ]
    assert uses == []
