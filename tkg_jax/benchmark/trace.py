"""A trace of the profiler, in which each kernel has the name of the scopes that it came from."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.extend.backend import get_backend

_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%(\S+) = (?:.*op_name="([^"]*)")?', re.MULTILINE)
_CONTROL_FLOW = re.compile(r"^jit\([^/]*/|\b(?:while|body|cond|branch_\d+_fun|closed_call|shard_map)/")


@contextmanager
def tracing(folder: Path) -> Iterator[None]:
    """Write a trace of the context for XProf, and `perfetto_trace.json.gz` beside it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # An event for each Python call would slow the host, and bury our scopes.
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield
    if jax.default_backend() == "cpu":  # On an accelerator, the profiler gives the scopes itself.
        _name_kernels(max(folder.glob("plugins/profile/*/perfetto_trace.json.gz")))


def _name_kernels(path: Path) -> None:
    """Replace names such as `fusion.12` by the scopes that the compiled programs record."""
    trace, programs, calls = json.loads(gzip.decompress(path.read_bytes())), _scopes_by_program(), defaultdict(list)
    for event in trace["traceEvents"]:
        if "hlo_op" in event.get("args", {}):
            calls[event["args"]["hlo_module"], event["args"].get("run_id")].append(event)
    for (name, _), events in calls.items():
        kernels = {event["args"]["hlo_op"] for event in events}
        # Several programs may have one name, and then their kernels tell them apart.
        scopes: dict[str, str] = next((scopes for scopes in programs[name] if kernels <= scopes.keys()), {})
        for event in events:
            event["name"] = _CONTROL_FLOW.sub("", scopes.get(event["args"]["hlo_op"]) or event["name"])
    path.write_bytes(gzip.compress(json.dumps(trace).encode(), compresslevel=1))


def _scopes_by_program() -> dict[str, list[dict[str, str]]]:
    """Return the scope of each instruction of the live programs, by their name."""
    programs = defaultdict(list)
    for executable in get_backend().live_executables():
        for module in executable.hlo_modules():
            programs[module.name].append(dict(_INSTRUCTION.findall(module.to_string())))
    return programs
