"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_Part = TypeVar("_Part")

Report = Callable[[float], None]
"""Receives the share of the work that is done, from 0 to 1."""


def ignore_progress(share: float) -> None:
    """Do nothing. This is the `Report` of callers who want no progress bar."""


def divide(report: Report, parts: Sequence[_Part]) -> list[tuple[_Part, Report]]:
    """Give each of several equal parts of the work its own report."""

    def report_part(done: int, share: float) -> None:
        report((done + share) / len(parts))

    return [(part, partial(report_part, done)) for done, part in enumerate(parts)]


@contextmanager
def progress_bar(label: str, *, visible: bool = True) -> Iterator[Report]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    hidden = not (visible and (console.is_terminal or console.is_jupyter))
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(label, total=1.0)
        yield lambda share: bar.update(task, completed=share)
