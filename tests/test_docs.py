import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys, own_registry):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLES[page]), {})
    assert "nan" not in capsys.readouterr().out


def test_the_documented_names_are_the_exported_ones():
    rows = re.findall(r"\| `(tkg_jax[.\w]*)` \| (.*) \|", (ROOT / "docs" / "python.md").read_text("utf-8"))
    documented = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    assert len(documented) == 7
    for module, names in documented.items():
        assert set(import_module(module).__all__) - documented["tkg_jax"] == names - documented["tkg_jax"]
        assert all(hasattr(import_module(module), name) for name in names)


@pytest.mark.parametrize("part", ["", ".data", ".evaluation", ".history", ".models", ".plots", ".steps"])
def test_every_public_function_explains_each_argument(part):
    module = import_module(f"tkg_jax{part}")
    exported = (inspect.unwrap(getattr(module, name)) for name in module.__all__)
    unexplained = [
        f"{function.__name__}({argument})"
        for function in filter(inspect.isfunction, exported)
        for argument in inspect.signature(function).parameters
        if f"{argument}: " not in (function.__doc__ or "")
    ]
    assert unexplained == []
