"""Where long work keeps its progress."""

from collections.abc import Mapping
from typing import Protocol

from bids_ecgcn.core.data import Array


class Store(Protocol):
    def load(self, name: str) -> Mapping[str, Array] | None: ...

    def save(self, name: str, arrays: Mapping[str, Array]) -> None: ...
