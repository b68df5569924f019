"""Tables of everyone can fill the memory, so they are worked on in pieces, not copied whole."""

import math
import os
import tempfile

import numpy as np

VALUES_AT_ONCE = 2**20
FEWEST_COLUMNS = 256  # Narrower pieces of a row are slow to fetch
SINGLE_FROM_SUBJECTS = 2000  # For more, (subject, subject) arrays may be in single precision
MB = 2**20
MAPPED_FROM_MB = 250


def pieces(count: int, each: int, fewest: int = 1) -> list[slice]:
    """Cut `count` rows, or columns, of `each` values into pieces of a handy size."""
    size = max(fewest, VALUES_AT_ONCE // max(each, 1))
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def column_pieces(columns: int, subjects: int) -> list[slice]:
    """Slices of the columns of a (subject, column) table."""
    return pieces(columns, subjects, FEWEST_COLUMNS)


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` of the positions from 0 to `count` - 1, as a systematic sample."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of each row's largest values, in order."""
    count = min(count, values.shape[1])
    top = np.sort(np.argpartition(-values, count - 1, axis=1)[:, :count])
    order = np.argsort(-np.take_along_axis(values, top, axis=1), axis=1, kind="stable")
    return np.take_along_axis(top, order, axis=1)


def empty_table(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """An array of zeros with a row for each subject. A large one is mapped to a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAPPED_FROM_MB * MB:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:  # The map outlives the handle, and has no name on disk.
        if hasattr(os, "posix_fallocate"):  # A full disk must be an error now, not a crash later.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
