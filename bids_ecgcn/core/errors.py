"""The errors that users are meant to read."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad call or unusable input. The message names the cause and the remedy in one line."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
