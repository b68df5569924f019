"""What could be guessed without imaging: a regression on demographics and on the acquisition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, RidgeCV

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Number
from bids_ecgcn.models.base import Fit, Model, Split
from bids_ecgcn.models.features import Constant, Rule
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.scikit import EstimatorRule
from bids_ecgcn.models.terms import DEMOGRAPHICS

ACQUISITION = ("repetition_time", "volumes", "runs", "missing_regions", "protocol", "scanner")
NOTHING_KNOWN = "Nothing but the imaging is known or varies, so everyone got the training mean."


@dataclass(frozen=True)
class Demographics(Model):
    uses_imaging = adjusts = False

    @property
    def parts(self) -> tuple[str, ...]:
        return ("demographics",)

    @staticmethod
    def columns(inputs: Inputs) -> list[str]:
        """The graph's terms count too: a gain from them is no gain from imaging."""
        table = inputs.cohort.phenotypes
        names = dict.fromkeys([*DEMOGRAPHICS, *ACQUISITION, *inputs.terms])
        return [name for name in names if name in table and table[name].nunique(dropna=False) > 1]

    def fit(self, inputs: Inputs, split: Split) -> "_Regression":
        names = self.columns(inputs)
        design = _design(inputs.cohort.phenotypes[names].iloc[split.train])
        mean = pd.Series(mean_of_present(design.to_numpy(float)), design.columns)
        centred = (design - mean).fillna(0)
        spread = centred.std(ddof=0).loc[lambda each: each > 1e-12]
        rule: Rule = Constant(split.target.guess(1))
        if len(spread):
            estimator: BaseEstimator = LogisticRegression(solver="newton-cholesky")
            if isinstance(split.target, Number):
                estimator = RidgeCV(np.logspace(-1, 4, 11))
            values = (centred[spread.index] / spread).to_numpy()
            rule = EstimatorRule(estimator.fit(values, split.target.values))
        return _Regression(names, mean[spread.index], spread, rule)

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        fitted = [self.fit(inputs, split) for split in splits]
        return [
            Fit(each.predict(inputs), notes=() if len(each.mean) else (NOTHING_KNOWN,))
            for each in fitted
        ]


@dataclass(frozen=True, eq=False)
class _Regression:
    names: list[str]
    mean: pd.Series  # By column of the design
    spread: pd.Series
    rule: Rule

    def predict(self, inputs: Inputs) -> Array:
        design = _design(inputs.cohort.phenotypes.reindex(columns=self.names))
        centred = (design.reindex(columns=self.mean.index, fill_value=0) - self.mean).fillna(0)
        return self.rule((centred / self.spread).to_numpy(float))


def _design(known: pd.DataFrame) -> pd.DataFrame:
    """A graph can tell who lacks a value, so this model must be able to."""
    values = pd.get_dummies(known, prefix_sep="=") if known.shape[1] else known
    return pd.concat([values, known.isna().add_suffix(" missing")], axis=1).astype(float)
