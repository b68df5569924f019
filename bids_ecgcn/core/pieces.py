"""Tables of everyone can fill the memory, so they are worked on in pieces, not copied whole."""

import numpy as np

from bids_ecgcn.core.data import Array

VALUES_AT_ONCE = 2**20
FEWEST_COLUMNS = 256  # Narrower pieces of a row are slow to fetch
SINGLE_FROM_SUBJECTS = 2000  # For more, (subject, subject) arrays may be in single precision
HALF_PRECISION_VALUES = 2**28  # A table larger than this, 1 GB, is kept in half precision


def pieces(count: int, each: int, fewest: int = 1) -> list[slice]:
    """Cut `count` rows, or columns, of `each` values into pieces of a handy size."""
    size = max(fewest, VALUES_AT_ONCE // max(each, 1))
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def column_pieces(columns: int, subjects: int) -> list[slice]:
    return pieces(columns, subjects, FEWEST_COLUMNS)


def evenly_spaced(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def largest(values: Array, count: int) -> Array:
    """The positions of each row's largest values, in order."""
    count = min(count, values.shape[1])
    top = np.sort(np.argpartition(-values, count - 1, axis=1)[:, :count])
    order = np.argsort(-np.take_along_axis(values, top, axis=1), axis=1, kind="stable")
    return np.take_along_axis(top, order, axis=1)


def table_precision(values: int) -> np.dtype:
    """Half precision keeps three digits, which is far more than a feature is sure of."""
    return np.dtype(np.float16 if values > HALF_PRECISION_VALUES else np.float32)


def empty_table(subjects: int, features: int) -> Array:
    return np.empty((subjects, features), table_precision(subjects * features))


def at_least_single(values: Array) -> Array:
    """A piece of such a table, fit for arithmetic."""
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
