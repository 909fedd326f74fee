"""Reading a pickle of NumPy arrays without running any of its code.

NumPy's own constructors are not called either, since a forged type would let them read memory as objects.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from tkg_jax._util.errors import TkgError

_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")


def read_arrays(path: Path) -> dict[Any, np.ndarray]:
    """Read a pickled dictionary whose values are arrays of numbers."""
    with path.open("rb") as file:
        try:
            found = _Unpickler(file).load()
            if not isinstance(found, dict):
                raise TkgError(f"it holds a {type(found).__name__}")
            return {key: _values_of(value) for key, value in found.items()}
        except Exception as error:  # A damaged pickle can raise nearly anything.
            cause = error if isinstance(error, TkgError) else "it is cut short or damaged"
            raise TkgError(f"{path} is no dictionary of arrays: {cause}. Download it again from its source.") from error


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[iuf][1248]", code):
            raise TkgError(f"it holds arrays of type {code!r}")
        self.numpy = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numpy = self.numpy.newbyteorder(state[1])


class _Array:
    values: np.ndarray

    def __init__(self, *_: Any) -> None:
        """Ignore NumPy's arguments, since the values arrive in `__setstate__`."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        self.values = _from_buffer(data, kind, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, kind: _Type, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(bytes(memoryview(data)), kind.numpy).reshape(shape, order=order)


def _array_from_buffer(*arguments: Any) -> _Array:
    array = _Array()
    array.values = _from_buffer(*arguments)
    return array


_STAND_INS: dict[str, Any] = {
    "dtype": _Type,
    "ndarray": _Array,
    "_reconstruct": _Array,
    "_frombuffer": _array_from_buffer,
    "scalar": lambda kind, data: _from_buffer(data, kind, ()).item(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _NUMPY.fullmatch(module) or name not in _STAND_INS:
            raise TkgError(f"it asks to run {module}.{name}")
        # A fresh function, since a pickle may set attributes on whatever it is given.
        return lambda *arguments: _STAND_INS[name](*arguments)


def _values_of(value: Any) -> np.ndarray:
    if not isinstance(value, _Array):
        raise TkgError(f"it holds a {type(value).__name__}")
    return value.values
