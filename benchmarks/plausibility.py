"""How far real scans lie from the limits at which series and matrices are refused.

    python -m benchmarks.plausibility [COHORT...]

Each scan of each shared cohort is checked as a series and as Pearson's r. Every tenth is also
checked with few regions, as partial correlations, and with a step of five standard deviations.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.covariance import ledoit_wolf

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.readers import plausibility
from bids_ecgcn.inputs.readers.matrices import correlations
from bids_ecgcn.inputs.readers.regional import _refuse_other_shapes_of_matrix

SHARED = Path(__file__).resolve().parents[2] / "shared"


def refused(check: Callable, *arguments: object) -> bool:
    try:
        check(*arguments)
    except InputError:
        return True
    return False


def partial(series: np.ndarray) -> np.ndarray:
    precision = np.linalg.inv(ledoit_wolf(series)[0])
    scale = precision.diagonal() ** -0.5
    return np.eye(len(scale)) - precision * np.outer(scale, scale)


def figures(series: np.ndarray, thorough: bool, rng: np.random.Generator) -> dict[str, float]:
    series = series[:, series.std(axis=0) > 0]
    series = (series - series.mean(axis=0)) / series.std(axis=0)
    matrix = np.corrcoef(series.T)
    found = {
        "largest step": plausibility.steps(series).max(),
        "highest mean r": matrix[np.triu_indices(len(matrix), 1)].mean(),
        "series refused": refused(plausibility.check_series, "", series)
        or refused(_refuse_other_shapes_of_matrix, Path(), series),
        "r refused": refused(correlations, matrix, ""),
    }
    if thorough:
        few = series[:, rng.permutation(len(matrix))[:15]]
        joined = series + 5 * (np.arange(len(series)) > len(series) / 2)[:, None]
        found["r of 15 refused"] = refused(correlations, np.corrcoef(few.T), "")
        found["partial refused"] = refused(correlations, partial(series), "")
        found["partial of 15 refused"] = refused(correlations, partial(few), "")
        found["step refused"] = refused(plausibility.check_series, "", joined)
    return found


def main(names: list[str]) -> None:
    sys.path.insert(0, str(SHARED / "tools"))
    import cohorts

    rng = np.random.default_rng(0)
    rows = {}
    for name in names or sorted(path.stem for path in cohorts.DATA.glob("cohorts/*.npz")):
        scans = cohorts.load(name).scans.values()
        each = [figures(series, n % 10 == 0, rng) for n, series in enumerate(scans)]
        table = pd.DataFrame(each).astype(float)
        shares = table.filter(like="refused").mean()
        rows[name] = {"scans": len(table), **table.iloc[:, :2].max(), **shares}
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main(sys.argv[1:])
