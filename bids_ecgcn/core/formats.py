"""How numbers, names and lists are written in the log, the pages and the methods text.

A number that is not known is written as "n/a", and a negative one has a true minus sign.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

MISSING = "n/a"
MINUS = "\N{MINUS SIGN}"
SIGNIFICANT = 0.05
MOST_DECIMALS = 7  # The tables hold no more
# The variables that the app names itself. A user's column keeps its own spelling.
VARIABLE_TITLES = {
    **{name: name for name in ("age", "sex", "site", "protocol", "preprocessing", "scanner")},
    "mean_fd": "mean FD",
    "repetition_time": "TR",
    "volumes": "usable volumes",
    "runs": "number of runs",
    "missing_regions": "missing regions",
    "missing_features": "missing features",
    "mean_fd_change": "change in mean FD",
    "volumes_change": "change in usable volumes",
    "repetition_time_change": "change in TR",
    **{f"{name}_change": f"change of {name}" for name in ("site", "protocol", "scanner")},
    "preprocessing_change": "change of preprocessing",
    "matrix_noise": "noise of the matrix",
    "baseline_value": "baseline value",
    "baseline_label": "baseline label",
    "days_between_visits": "days between the visits",
}
VARIABLE_UNITS = {"age": "years", "mean_fd": "mm", "repetition_time": "s"}
VARIABLE_UNITS |= {"mean_fd_change": "mm", "repetition_time_change": "s"}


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


def effect(value: Any) -> str:
    """With its sign and three decimals, or more where those would all be zero."""
    return signed(value, decimals([value], 0, 3))


def percent(value: Any, digits: int = 0) -> str:
    return MISSING if pd.isna(value) else fixed(100 * value, digits) + "%"


def p_value(value: Any) -> str:
    if pd.isna(value):
        return MISSING
    if value < 0.001:
        return "< 0.001"
    return fixed(value, decimals([value], SIGNIFICANT, 3))


def p_equals(value: Any) -> str:
    """Such as "p = 0.03" or "p < 0.001", with non-breaking spaces."""
    text = p_value(value)
    return unbroken(f"p {text}" if text.startswith("<") else f"p = {text}")


def unbroken(text: str) -> str:
    """Put non-breaking spaces into each p value of a text."""
    return re.sub(r"\bp ([<=]) ", "p\N{NBSP}\\1\N{NBSP}", text)


def interval(low: Any, high: Any, digits: int = 2) -> str:
    if pd.isna(low) or pd.isna(high):
        return MISSING
    return f"{fixed(low, digits)} to {fixed(high, digits)}"


def decimals(values: Iterable[Any], threshold: Any, digits: int = 2) -> int:
    """The fewest decimals, from `digits` up, at which no value rounds to `threshold`."""
    apart = [float(value) for value in values if pd.notna(value) and value != threshold]
    while digits < MOST_DECIMALS and fixed(threshold, digits) in [fixed(v, digits) for v in apart]:
        digits += 1
    return digits


def shared_decimals(values: Iterable[Any], threshold: Any, digits: int = 2) -> int:
    """As `decimals` for a whole column, which gets at most one more for the sake of one value."""
    return min(decimals(values, threshold, digits), digits + 1)


class RoundedEstimate(NamedTuple):
    """A mean and its interval, rounded alike wherever they are shown."""

    mean: str
    interval: str
    digits: int

    @classmethod
    def of(cls, mean: Any, low: Any, high: Any, chance: Any, digits: int = 2) -> Self:
        """With enough decimals to see on which side of `chance` the interval ends."""
        digits = decimals([low, high], chance, digits)
        return cls(fixed(mean, digits), interval(low, high, digits), digits)

    @classmethod
    def change(cls, mean: Any, low: Any, high: Any, digits: int = 2) -> Self:
        """A difference, which has a sign and is judged against zero."""
        rounded = cls.of(mean, low, high, 0, digits)
        return rounded._replace(mean=signed(mean, rounded.digits))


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
    return VARIABLE_TITLES.get(name, name)


def variable_heading(name: str, units: Mapping[str, str] | None = None) -> str:
    """A phenotype's name in a table, with its unit. `units` has those of the user's columns."""
    title = variable(name)
    if name in VARIABLE_TITLES:
        title = title[0].upper() + title[1:]
    return with_unit(title, VARIABLE_UNITS.get(name) or (units or {}).get(name))


def with_unit(title: str, unit: str | None) -> str:
    """Such as "age (years)". A title that ends in a remark in brackets has said it already."""
    return f"{title} ({unit})" if unit and not title.endswith((")", "]")) else title


def variables(names: Iterable[str]) -> str:
    return joined(map(variable, names))


def region(name: str) -> str:
    """A region's name without the prefix that all have in the built-in atlases."""
    return name.removeprefix("17Networks_")


def with_short_regions(edges: pd.DataFrame) -> pd.DataFrame:
    return edges.assign(source=edges["source"].map(region), target=edges["target"].map(region))


def shortened(text: str, most: int = 28) -> str:
    """Cut the middle out of a long name, which would squeeze a figure's data."""
    half = most // 2
    return text if len(text) <= most else f"{text[: half - 1]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def short_labels(names: Iterable[str], most: int = 28) -> dict[str, str]:
    """Each name `shortened`. Those that would be alike keep more, until all can be told apart."""
    labels = {name: shortened(name, most) for name in names}
    while len(set(labels.values())) < len(labels):
        most += 2
        times = Counter(labels.values())
        labels |= {name: shortened(name, most) for name in labels if times[labels[name]] > 1}
    return labels


def region_labels(names: Iterable[str], most: int = 28) -> dict[str, str]:
    """A label for each of an atlas's regions, which no other has."""
    plain = {name: region(name) for name in names}
    if len(set(plain.values())) < len(plain):
        plain = {name: name for name in plain}
    labels = short_labels(plain.values(), most)
    return {name: labels[text] for name, text in plain.items()}
