"""Run a command in the project's environment, after setting that up. It needs nothing but Python.

python run.py tkg-jax demo
python run.py pytest
"""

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
    venv.create(TOOLS, with_pip=True)
    subprocess.run([programs / "python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    return str(programs / "uv")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(subprocess.call([find_uv(), "run", "--project", ROOT, "--frozen", "--compile-bytecode", *sys.argv[1:]]))
