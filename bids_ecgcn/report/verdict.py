"""A verdict in words. The log, verdicts.tsv, the page and the methods text all have these."""

import shlex
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.core.target import Number, Target
from bids_ecgcn.evaluation.metrics import LEVEL
from bids_ecgcn.evaluation.verdict import Finding, Verdict
from bids_ecgcn.models.demographics import ACQUISITION
from bids_ecgcn.report import formats

UNCHECKED = "Confounds were not checked: not even age, sex, site or motion is allowed for."
ONLY_ACQUISITION = (
    "Other confounds were not checked: age, sex, site and motion are not allowed for."
)


def people_checked(confounds: Collection[str]) -> bool:
    """Whether anything is allowed for beyond what the scans record of themselves."""
    return any(name not in (*ACQUISITION, "session", "missing_features") for name in confounds)


def allowed_for(reasons: pd.DataFrame) -> list[str]:
    """confounds.tsv in sentences, for the log and the top of the page."""
    used = reasons[reasons["used"].astype(bool)]
    told = reasons[reasons["reason"].str.contains("-confounds") & ~reasons["used"].astype(bool)]
    sentences = []
    for verb, rows in (("Allowed for", used), ("Not allowed for", told)):
        for reason, names in rows.groupby("reason", sort=False)["column"]:
            why = str(reason)[0].lower() + str(reason)[1:].removesuffix(".")
            each = "each: " if len(names) > 1 else ""
            sentences.append(f"{verb}: {formats.variables(names)} ({each}{why}).")
    if not people_checked(used["column"].tolist()):
        sentences.append(ONLY_ACQUISITION if len(used) else UNCHECKED)
    return sentences


def way_out(culprits: Sequence[str]) -> str:
    return (
        f"If the difference in {formats.variables(culprits)} is the very thing that you study, "
        f"give --not-confounds {shlex.join(culprits)}."
    )


def statement(verdict: Verdict, target: Target) -> str:
    said = _of_scores(verdict, target)
    if verdict.shown and not verdict.explainable:
        return f"{said} But connectivity is not shown to add anything to the study's own measures."
    return said


def _of_scores(verdict: Verdict, target: Target) -> str:
    metric = target.headline_title
    if verdict.finding is Finding.CONFOUNDED:
        causes = formats.variables(verdict.confounded_by)
        those = "that" if len(verdict.confounded_by) == 1 else "those"
        apart = "The groups differ so much in"
        if isinstance(target, Number):
            apart = f"{target.column} goes so closely with"
        return (
            f"{apart} {causes} that too few people are alike to compare, so a score may come from "
            f"{those} alone."
        )
    if verdict.may_be_training:
        return (
            f"The {metric} is well above the model's own cross-validated one, or rests on people "
            "whom the model seems to recall. These scans could not be compared with those of "
            "training, so it cannot be told from a test on "
            "people whom the model was trained on. To settle that, get the training output folder, "
            "and point --model at the model inside it."
        )
    if np.isnan(verdict.headline.low):
        return f"Too few folds gave an {metric} for an interval."
    if not verdict.headline.low > target.chance_level:
        place = "lies below" if verdict.headline.high < target.chance_level else "includes"
        return f"The interval of the {metric} {place} {target.chance_level:g}, which is chance."
    if np.isnan(verdict.adjusted.p):
        return "This model uses no imaging, so it can show nothing about it."
    p = formats.p_equals(verdict.adjusted.p).replace("\N{NBSP}", " ")
    if not verdict.adjusted.p < 1 - LEVEL:
        return (
            f"The {metric} is above chance, but among people who are alike in "
            f"{_variables(verdict)} it is {formats.fixed(verdict.adjusted.skill)} ({p}), so those "
            "may explain it."
            if verdict.alike_in
            else f"The interval of the {metric} is above chance, but the score test fails ({p})."
        )
    if not verdict.shown:
        return f"The interval of the {metric} is above chance, but the permutation test disagrees."
    if not verdict.alike_in:
        return f"The {metric} is above chance ({p}). {UNCHECKED}"
    said = (
        f"The {metric} is above chance, and is {formats.fixed(verdict.adjusted.skill)} among "
        f"people who are alike in {_variables(verdict)} ({p})."
    )
    return said if people_checked(verdict.alike_in) else f"{said} {ONLY_ACQUISITION}"


def _variables(verdict: Verdict) -> str:
    return formats.variables(verdict.alike_in)
