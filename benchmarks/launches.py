"""Counting what a GPU does in one step, from the list of thunks that XLA dumps while it compiles."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_THUNK = re.compile(r"( *)(\d+): k(\w+)")
_PART = re.compile(r" *(condition|body|branch_\d+|true_branch|false_branch):")
_NAME = re.compile(r'profile_annotation: "([^"]+)"\s+thunk_id: (\d+)')
_KNOWN_LOOP = re.compile(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"')


class Counts(NamedTuple):
    launches: int = 0
    """Kernels and copies, in a CUDA graph or not."""
    host_waits: int = 0
    """The times that the host reads a value from the device to decide what to launch next."""


@dataclass
class _Thunk:
    kind: str
    number: int = 0
    indent: int = -1
    parts: list[list["_Thunk"]] = field(default_factory=list)
    """A loop's condition and body, a conditional's branches, or a graph's content."""


def count_step(dump: Path, compiled_text: str, is_loop: bool) -> Counts:
    """Of the whole program or, if it is a loop over steps, of one turn. A conditional counts as its longest branch."""
    names = {int(number): name for name, number in _NAME.findall(_read(dump, "thunk_metadata"))}
    known = {name: int(turns) for name, turns in _KNOWN_LOOP.findall(compiled_text)}
    turns = {number: known[name] for number, name in names.items() if name in known}
    program = _parse(_read(dump, "thunk_sequence"))
    if is_loop:
        (program,) = (thunk for thunk in program.parts[0] if thunk.kind == "While" and thunk.number not in turns)
    return _count(program, turns, in_graph=False)


def _read(dump: Path, kind: str) -> str:
    """The later list, which shows the CUDA graphs, exists only if there are any."""
    return max(dump.glob(f"*.{kind}*.txt"), key=lambda path: len(path.name)).read_text()


def _parse(text: str) -> _Thunk:
    open_thunks, begins_part = [_Thunk("Program")], False
    for line in text.splitlines():
        if found := _THUNK.match(line):
            thunk = _Thunk(found[3], int(found[2]), len(found[1]))
            while open_thunks[-1].indent >= thunk.indent:
                open_thunks.pop()
            parts = open_thunks[-1].parts
            if begins_part or not parts:
                parts.append([])
            parts[-1].append(thunk)
            open_thunks.append(thunk)
        begins_part = bool(_PART.match(line))
    return open_thunks[0]


def _count(thunk: _Thunk, turns: dict[int, int], in_graph: bool) -> Counts:
    """A loop of unknown length counts as one turn."""
    if not thunk.parts:
        return Counts(launches=1)
    inside = in_graph or thunk.kind == "CommandBuffer"
    parts = [_total([_count(child, turns, inside) for child in part]) for part in thunk.parts]
    decision = Counts(host_waits=0 if in_graph else 1)
    if thunk.kind == "Conditional":
        return _total([Counts(*map(max, zip(*parts, strict=True))), decision])
    if thunk.kind == "While":
        return _total(parts[-1:] * turns[thunk.number] if thunk.number in turns else [*parts, decision])
    return _total(parts)


def _total(counts: list[Counts]) -> Counts:
    return Counts(sum(part.launches for part in counts), sum(part.host_waits for part in counts))
