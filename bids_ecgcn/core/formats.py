"""How numbers and lists are written in pages and in the methods text."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

MISSING = "n/a"
MINUS = "\N{MINUS SIGN}"
SIGNIFICANT = 0.05
MOST_DECIMALS = 7  # The tables hold no more
TITLES = {
    "mean_fd": "mean FD",
    "repetition_time": "TR",
    "volumes": "usable volumes",
    "runs": "number of runs",
    "missing_regions": "missing regions",
    "missing_features": "missing features",
}


def fixed(value: Any, digits: int = 2) -> str:
    if pd.isna(value):
        return MISSING
    return f"{value:z,.{digits}f}".replace("-", MINUS)


def count(value: Any) -> str:
    return fixed(value, 0)


def significant(value: Any, digits: int = 3) -> str:
    if pd.isna(value):
        return MISSING
    if abs(value) >= 10**digits:
        return count(value)
    rounded = float(f"{value:z.{digits}g}")
    return np.format_float_positional(rounded, trim="-").replace("-", MINUS)


def signed(value: Any, digits: int = 2) -> str:
    text = fixed(value, digits)
    return "+" + text if text != MISSING and round(value, digits) > 0 else text


def percent(value: Any, digits: int = 0) -> str:
    return MISSING if pd.isna(value) else fixed(100 * value, digits) + "%"


def p_value(value: Any) -> str:
    if pd.isna(value):
        return MISSING
    if value < 0.001:
        return "< 0.001"
    return fixed(value, decimals([value], SIGNIFICANT, 3 if value < 0.1 else 2))


def p_equals(value: Any) -> str:
    """With spaces at which no line breaks."""
    text = p_value(value)
    return unbroken(f"p {text}" if text.startswith("<") else f"p = {text}")


def unbroken(text: str) -> str:
    """So that no line ends in the middle of a p value."""
    return re.sub(r"\bp ([<=]) ", "p\N{NBSP}\\1\N{NBSP}", text)


def interval(low: Any, high: Any, digits: int = 2) -> str:
    if pd.isna(low) or pd.isna(high):
        return MISSING
    return f"{fixed(low, digits)} to {fixed(high, digits)}"


def decimals(values: Iterable[Any], line: Any, digits: int = 2) -> int:
    """As many as it takes to see on which side of `line` each value lies, and at least `digits`."""
    apart = [float(value) for value in values if pd.notna(value) and value != line]
    while digits < MOST_DECIMALS and any(fixed(v, digits) == fixed(line, digits) for v in apart):
        digits += 1
    return digits


class RoundedEstimate(NamedTuple):
    """A mean and its interval, rounded alike wherever they are shown."""

    mean: str
    interval: str
    digits: int

    @classmethod
    def of(cls, mean: Any, low: Any, high: Any, chance: Any, digits: int = 2) -> Self:
        digits = decimals([low, high], chance, digits)
        return cls(fixed(mean, digits), interval(low, high, digits), digits)


def plain(value: Any) -> str:
    """Any setting or cell as text."""
    if isinstance(value, list | tuple):
        return ", ".join(map(plain, value)) or "none"
    if isinstance(value, dict):
        return "; ".join(f"{key}: {plain(each)}" for key, each in value.items()) or "none"
    if pd.isna(value):
        return MISSING
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


def counted(number: int, one: str, many: str = "") -> str:
    return f"{count(number)} {one if number == 1 else many or one + 's'}"


def joined(items: Iterable[Any], word: str = "and") -> str:
    *rest, last = [str(item) for item in items] or [""]
    return f"{', '.join(rest)} {word} {last}" if rest else last


def variable(name: str) -> str:
    """A phenotype's name in a sentence."""
    return TITLES.get(name, name)


def variables(names: Iterable[str]) -> str:
    return joined(map(variable, names))


def region(name: str) -> str:
    """Without the word that begins every name in the built-in atlases."""
    return name.removeprefix("17Networks_")


def shortened(text: str, most: int = 28) -> str:
    """For a figure, where one long name would squeeze out the data."""
    half = most // 2
    return text if len(text) <= most else f"{text[: half - 1]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
