"""The manual's shell commands: the real parsers check them all, and most of them also run.

A page's `tkg-jax` commands run in order, in a folder of their own. Small things stand in for what they name:

- `events.csv` is the tutorial's table. Any other CSV file holds the rows that the page shows after "`NAME.csv`:", or
  else the week after the tutorial's.
- A benchmark is a small graph for the same task, in which China consults Japan in March 2014. A model with embeddings
  trains on it for one epoch and one trial, with a `dim` of 8.
- Tally keeps its pretrained weights, by `--epochs 0`, unless the command gives a number of epochs.
- A run that the page has not made is Tally's, on `events.csv`.
- A plug-in is the page's first Python block.

Output that a page shows under `$ tkg-jax` must be the real one, apart from its numbers, unless it is of a benchmark.

These are parsed but not run: scripts, commands under `run.py` or within prose, and a block that follows
`<!-- not run: REASON -->`. A synopsis has brackets, dots, or placeholders in capitals other than RUN, and only its
flags are checked.
"""

import argparse
import functools
import os
import re
import runpy
import shlex
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import typer

import tkg_jax
from tests.helpers import frame_of, write_folder
from tests.manual import PAGES, ROOT, python_blocks
from tkg_jax.cli import app
from tkg_jax.data import Calendar, sample_graph
from tkg_jax.data.catalogue import CATALOGUE

PARSERS = typer.main.get_command(app).commands
_BLOCK = re.compile(r"(<!-- not run: .+ -->\n\n)?(?:```(\w*)\n((?s:.*?))```|(?<=\n\n)((?:    .*\n(?:\n(?=    ))?)+))")
_COMMAND = re.compile(r"^(\$ )?(srun |python run\.py )?((?:tkg-jax|python \w+/\w+\.py)\b.*)\n", re.MULTILINE)
_SYNOPSIS = re.compile(r"\[|\.\.\.|(?<= )(?!RUN\b)[A-Z][A-Z_]*(?=[ =]|\.\w|$)")


class Command(NamedTuple):
    line: str
    can_run: bool = False
    shown_output: str = ""

    @property
    def words(self):
        return shlex.split(self.line, comments=True)


def commands_in(text):
    for not_run, language, fenced, indented in _BLOCK.findall(text):
        if language in ("", "sh", "bash", "console"):
            _, *parts = _COMMAND.split(textwrap.dedent(fenced or indented).replace("\\\n", ""))
            for prompt, launcher, line, below in zip(*(parts[group::4] for group in range(4)), strict=True):
                line = line.split("  #")[0]
                can_run = line.startswith("tkg-jax") and not (not_run or launcher or _SYNOPSIS.search(line))
                yield Command(line, can_run, below if prompt else "")
    yield from map(Command, re.findall(r'(?:`|# |")(tkg-jax [^`"\n]+)', text))


COMMANDS = {page: list(commands_in(text)) for page, text in PAGES.items()}


def split_at_subcommand(words):
    at = 1
    while words[at] == "--plugin":
        at += 2
    return words[at], words[at + 1 :]


@functools.cache
def parser_of(script):
    """Start a script, and stop it when it is about to parse its arguments."""
    parse_args = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parse_args as called, mock.patch.dict(os.environ), pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return called.call_args.args[0]


def parse(command):
    flags, is_whole = set(re.findall(r"--[\w-]+", command.line)), not _SYNOPSIS.search(command.line)
    if command.line.startswith("tkg-jax"):
        name, arguments = split_at_subcommand(command.words)
        assert flags <= {"--plugin", *(flag for parameter in PARSERS[name].params for flag in parameter.opts)}
        if is_whole and arguments:
            PARSERS[name].make_context(name, arguments)
    else:
        _, script, *arguments = command.words
        if "parser" in (ROOT / script).read_text("utf-8") and arguments:
            assert flags <= set(re.findall(r"--[\w-]+", parser_of(script).format_help()))
            if is_whole:
                parser_of(script).parse_args(arguments)


