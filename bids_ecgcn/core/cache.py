"""The one cache: what an analysis has worked out, in memory and in the work folder."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar

import numpy as np

from bids_ecgcn.core.work import WorkFolder

Value = TypeVar("Value")

CACHE_MB = 400  # Of the entries that are not pinned


@dataclass(frozen=True, eq=False)
class FeatureCache:
    """A least-recently-used cache that lives as long as the `Inputs` that hold it.

    A key must have the `checksum` of all that its value depends on. A value's arrays become
    read-only. Nothing is evicted by hand, and no result depends on what the cache holds. Memory
    is for what needs no labels. What later calls can use goes to `work`, as do finished folds.
    """

    work: WorkFolder = field(default_factory=WorkFolder)
    _pinned: dict[Hashable, Any] = field(default_factory=dict)
    _recent: dict[Hashable, Any] = field(default_factory=dict)  # The least recently used first

    def get(self, key: Hashable, make: Callable[[], Value], pin: bool = False) -> Value:
        """The value under `key`, made on first use. `pin` keeps what is too slow to make twice."""
        entries = self._pinned if pin else self._recent
        value = entries.get(key)
        if value is None:
            self._evict()
            value = make()
            for array in _arrays(value):
                array.flags.writeable = False
        if not pin:
            entries.pop(key, None)
        entries[key] = value
        return value

    def kept(
        self, key: tuple[Hashable, ...], make: Callable[[], Value], pin: bool = False
    ) -> Value:
        """Like `get`, and kept in the work folder too."""
        return self.get(key, lambda: self.work.get(key, make), pin)

    def _evict(self) -> None:
        """Make room before a new value is made. Arrays that entries share count once."""
        counted = set(map(id, _arrays(list(self._pinned.values()))))
        size = 0
        for key, value in reversed(list(self._recent.items())):
            arrays = {id(array): array.nbytes for array in _arrays(value)}
            size += sum(arrays[each] for each in arrays.keys() - counted)
            counted |= arrays.keys()
            if size > CACHE_MB * 2**20:
                self._recent.pop(key, None)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """Every array in a nest of dataclasses, mappings, lists and tuples."""
    if isinstance(value, np.ndarray):
        yield value
    elif is_dataclass(value):
        yield from _arrays(vars(value))
    elif isinstance(value, Mapping):
        yield from _arrays(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _arrays(each)


def checksum(*parts: np.ndarray | str) -> str:
    """The SHA-256 of some arrays and texts."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            digest.update(f"{part}\0".encode())
        else:
            digest.update(f"{part.shape}\0".encode())
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()
