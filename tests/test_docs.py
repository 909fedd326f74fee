import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {})
    assert "nan" not in capsys.readouterr().out


def test_the_documented_names_are_the_exported_ones():
    rows = re.findall(r"\| `(tkg_jax[.\w]*)` \| (.*) \|", (ROOT / "docs" / "python.md").read_text("utf-8"))
    documented = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    assert len(documented) == 6
    for module, names in documented.items():
        assert set(import_module(module).__all__) - documented["tkg_jax"] == names - documented["tkg_jax"]
        assert all(hasattr(import_module(module), name) for name in names)