@pytest.mark.parametrize("line", sorted({each.line for commands in COMMANDS.values() for each in commands}))
def test_a_command_parses(line):
    parse(Command(line))


@pytest.fixture(scope="module")
def stand_ins(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    events = frame_of(sample_graph(days=37)).rename(columns={"time": "date"})
    events[events["date"] <= "2024-01-30"].to_csv(folder / "events.csv", index=False)
    events[events["date"] > "2024-01-30"].to_csv(folder / "later.csv", index=False)
    tkg_jax.train(folder / "events.csv", out=folder / "run", epochs=0, progress=False)
    entities, relations = ("China", "Japan", *graph.entities[2:]), ("Consult", *graph.relations[1:])
    benchmark = replace(graph, entities=entities, relations=relations, calendar=Calendar("2014-03-01", "day"))
    write_folder(folder / "forecasting", benchmark)
    write_folder(folder / "completion", tkg_jax.load(benchmark, split="random"))
    return folder


def with_stand_ins(words, text, stand_ins):
    """Make the files and runs that a command reads, and return its arguments with a small budget."""
    name, arguments = split_at_subcommand(words)
    given = PARSERS[name].make_context(name, arguments).params
    for run in given.get("run"), given.get("init"):
        if run and not Path(run).exists():
            shutil.copytree(stand_ins / "run", run)
    small = []
    for word in words[1:]:
        is_missing = word not in map(str, (given.get("out"), given.get("ranks"))) and not Path(word).exists()
        if word.endswith(".py"):
            Path(word).write_text(python_blocks(text)[0])
        elif word.endswith(".csv") and is_missing:
            if shown := re.search(rf"`{word}`:\n\n((?:    .*\n)+)", text):
                Path(word).write_text(textwrap.dedent(shown[1]))
            else:
                shutil.copy(stand_ins / (word if word == "events.csv" else "later.csv"), word)
        if word in CATALOGUE:
            small.append(stand_ins / CATALOGUE[word].task)
        else:
            small += sorted(Path().glob(word)) if "*" in word else [word]
    return small + budget(name, given) if name in ("train", "tune") else small


def budget(name, given):
    if given["model"] in (None, "tally", "tally-completion"):
        return ["--epochs", 0] if given["epochs"] is None and not given.get("resume") else []
    if given["model"] == "recurrency" or CATALOGUE.keys().isdisjoint(given["data"]):
        return []
    return ["--epochs", 1, "--dim", 8, *(["--trials", 1] if name == "tune" else [])]


def without_numbers(text):
    return " ".join(re.sub(r"-?\d[\d.,]*", "0", text).split())


@pytest.mark.parametrize("page", [page for page, commands in COMMANDS.items() if any(c.can_run for c in commands)])
def test_a_pages_commands_run_in_order(page, stand_ins, command, tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    has_benchmark = False
    for each in (each for each in COMMANDS[page] if each.can_run):
        status, out, errors = command(*with_stand_ins(each.words, PAGES[page], stand_ins))
        assert status == 0, f"{each.line}\n{errors}"
        has_benchmark |= bool(CATALOGUE.keys() & each.words)
        for line in [] if has_benchmark else each.shown_output.splitlines():
            is_printed = line.strip() == "..." or without_numbers(line) in without_numbers(errors + out)
            assert is_printed, f"{each.line} does not print\n{line}\nbut\n{errors}{out}"


@pytest.mark.parametrize(
    "line",
    [
        "tkg-jax train DATA [--epoch N]",
        "tkg-jax train yago --out run --epochs many",
        "tkg-jax trains yago",
        "python experiments/forecasters.py --seeds many",
        "python experiments/forecasters.py [--seed N]",
        "python experiments/nothing.py",
    ],
)
def test_a_mistaken_command_is_found(line):
    (command,) = commands_in(f"Type:\n\n    {line}\n")
    with pytest.raises((AssertionError, FileNotFoundError, KeyError, SystemExit, typer.TyperException)):
        parse(command)
