"""Impute a confound's blank cells from the scans, by kernel ridge regression.

People whose site is blank come from several sites, and a model can still tell those apart. So they
are not alike, and to treat "blank" as one more site would let a site effect through. No outcome is
used, and no model is given the imputed values.
"""

import numpy as np
import pandas as pd
from scipy import linalg

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import evenly_spaced

FEWEST_BLANK = 5  # Fewer people cannot make a finding
FEWEST_KNOWN = 10
MOST_KNOWN = 2000  # The regression is fitted on a sample of this size
PENALTY = 0.1  # As a share of the kernel's mean diagonal, most of which is noise already


def can_impute(values: pd.Series) -> bool:
    """Whether enough cells are blank for it to matter, and enough are known to learn from."""
    enough = values.isna().sum() >= FEWEST_BLANK and values.count() >= FEWEST_KNOWN
    return enough and values.nunique() > 1


def imputed(values: pd.Series, kernel: Array) -> pd.Series:
    """(subject,) numbers or categories with no blank left, given a (subject, subject) kernel."""
    blank = np.flatnonzero(values.isna())
    known = np.flatnonzero(values.notna())
    known = known[evenly_spaced(len(known), MOST_KNOWN)]
    is_number = pd.api.types.is_numeric_dtype(values)
    coded = values.iloc[known].to_frame() if is_number else pd.get_dummies(values.iloc[known])
    truth = coded.to_numpy(float)
    mean = truth.mean(axis=0)
    penalty = PENALTY * (kernel.diagonal().mean() or 1)
    system = kernel[np.ix_(known, known)] + penalty * np.eye(len(known))
    duals = linalg.solve(system, truth - mean, assume_a="pos")
    predicted = mean + kernel[np.ix_(blank, known)] @ duals
    filled = values.copy()
    filled.iloc[blank] = predicted[:, 0] if is_number else coded.columns[predicted.argmax(axis=1)]
    return filled
