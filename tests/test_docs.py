import inspect
import re
from importlib import import_module

import pytest

from tests.manual import PAGES, ROOT, python_blocks

PUBLIC_MODULES = [f"tkg_jax{part}" for part in ("", ".data", ".evaluation", ".history", ".models", ".plots", ".steps")]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if python_blocks(text)])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys, own_registry):
    monkeypatch.chdir(tmp_path)
    names = {}
    code = "\n".join(python_blocks(PAGES[page]))
    exec(re.sub(r'tkg_jax\.load\("[\w-]+"\)', "tkg_jax.data.sample_graph(days=20, facts_per_day=40)", code), names)
    assert "nan" not in capsys.readouterr().out
    if page == "docs/own-loop.md":
        assert names["result"].metrics["mrr"] > 0.4


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|^    [^\n]*", "", text, flags=re.DOTALL | re.MULTILINE)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page}: {name}#{anchor}"


def test_the_readme_lists_the_pages_of_the_site_in_its_groups():
    readme = (ROOT / "README.md").read_text("utf-8").split("## Documentation")[1]
    listed = re.findall(r"^\| \*\*(.*)\*\*|\]\(docs/(\S+)\) \|", readme, re.MULTILINE)
    site = re.findall(
        r"^  - ([A-Z].*):$|^      - .*: (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE
    )
    assert listed == site
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert {page for _, page in listed if page} == pages - {"index.md"}


def test_every_table_has_as_many_cells_in_each_row():
    for page, text in PAGES.items():
        for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
            rows = table.replace(r"\|", "").splitlines()
            assert len({row.count("|") for row in rows}) == 1, f"{page}: {rows[0]}"
            assert rows[1:] and re.fullmatch(r"[-:| ]+", rows[1]), f"{page}: no header above {rows[0]}"


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_the_reference_explains_every_public_function_and_class(name):
    assert f"\n::: {name}\n" in (ROOT / "docs" / "api.md").read_text("utf-8")
    module = import_module(name)
    exported = {name: inspect.unwrap(getattr(module, name)) for name in module.__all__}
    defined = {name: value for name, value in exported.items() if inspect.isfunction(value) or inspect.isclass(value)}
    # A dataclass or a named tuple without a docstring gets its signature for one.
    assert [name for name, value in defined.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")] == []
    unexplained = [
        f"{function.__name__}({argument})"
        for function in filter(inspect.isfunction, defined.values())
        for argument in inspect.signature(function).parameters
        if f"{argument}: " not in (function.__doc__ or "")
    ]
    assert unexplained == []
