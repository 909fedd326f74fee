"""Building a trainer's data once for all runs that differ only in their seeds and their traced numbers."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, Generic, TypeVar

from tkg_jax.training import devices

_Built = TypeVar("_Built")


class BuiltOnce:
    """What some trainers have built so far. They may be in different threads."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, Lock] = {}

    def once(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """Return what was built under this key, building it if no one has."""
        with self._locks.setdefault(key, Lock()):
            if key not in self._built:
                self._built[key] = build()
        return self._built[key]

    def free_devices(self) -> None:
        """Forget what was built for the devices in use. It is built again if it is needed."""
        for key in list(self._built):
            if isinstance(key, tuple) and devices.in_use() in key:
                del self._built[key]


class shared_property(Generic[_Built]):
    """A trainer's `cached_property` that is kept in its `shared`. It must not read the seed or a traced number."""

    def __init__(self, build: Callable[[Any], _Built]) -> None:
        self.build = build

    def __get__(self, trainer: Any, owner: type | None = None) -> _Built:
        return trainer.shared.once(self.key(), lambda: self.build(trainer))

    def key(self) -> Hashable:
        return self


class shared_on_devices(shared_property[_Built]):
    """A `shared_property` that holds arrays on the devices in use. Runs on another device get their own."""

    def key(self) -> Hashable:
        return self, devices.in_use()
