"""Counting the programs that JAX compiles, and the time that this takes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass
class Compilations:
    """What was compiled within `count_compilations`. A program that is read from the persistent cache counts too."""

    names: list[str] = field(default_factory=list)
    spans: list[tuple[float, float]] = field(default_factory=list)
    """The start and end of each tracing, lowering and compiling, by the wall clock."""

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def seconds(self) -> float:
        """The time spent tracing, lowering and compiling. Traces nest, so overlaps count once."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total, reached = total + max(end - max(start, reached), 0), max(end, reached)
        return total


@contextmanager
def count_compilations(*, all_threads: bool = False) -> Iterator[Compilations]:
    """Record what this thread compiles, or with `all_threads` what the whole process does."""
    compilations, thread = Compilations(), threading.get_ident()

    def listen(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and (all_threads or threading.get_ident() == thread):
            compilations.spans.append((start_time, end_time))
            if "backend_compile" in event:
                compilations.names.append(details["fun_name"])

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
