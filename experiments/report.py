"""An experiment's tables and figures, with all that is needed to repeat them."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matplotlib.figure import Figure

import tkg_jax
from tkg_jax._util.files import writing_whole
from tkg_jax._util.hardware import describe_machine

_DOTS_PER_INCH = 150


class Report:
    """A page of Markdown, which is written anew after each table and figure."""

    def __init__(self, path: Path, description: str) -> None:
        self._path, self._origin = path, origin()
        command = shlex.join(["python", f"experiments/{path.stem}.py", *sys.argv[1:]])
        self._blocks = [f"# {path.stem}", description.strip(), f"    {command}", f"Written at {self._origin}."]
        self._runs: dict[str, list[Any]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def table(self, header: list[str], rows: list[list[Any]]) -> None:
        self.say(_markdown(header, rows))

    def say(self, text: str) -> None:
        print(f"{text}\n", flush=True)
        self._add(text)

    def figure(self, figure: Figure, name: str) -> None:
        path = self._path.with_name(f"{name}.png")
        with writing_whole(path) as partial:
            figure.savefig(partial, format="png", dpi=_DOTS_PER_INCH, metadata={"Source": self._origin})
        print(f"Wrote {path}")
        self._add(f"![{name}]({quote(path.name)})")

    def cite(self, run: tkg_jax.Run, trained_at: str) -> None:
        settings = f"`{json.dumps(asdict(run.settings))}`"
        self._runs[run.path.name] = [run.settings.seed, run.best_epoch, run.log[-1]["epoch"], trained_at, settings]

    def _add(self, block: str) -> None:
        self._blocks.append(block)
        header = ["run", "seed", "best epoch", "epochs", "trained at", "settings"]
        runs = _markdown(header, [[name, *cells] for name, cells in self._runs.items()])
        with writing_whole(self._path) as partial:
            partial.write_text("\n\n".join([*self._blocks, "## Runs", runs]) + "\n", encoding="utf-8")


def origin() -> str:
    return f"commit {_commit()} of tkg-jax {tkg_jax.__version__}, on {describe_machine()}"


def _commit() -> str:
    """It ends in -dirty if a file differs from the commit."""
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, cwd=Path(tkg_jax.__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


def _markdown(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: Any) -> str:
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")
