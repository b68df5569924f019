"""What is tested, what is allowed for, and who is related."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import orth

from bids_ecgcn.analyses.edges.extremes import winsorised, with_extremes_apart
from bids_ecgcn.core.data import Array


@dataclass(frozen=True, eq=False)
class Design:
    tested: Array  # (subject, column)
    nuisance: Array  # (subject, column): orthonormal, and spanning the constant
    families: Array  # (subject,): numbers from 0, shared by relatives and by one person's rows

    @classmethod
    def of(
        cls, tested: Array, covariates: pd.DataFrame | None = None, families: Array | None = None
    ) -> Self:
        """`tested` is a number or 0/1 for each subject, or the `indicators` of several groups.

        Covariates that are not numbers are categories. They may repeat each other, and have gaps.
        """
        tested = np.apply_along_axis(winsorised, 0, np.asarray(tested, float))
        covariates = None if covariates is None else with_extremes_apart(covariates)
        subjects = len(tested)
        columns = [] if covariates is None else [_coded(each) for _, each in covariates.items()]
        return cls(
            tested.reshape(subjects, -1),
            orth(np.column_stack([np.ones(subjects), *columns]), rcond=1e-6),
            np.arange(subjects) if families is None else pd.factorize(np.asarray(families))[0],
        )


def indicators(groups: Array) -> Array:
    """A 0/1 column for each group but the first in sorted order, which is the reference."""
    return np.equal.outer(groups, np.unique(groups)[1:]).astype(float)


def _coded(covariate: pd.Series) -> Array:
    """Those who lack a value get a mean of their own, so that nobody is lost to a covariate."""
    if not pd.api.types.is_numeric_dtype(covariate):
        return pd.get_dummies(covariate).to_numpy(float)
    values = covariate.astype(float)
    scaled = (values - values.mean()) / (values.std() or 1)
    return np.column_stack([scaled.fillna(0), values.isna()])
