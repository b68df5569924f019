"""A model's figures as text. Each is rounded here, once, so that it has one value on the page."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bids_ecgcn.report.formats import Estimate, fixed, signed
from bids_ecgcn.report.results import Results


class Metric(NamedTuple):
    value: float  # The mean over folds
    chance: float
    mean: str
    interval: str
    spread: str | None  # The SD and the interval, on two lines
    guess: str  # What chance gives


def estimates(results: Results, model: str) -> dict[str, Metric]:
    found = {}
    for row in results.table("metrics", model).itertuples():
        least = least_digits(row.metric, row.chance)
        mean, interval, digits = Estimate.of(row.mean, row.ci_low, row.ci_high, row.chance, least)
        spread = None if pd.isna(row.sd) else f"SD {fixed(row.sd, digits)}\n{interval}"
        guess = fixed(row.chance, least)
        found[row.metric] = Metric(row.mean, row.chance, mean, interval, spread, guess)
    return found


def least_digits(metric: str, chance: float) -> int:
    """An error has the outcome's units, and gets about three significant digits."""
    return max(2 - int(np.floor(np.log10(chance))), 0) if metric == "mae" else 2


def in_outcome_units(results: Results) -> Callable[[Any], str]:
    """How to write a number that is predicted: with the decimals of its error."""
    chance = results.table("metrics", results.models[0]).set_index("metric")["chance"]
    return lambda value: fixed(value, least_digits("mae", chance["mae"]))


def difference(comparison: Mapping[str, Any], metric: str) -> Estimate:
    """Of a row of comparisons.tsv."""
    gain = comparison[f"{metric}_difference"]
    found = Estimate.of(gain, comparison["ci_low"], comparison["ci_high"], 0, 3)
    return found._replace(mean=signed(gain, found.digits))
