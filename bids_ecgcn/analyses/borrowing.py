"""`group --borrow`: a study that builds on other cohorts' models, and the table of those."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.study import Analysis, Study
from bids_ecgcn.cohort.lenders import Lender
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.plus.borrowing import BorrowedAlone
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.registry import BORROWED_ALONE, STUDY_ALONE


def with_loans(study: Study, lenders: Sequence[Lender]) -> Study:
    """Every kind of ecgcn-plus then borrows, and both halves of the primary one run beside it."""
    if not lenders:
        return study
    name, primary = next(iter(study.models.items()))
    assert isinstance(primary, Plus)
    halves = {STUDY_ALONE: replace(primary, borrows=False), BORROWED_ALONE: BorrowedAlone()}
    inputs = replace(study.inputs, borrowed=tuple(lender.loan for lender in lenders))
    return replace(study, inputs=inputs, models={name: primary, **halves, **study.models})


def borrowed_table(analysis: Analysis, lenders: Sequence[Lender]) -> pd.DataFrame:
    """A row for each borrowed model: what it is, and how far the primary model trusted it."""
    chosen = pd.DataFrame([fit.chosen for fit in analysis.evaluations[0].fits])
    rows = []
    for number, lender in enumerate(lenders, 1):
        model = lender.model
        predicts = model.target.column
        if isinstance(model.target, TwoGroups):
            predicts = " against ".join(reversed(model.target.names))
        trust = chosen[f"borrowed_{number}_trust"]
        rows.append(
            {
                "borrowed": number,
                "checksum": model.checksum,
                "predicts": predicts,
                "people": model.people,
                "cohorts": len(model.members) or 1,
                "same_target": bool(lender.loan.sign),
                "beats_chance": model.shown,
                "compared_with_training": str(lender.checked),
                "trust": trust.mean(),
                "trust_low": trust.min(),
                "trust_high": trust.max(),
                "weight": np.mean(chosen[f"borrowed_{number}_weight"]),
            }
        )
    return pd.DataFrame(rows)
