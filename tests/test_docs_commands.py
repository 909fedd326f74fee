"""The manual's shell commands: the real parsers check them all, and most of them also run.

A page's `tkg-jax` commands run in order, in a folder of their own. Small things stand in for what they name:

- `events.csv` is the tutorial's table. Any other CSV file holds the rows that the page shows after "`NAME.csv`:", or
  else the month after the tutorial's.
- A benchmark is a small graph for the same task, in which China consults Japan in March 2014. Training on it gets one
  epoch, one trial and a `dim` of 8.
- A run that the page has not made is the default model's, on `events.csv`.
- A plug-in is the page's first Python block.

Output that a page shows under `$ tkg-jax` must be the real one, apart from its numbers, unless it is of a benchmark.

These are parsed but not run: scripts, commands within prose, and a block after `<!-- not run: REASON -->`. Of a
synopsis, which has brackets, dots or placeholders in capitals other than RUN, only the flags are checked.
"""

import argparse
import functools
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import typer

import tkg_jax
from tests.helpers import SMALL_CYGNET, frame_of, write_folder
from tests.manual import PAGES, ROOT, python_blocks
from tkg_jax.cli import app
from tkg_jax.data import Calendar, sample_graph
from tkg_jax.data.catalogue import CATALOGUE

PARSERS = typer.main.get_command(app).commands
_BLOCK = re.compile(r"(<!-- not run: .+ -->\n\n)?(?:```(\w*)\n((?s:.*?))```|(?<=\n\n)((?:    .*\n(?:\n(?=    ))?)+))")
_COMMAND = re.compile(r"^(\$ )?(?:srun |python run\.py )?((?:tkg-jax|python \w+/\w+\.py)\b.*)\n", re.MULTILINE)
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
            for prompt, line, below in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                line = line.split("  #")[0]
                can_run = line.startswith("tkg-jax") and not not_run and not _SYNOPSIS.search(line)
                yield Command(line, can_run, below if prompt else "")
    yield from map(Command, re.findall(r'(?:`|# |")(tkg-jax [^`"\n]+)', text))


COMMANDS = {page: list(commands_in(text)) for page, text in PAGES.items()}


def split_at_subcommand(words):
    at = 1
    while words[at] == "--plugin":
        at += 2
    return words[at], words[at + 1 :]


@functools.cache
def help_and_parser(script):
    """Start a script with `--help`, and return what it prints and the argparse parser that it has made, if any."""
    parse_args, printed = argparse.ArgumentParser.parse_args, io.StringIO()
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=parse_args) as spy,
        mock.patch.object(sys, "argv", [script, "--help"]),
        mock.patch.dict(os.environ),
        redirect_stdout(printed),
        pytest.raises(SystemExit),
    ):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return printed.getvalue(), spy.call_args and spy.call_args.args[0]


def parse(command):
    flags, is_whole = set(re.findall(r"--[\w-]+", command.line)), not _SYNOPSIS.search(command.line)
    if command.line.startswith("tkg-jax"):
        name, arguments = split_at_subcommand(command.words)
        assert flags <= {"--plugin", *(flag for parameter in PARSERS[name].params for flag in parameter.opts)}
        if is_whole and arguments:
            PARSERS[name].make_context(name, arguments)
    else:
        _, script, *arguments = command.words
        assert (ROOT / script).is_file()
        if arguments:
            help_text, parser = help_and_parser(script)
            assert flags <= set(re.findall(r"--[\w-]+", help_text))
            if is_whole and parser:
                parser.parse_args(arguments)


@pytest.mark.parametrize("line", sorted({each.line for commands in COMMANDS.values() for each in commands}))
def test_a_command_parses(line):
    parse(Command(line))


@pytest.fixture(scope="module")
def stand_ins(graph, tmp_path_factory):
    folder, two_months = tmp_path_factory.mktemp("stand-ins"), sample_graph(days=60)
    events = frame_of(two_months).rename(columns={"time": "date"})
    events[events["date"] <= "2024-01-30"].to_csv(folder / "events.csv", index=False)
    events[events["date"] > "2024-01-30"].to_csv(folder / "later.csv", index=False)
    tkg_jax.train(folder / "events.csv", out=folder / "run", progress=False)
    entities, relations = ("China", "Japan", *graph.entities[2:]), ("Consult", *graph.relations[1:])
    benchmark = replace(graph, entities=entities, relations=relations, calendar=Calendar("2014-03-01", "day"))
    write_folder(folder / "forecasting", benchmark)
    write_folder(folder / "completion", tkg_jax.load(benchmark, split="random"))
    return folder


def with_stand_ins(words, text, stand_ins):
    """Make the files and runs that a command reads, and return its arguments, with a small budget for a benchmark."""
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
    if name in ("train", "tune") and CATALOGUE.keys() & words:
        has_width = given["model"] not in (None, "tally", "tally-completion", "recurrency")
        small += ["--epochs", 1, *["--dim", 8] * has_width, *["--trials", 1] * (name == "tune")]
    return small


def without_numbers(text):
    return " ".join(re.sub(r"-?\d[\d.,]*", "0", text).split())


@pytest.mark.parametrize("page", [page for page, commands in COMMANDS.items() if any(c.can_run for c in commands)])
def test_a_pages_commands_run_in_order(page, stand_ins, command, tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)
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
    with pytest.raises((AssertionError, KeyError, SystemExit, typer.TyperException)):
        parse(command)


def test_training_under_the_default_compiler_options_agrees_with_that_of_the_tests(graph, cygnet_run, tmp_path):
    """The other tests turn XLA's optimisations off, to compile faster. Users have them on."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    settings = [f"--set={name}={value}" for name, value in SMALL_CYGNET.items()]
    train = "train", write_folder(tmp_path / "data", graph), "--model", "cygnet", "--out", tmp_path / "run", *settings
    subprocess.run([sys.executable, "-m", "tkg_jax", *train], env=environment | {"JAX_PLATFORMS": "cpu"}, check=True)
    for ours, theirs in zip(cygnet_run.log, tkg_jax.open_run(tmp_path / "run").log, strict=True):
        assert theirs["loss"] == pytest.approx(ours["loss"], rel=1e-4)
        assert theirs["valid"]["mrr"] == pytest.approx(ours["valid"]["mrr"], abs=0.01)
