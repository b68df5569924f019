"""Nests of this package's dataclasses as bytes, without pickles.

A file has a line of JSON that describes the nest, then the arrays' values. A CRC-32 follows each of
the two parts. Arrays are streamed, so a table that is mapped to a file is never in memory whole.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
from isal.isal_zlib import crc32

from bids_ecgcn.core.pieces import empty_table

PACKAGE = "bids_ecgcn."
NUMBERS = "biuf"  # The kinds of dtype that can be written


class Packed:
    """A value taken apart. Raises a TypeError for one that `read_packed` could not give back."""

    def __init__(self, value: Any) -> None:
        self.arrays: list[np.ndarray] = []
        self._positions: dict[int, int] = {}  # An array that occurs twice is written once.
        self.nest = self._described(value)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def write(self, file: BinaryIO, name: str) -> None:
        layouts = [(each.dtype.str, each.shape, _axes(each)) for each in self.arrays]
        header = json.dumps([name, self.nest, layouts]).encode() + b"\n"
        file.write(header + crc32(header).to_bytes(4))
        total = 0
        for array in self.arrays:
            values = np.ravel(array.transpose(_axes(array))).data
            file.write(values)
            total = crc32(values, total)
        file.write(total.to_bytes(4))

    def _described(self, value: Any) -> Any:
        """As JSON takes it. Whatever is no plain value becomes a list that begins with its kind."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in NUMBERS:
            if isinstance(value, np.generic):
                return ["number", value.dtype.str, value.item()]
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.arrays)
                self.arrays.append(value)
            return ["array", self._positions[id(value)]]
        if kind in (list, tuple):
            return [kind.__name__, *map(self._described, value)]
        if isinstance(value, Mapping):
            return ["dict", *map(self._described, value.items())]
        if is_dataclass(kind) and kind.__module__.startswith(PACKAGE):
            own = {each.name: getattr(value, each.name) for each in fields(kind)}
            return ["dataclass", kind.__module__, kind.__name__, self._described(own)]
        raise TypeError(f"A {kind.__name__} cannot be packed.")


def _axes(array: np.ndarray) -> list[int]:
    """The order of its axes in memory. Keeping that keeps the order of sums, and their rounding."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def read_packed(file: BinaryIO, name: str) -> Any:
    """The value that was written under this name. A damaged file raises a ValueError."""
    header = file.readline()
    if not header or file.read(4) != crc32(header).to_bytes(4):
        raise ValueError("The header is damaged.")
    written_as, nest, layouts = json.loads(header)
    if written_as != name:
        raise ValueError("The file was renamed.")
    arrays = []
    total = 0
    for dtype, shape, axes in layouts:
        if np.dtype(dtype).kind not in NUMBERS:
            raise ValueError("An array is not of numbers.")
        array = empty_table(*(shape[axis] for axis in axes), dtype=dtype)
        values = array.reshape(-1).data
        if file.readinto(values) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError("The file is cut short.")
        total = crc32(values, total)
        arrays.append(array.transpose(np.argsort(axes).tolist()))
    if file.read() != total.to_bytes(4):
        raise ValueError("The values are damaged.")
    return _rebuilt(nest, arrays)


def _rebuilt(described: Any, arrays: list[np.ndarray]) -> Any:
    match described:
        case ["array", position]:
            return arrays[position]
        case ["number", dtype, value]:
            return np.dtype(dtype).type(value)
        case ["list", *items]:
            return [_rebuilt(each, arrays) for each in items]
        case ["tuple", *items]:
            return tuple(_rebuilt(each, arrays) for each in items)
        case ["dict", *pairs]:
            return dict(_rebuilt(each, arrays) for each in pairs)
        case ["dataclass", module, name, own]:
            kind = getattr(import_module(module), name) if module.startswith(PACKAGE) else None
            if not (isinstance(kind, type) and is_dataclass(kind) and kind.__module__ == module):
                raise ValueError(f"{name} is not one of this package's dataclasses.")
            return kind(**_rebuilt(own, arrays))
    return described
