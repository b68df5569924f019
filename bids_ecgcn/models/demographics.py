"""What could be guessed without imaging: logistic regression on age, sex, site and motion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.models.base import Fit, Split, prevalence_fit
from bids_ecgcn.models.inputs import Inputs

CONFOUNDERS = ("age", "sex", "site", "mean_fd")
NOTHING_KNOWN = (
    "No age, sex, site or motion is known or varies, so everyone got the training share of cases."
)


@dataclass(frozen=True)
class Demographics:
    measure = None
    transductive = False

    @staticmethod
    def columns(inputs: Inputs) -> list[str]:
        """The graph's terms count too: a gain from them is no gain from imaging."""
        table, names = inputs.cohort.phenotypes, dict.fromkeys([*CONFOUNDERS, *inputs.terms])
        return [name for name in names if name in table and table[name].nunique(dropna=False) > 1]

    def fit(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        known = inputs.cohort.phenotypes[self.columns(inputs)]
        values = (pd.get_dummies(known) if known.shape[1] else known).to_numpy(float)
        # A graph can tell who lacks a value, so this model must be able to.
        design = np.hstack([values, known.isna().to_numpy(float)])
        return [_fit(design, split) for split in splits]


def _fit(design: Array, split: Split) -> Fit:
    centred = np.nan_to_num(design - mean_of_present(design[split.train]))
    spread = centred[split.train].std(axis=0)
    if not (varying := spread > 1e-12).any():
        return prevalence_fit(len(design), split, NOTHING_KNOWN)
    values = centred[:, varying] / spread[varying]
    model = LogisticRegression(solver="newton-cholesky").fit(values[split.train], split.labels)
    return Fit(model.predict_proba(values)[:, 1])
