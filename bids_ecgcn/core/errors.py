"""The errors that users are meant to read."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad call or unusable input. The message names the cause and the remedy in one line.

    Examples
    --------
    >>> from bids_ecgcn import GroupSettings, InputError
    >>> try:
    ...     GroupSettings(folds=1)
    ... except InputError as error:
    ...     print(error)
    `folds` takes a whole number of at least 2, not 1.
    """


class BadCell(InputError):
    """One cell of a table cannot be read. `row` is its index there."""

    def __init__(self, message: str, row: object = None) -> None:
        super().__init__(message)
        self.row = row


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
