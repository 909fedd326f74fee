"""Run a command in the project's environment, after setting that up. It needs nothing but Python.

python run.py tkg-jax demo
python run.py pytest
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".uv"


def find_uv() -> str:
    """The machine's own, or else one that is installed into `TOOLS`."""
    programs = TOOLS / ("Scripts" if os.name == "nt" else "bin")
    if uv := shutil.which("uv") or shutil.which("uv", path=programs):
        return uv
    has_pip = importlib.util.find_spec("pip") is not None  # Installing another takes seconds.
    venv.create(TOOLS, with_pip=not has_pip)
    pip = [sys.executable if has_pip else programs / "python", "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--disable-pip-version-check", "uv"], check=True)
    return str(programs / "uv")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    # The demo is one process, which imports a small part of the library's own dependencies and no development tool.
    set_up = "--no-dev" if sys.argv[1:] == ["tkg-jax", "demo"] else "--compile-bytecode"
    sys.exit(subprocess.call([find_uv(), "run", "--project", ROOT, "--frozen", set_up, *sys.argv[1:]]))
