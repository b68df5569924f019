"""Numbers so far from the others that one person would decide a slope.

A sandwich variance then rests on that person's residual, and has less than one degree of freedom.
Such values are winsorised (Dixon 1960). No connection has a say in that, so the tests stay valid,
and a slope keeps its units.
"""

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

EXTREME_SDS = 4  # From the mean of the others, in their SD
EXTREME_SHARE = 0.05  # Of the sum of squares. In a large cohort, 4 SDs decide nothing.
FEWEST_OTHERS = 8  # To take an SD from


def winsorised(values: Array) -> Array:
    """(subject,) values, each extreme one set to the nearest that is not. NaN stays NaN.

    The furthest value is set aside for as long as it is extreme among the rest. Others who are all
    alike give no scale, so a column of 0 and 1 never changes.
    """
    rest = np.sort(values[~np.isnan(values)])
    while len(rest) > FEWEST_OTHERS:
        squares = (rest - rest.mean()) ** 2
        furthest = 0 if squares[0] > squares[-1] else len(rest) - 1
        others = np.delete(rest, furthest)
        far = abs(rest[furthest] - others.mean()) > EXTREME_SDS * others.std(ddof=1)
        if not (np.ptp(others) and far and squares[furthest] > EXTREME_SHARE * squares.sum()):
            break
        rest = others
    return values.clip(rest[0], rest[-1]) if len(rest) else values


def with_extremes_apart(covariates: pd.DataFrame) -> pd.DataFrame:
    """A number with extreme values becomes two columns: itself winsorised, and what that removed.

    All of it is still allowed for, but the extreme values no longer set everyone else's slope.
    """
    columns = []
    for _, covariate in covariates.items():
        if pd.api.types.is_numeric_dtype(covariate):
            values = covariate.to_numpy(float, na_value=np.nan)
            excess = pd.Series(values - winsorised(values), covariate.index, name="excess")
            if excess.any():
                columns.append(excess.fillna(0))
                covariate = pd.Series(winsorised(values), covariate.index, name=covariate.name)
        columns.append(covariate)
    return pd.concat(columns, axis=1) if columns else covariates


def extreme_outcomes(values: Array, ids: list[str]) -> pd.DataFrame:
    """extreme_outcomes.tsv: whose value is extreme, and what the tests took in its place."""
    tested = winsorised(values.astype(float))
    table = pd.DataFrame({"participant_id": ids, "value": values, "tested_as": tested})
    return table[values != tested].reset_index(drop=True)
