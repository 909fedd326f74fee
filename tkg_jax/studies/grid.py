"""Training a run for each seed and each point of a grid of settings."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optax

from tkg_jax._util.errors import counted, require
from tkg_jax._util.settings import Settings, frozen
from tkg_jax.data.loading import Data
from tkg_jax.data.summary import describe_loading
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.in_training import OnEpoch
from tkg_jax.runs.run import Run
from tkg_jax.runs.scheduling import checked_runs, train_on_all_hosts
from tkg_jax.runs.setup import new_trainer
from tkg_jax.runs.weights import Init, inherited_settings, weights_of
from tkg_jax.training import hosts
from tkg_jax.training.optimizers import with_objects_as_parts

_MOST_MEMBERS = 10_000


def train_many(
    data: Data | None,
    model: str | None = None,
    *,
    out: str | os.PathLike[str],
    seeds: int = 1,
    grid: Mapping[str, Sequence[Any]] | None = None,
    wave_size: int | None = None,
    init: Init | None = None,
    allow_overlap: bool = False,
    reading: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    on_epoch: OnEpoch | None = None,
    **settings: Any,
) -> list[Run]:
    """Train a run for each seed and each combination of the grid's values. Runs that are already there go on.

    Args:
        data: whatever `load` takes.
        model: a name from `tkg-jax models`. By default Tally, for the task that the split sets.
        out: the folder in which each run gets a subfolder, such as `dim=32,seed=0`.
        seeds: how many, counting up from the setting `seed`.
        grid: a list of values for each setting that varies.
        wave_size: the most runs under one `vmap`. By default 1 on a CPU, and otherwise as many as fit.
        init: a run whose weights every run starts from, as in `train`.
        allow_overlap: likewise.
        reading: keywords of `load`.
        tensorboard: also write each run's log for TensorBoard.
        progress: print a line per run and epoch to standard error.
        on_epoch: is called with each epoch's line of a log and the name of its `run`. Returning True stops that run.
        **settings: as for `train`. They hold in all runs.

    Returns:
        The runs in the grid's order, less any that failed, of which it warns.
    """
    folder, grid = Path(out).expanduser(), dict(grid or {})
    _require_valid(seeds, grid, wave_size, settings)
    _require_room(folder)
    weights = None if init is None else weights_of(init)
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    with _warning_once_of_each():
        first = new_trainer(model, data, reading or {}, settings | points[0], weights)
        members, chosen, inherited = {}, {}, inherited_settings(weights) if weights else {}
        for point, more in product(points, range(seeds)):
            own = first.choose_settings(first.model, first.graph, inherited | with_objects_as_parts(settings | point))
            own = own.updated(seed=own.seed + more)
            path = folder / _name(own, grid)
            members[path], chosen[path] = settings | point | {"seed": own.seed}, own
        _require_as_before(chosen, given={*settings, *grid})
        options: dict[str, Any] = dict(init=weights, allow_overlap=allow_overlap, tensorboard=tensorboard)
        runs = checked_runs(first.graph, first.model, members, progress=progress, **options)
    if progress and hosts.is_first_host():
        print(*describe_loading(first.graph), f"Training {counted(len(runs), 'run')}.", sep="\n", file=sys.stderr)
    for run in runs:
        run.on_epoch = partial(_with_name, on_epoch, run.folder.path.name) if on_epoch else None
    return train_on_all_hosts(runs, wave_size)


def _require_valid(seeds: int, grid: Mapping[str, Any], wave_size: int | None, settings: Mapping[str, Any]) -> None:
    for flag, count in ("--seeds", seeds), ("--wave-size", 1 if wave_size is None else wave_size):
        require(isinstance(count, Integral) and count >= 1, f"{flag} must be at least 1, not {count!r}.")
    members = seeds
    for name, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Iterator)
        require(is_list and len(values), f"The grid needs a list of values for {name}, not {values!r}.")
        require(
            not any(callable(value) or isinstance(value, optax.GradientTransformation) for value in values),
            f"A grid names its runs by their values, so it takes no objects for {name}. Register them, and list names.",
        )
        require(name not in settings, f"{name} is both in the grid and a setting of all runs. Give it once.")
        members *= len(values)
    require(seeds == 1 or "seed" not in grid, "Both --seeds and the grid choose the seeds. Give one of them.")
    require(members <= _MOST_MEMBERS, f"The grid has {members:,} runs, and the limit is {_MOST_MEMBERS:,}. Use tune.")


def _require_room(folder: Path) -> None:
    is_ours = RunFolder(folder).is_vacant or (folder.is_dir() and any(folder.glob("*seed=*")))
    require(is_ours, f"{folder} already exists, and holds no runs of a grid. Choose another --out.")


def _require_as_before(members: Mapping[Path, Settings], given: Collection[str]) -> None:
    """Refuse to give new runs a default where the runs that are there have another value."""
    begun = [folder for folder in map(RunFolder, members) if folder.is_started]
    for folder in begun if len(begun) < len(members) else ():
        for name, saved in folder.read_manifest().settings.items():
            now = getattr(members[folder.path], name, saved)
            require(
                name in given or now == frozen(saved),
                f"{folder.path} has {name} = {saved}, and the new runs would get {now}. Give the settings as before.",
            )


def _name(settings: Settings, grid: Iterable[str]) -> str:
    """Name a run's folder after its values, however they were spelled and in whichever order."""
    names = [*sorted(set(grid) - {"seed"}), "seed"]
    return ",".join(f"{name}={quote(str(getattr(settings, name)), safe='+')}" for name in names)


def _with_name(on_epoch: OnEpoch, name: str, entry: Mapping[str, Any]) -> object:
    return on_epoch({"run": name, **entry})


@contextmanager
def _warning_once_of_each() -> Iterator[None]:
    """Hold back the block's warnings, since each run would repeat those of the first."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
