"""Pearson's partial correlation, with an interval and a test on Fisher's z.

The variance of z is the larger of Fisher's, 1 / (people - covariates - 3), and the sandwich over
families. The first is right for normal data. The second allows for relatives, outliers and sites
of unequal spread. It is taken under the null hypothesis, as in a score test: taken at the estimate,
it gives false findings when a few people have most of the variance.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.evaluation.edge_model import ROUNDING, Design, residualise
from bids_ecgcn.evaluation.metrics import Estimate, sandwich_variance, t_test

FEWEST_DEGREES_OF_FREEDOM = 3


@dataclass(frozen=True, eq=False)
class PartialCorrelation:
    adjusted: Array  # (subject, 2): both variables less what the covariates explain, plus the mean
    estimate: Estimate  # NaN with too few people, or where the covariates leave nothing of one

    @classmethod
    def of(cls, pairs: Array, covariates: pd.DataFrame, people: Array, families: Array) -> Self:
        """Correlate the two columns of (subject, 2) `pairs`, which have no gaps."""
        basis = Design.of(pairs[:, 0], covariates).nuisance
        residuals = residualise(basis, pairs)
        adjusted = residuals + pairs.mean(axis=0)
        clusters = pd.factorize(families)[0]
        freedom = len(np.unique(people)) - basis.shape[1] - 2  # The basis spans the constant too.
        varies = np.linalg.norm(residuals, axis=0) > ROUNDING * np.linalg.norm(pairs, axis=0)
        if min(freedom, clusters.max()) < FEWEST_DEGREES_OF_FREEDOM or not varies.all():
            return cls(adjusted, Estimate())
        products = (residuals / np.linalg.norm(residuals, axis=0)).prod(axis=1)
        r = products.sum()
        sandwich = sandwich_variance(products, clusters) / (1 - basis.shape[1] / len(pairs))
        error = np.sqrt(max(sandwich, 1 / freedom))
        found = t_test(np.arctanh(r * (1 - ROUNDING)), error, clusters.max())
        estimate = Estimate(r, low=np.tanh(found.low), high=np.tanh(found.high), p=found.p)
        return cls(adjusted, estimate)
