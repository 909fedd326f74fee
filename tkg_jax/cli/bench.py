"""The command that measures a model's speed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tkg_jax
from tkg_jax._util.errors import require
from tkg_jax._util.text import printable
from tkg_jax.cli import options
from tkg_jax.cli.options import DATA_HELP, AsJson, changes_settings, given, reads_tables, settings_and_reading
from tkg_jax.cli.output import print_json

_SIZES = "Generated data"
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "facts_per_second": ("facts a second", "{:,.0f}".format),
    "seconds": ("time per epoch or validation", "{:,.3f} s".format),
    "compile_seconds": ("compiling", "{:,.1f} s".format),
    "compilations": ("programs compiled", "{:,}".format),
    "peak_bytes": ("peak memory", lambda size: f"{size / 1e9:,.2f} GB"),
    "steps": ("steps", "{:,}".format),
    "flops_per_step": ("operations a step", "{:.3g}".format),
    "share_of_machine": ("share of the machine's FLOP/s", "{:.1%}".format),
}


@reads_tables()
@changes_settings
def bench(
    data: Annotated[list[str] | None, Argument(help=f"{DATA_HELP} Or the word generated, for synthetic data.")] = None,
    model: options.Model = None,
    data_option: Annotated[list[str] | None, Option("--data", help="The same as DATA.")] = None,
    profile: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also write a trace of an epoch and a validation.")
    ] = None,
    facts: Annotated[int | None, Option(help="Default: 100,000.", rich_help_panel=_SIZES)] = None,
    entities: Annotated[int | None, Option(help="Default: 7,000.", rich_help_panel=_SIZES)] = None,
    relations: Annotated[int | None, Option(help="Default: 230.", rich_help_panel=_SIZES)] = None,
    times: Annotated[int | None, Option(help="Default: 400.", rich_help_panel=_SIZES)] = None,
    as_json: AsJson = False,
    **others: Any,
) -> None:
    """Measure how fast a model trains and ranks. Compile time is reported separately, and no run is saved."""
    require(not (data and data_option), "The data is given twice. Leave --data out.")
    settings, reading = settings_and_reading(others)
    sizes = given({"facts": facts, "entities": entities, "relations": relations, "times": times})
    result = tkg_jax.bench(data or data_option or [], model, sizes=sizes, profile=profile, reading=reading, **settings)
    if as_json:
        return print_json(result)
    _print_speed(result)
    if profile:
        print(printable(f"The trace is in {profile}. Open it with `xprof {profile}`, or at ui.perfetto.dev."))


def _print_speed(result: Mapping[str, Any]) -> None:
    from tkg_jax.cli.tables import print_table

    print(printable(f"{result['model']} on {result['data']}"))
    print(f"{result['machine']}: {result['machine_flops_per_second'] / 1e9:,.0f} GFLOP/s in a large matrix product")
    parts = [part for part in ("training", "ranking") if result[part]]
    rows = (
        [label, *("" if result[part][key] is None else text(result[part][key]) for part in parts)]
        for key, (label, text) in _ROWS.items()
    )
    print_table(["", *parts], rows)
