"""The sentences that the log and the tables need: verdicts, confounds, gaps, extreme values.

The pages repeat them. Sentences that only a page needs are in `report`.
"""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core import formats
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.formats import RoundedEstimate, fixed, p_equals
from bids_ecgcn.core.target import Number, Target
from bids_ecgcn.evaluation.metrics import LEVEL
from bids_ecgcn.evaluation.screening import Screened
from bids_ecgcn.evaluation.verdict import Finding, Verdict

UNCHECKED = "Confounds were not checked: not even age, sex, site or motion is allowed for."
ONLY_ACQUISITION = (
    "Other confounds were not checked: age, sex, site and motion are not allowed for."
)
# Parts of the reasons in confounds.tsv
NAMED_LIKE = "It goes with the outcome, and is named like"
IMPUTED = "imputed from the scans"


def allowed_for(reasons: pd.DataFrame) -> list[str]:
    """confounds.tsv in sentences, for the log and the top of the page."""
    used = reasons[reasons["used"].astype(bool)]
    left_out = reasons[reasons["reason"].str.contains("-confounds") & ~reasons["used"].astype(bool)]
    sentences = []
    for verb, rows in (("Allowed for", used), ("Not allowed for", left_out)):
        for reason, names in rows.groupby("reason", sort=False)["column"]:
            why = str(reason)[0].lower() + str(reason)[1:].removesuffix(".")
            each = "each: " if len(names) > 1 else ""
            sentences.append(f"{verb}: {formats.variables(names)} ({each}{why}).")
    found = used.loc[used["reason"].str.startswith((Screened.CONFOUND[:-1], NAMED_LIKE)), "column"]
    if len(found):
        sentences.append(
            f"If {formats.variables(found)} {'are' if len(found) > 1 else 'is'} part of what you "
            "study, as a symptom is, name such a column with --not-confounds."
        )
    if not used["of_people"].any():
        sentences.append(ONLY_ACQUISITION if len(used) else UNCHECKED)
    return sentences


def way_out(culprits: Sequence[str]) -> str:
    """What a user can do about a study that is confounded by `culprits`."""
    return (
        f"If the difference in {formats.variables(culprits)} is the very thing that you study, "
        f"give --not-confounds {shlex.join(culprits)}."
    )


def shared_change(names: Sequence[str]) -> str:
    """Why a change in connectivity cannot be interpreted, if nearly everyone had these changes."""
    return (
        f"Nearly everyone had the same {formats.variables(names)}, so a change in connectivity may "
        "come from that alone. If it is harmless, or is what you study, give --not-confounds "
        f"{shlex.join(names)}."
    )


def of_the_scans_visit(column: str) -> str:
    """A warning that a long table could have been meant otherwise."""
    return (
        f"The table has other values of {column} at other visits. This analysis takes the value at "
        "the scan, so it says nothing of later ones. To predict those, give --outcome-session."
    )


def missed_outcomes(
    missed: pd.Series, analysed: pd.Series, arms: pd.Series | None, column: str
) -> str:
    """As `missed_visits`, for --outcome-session. Those of no known arm are counted too."""
    groups = None if arms is None else arms.fillna("no known arm")
    return _losses(missed, analysed, groups, f"a value of {column}")


def missed_visits(missed: pd.Series, analysed: pd.Series, groups: pd.Series | None) -> str:
    """Who lacks a visit, by group and by session. Empty if nobody does.

    Each series has a value for everyone. `missed` is as in cohort.tsv, and `groups` is NaN for
    whoever is in none. Fisher's exact test compares two groups' losses, and chi-square several.
    """
    sessions = missed.astype("str").str.replace(" ", " and ")
    return _losses(sessions, analysed, groups, "a usable scan")


def _losses(missed: pd.Series, analysed: pd.Series, groups: pd.Series | None, what: str) -> str:
    lacks = missed.notna()
    eligible = lacks | analysed
    if groups is not None:
        eligible &= groups.notna()
    if not lacks[eligible].any():
        return ""
    sessions = missed[eligible].value_counts()
    which = ", ".join(f"{count} in {names}" for names, count in sessions.items())
    start = f"{lacks[eligible].sum()} of {eligible.sum()} people lacked {what} ({which})"
    if groups is None or groups[eligible].nunique() < 2:
        return f"{start}."
    counts = pd.crosstab(groups[eligible], lacks[eligible])
    parts = [f"{own[True]} of {own.sum()} in {name}" for name, own in counts.iterrows()]
    test = "Fisher's exact test" if len(counts) == 2 else "chi-square test"
    p = (stats.fisher_exact if len(counts) == 2 else stats.chi2_contingency)(counts).pvalue
    return f"{start}: {formats.joined(parts)} ({test}, {p_equals(p)})."


def statement(verdict: Verdict, target: Target) -> str:
    """Why a model has its verdict, for verdicts.tsv."""
    said = _statement_on_scores(verdict, target)
    if verdict.shown and not verdict.explainable:
        return f"{said} But connectivity is not shown to add anything to the study's own measures."
    return said


def with_interval(row: Any, chance: float | None = None) -> str:
    """Such as "0.71 (0.62 to 0.80)", from a row's `mean`, `ci_low` and `ci_high`."""
    found = RoundedEstimate.of(row.mean, row.ci_low, row.ci_high, chance)
    return found.mean if found.interval == formats.MISSING else f"{found.mean} ({found.interval})"


def gaps(subgroups: pd.DataFrame, kind: type[Target]) -> list[str]:
    """A sentence for each clear gap in subgroups.tsv, the clearest first."""
    if subgroups.empty:
        return []
    found = []
    for _, rows in subgroups.dropna(subset="p_gap").groupby(["column", "metric"], sort=False):
        tested: list[Any] = list(rows.sort_values("mean").itertuples())
        is_pair = len(tested) == 2  # Two subgroups have one gap between them, which is said once.
        for row in tested[:1] if is_pair else tested:
            if not row.clear_gap:
                continue
            rest = _in_subgroup(tested[1]) if is_pair else f"{fixed(row.others)} in the others"
            sentence = (
                f"The {metric_title(row.metric, kind)} differs by {formats.variable(row.column)}: "
                f"it is {_in_subgroup(row)}, against {rest} (corrected {p_equals(row.p_gap)})."
            )
            found.append((row.p_gap, sentence))
    return [sentence for _, sentence in sorted(found)]


def correlation_in_words(row: Any) -> str:
    """A sentence on one row of correlations.tsv."""
    who = f"In {row.group} ({formats.counted(row.people, 'person', 'people')})"
    if pd.isna(row.r):
        return f"{who}, {row.column} could not be tested: too few values vary beyond the confounds."
    r = RoundedEstimate.of(row.r, row.ci_low, row.ci_high, 0)
    went = "did not go significantly"
    if row.q < formats.SIGNIFICANT:
        went = "rose" if row.r > 0 else "fell"
    q = p_equals(row.q).replace("p", "q")
    return f"{who}, the score {went} with {row.column} (r = {r.mean}, {r.interval}; {q})."


def metric_title(metric: str, kind: type[Target]) -> str:
    return kind.headline_title if metric == kind.headline else metric


def extremes_in_words(extremes: pd.DataFrame, outcome: str) -> str:
    """A warning about the rows of extreme_outcomes.tsv. Empty if there are none."""
    if extremes.empty:
        return ""
    names = extremes.filter(["participant_id", "session_id"])
    ids = ["_".join(row.dropna()) for _, row in names.iterrows()]
    values = [
        f"{row.value:g} in {name} (tested as {row.tested_as:g})"
        for name, row in zip(ids, extremes.itertuples(), strict=True)
    ]
    return (
        f"{outcome} has {formats.counted(len(values), 'extreme value')}: {listing(values)}. "
        "The tests of connections take the nearest other value in its place, but the models take "
        "it as it is. If it is a mistake, correct the table; if the outcome is skewed, consider "
        "its logarithm."
    )


def _statement_on_scores(verdict: Verdict, target: Target) -> str:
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
        return f"The interval of the {metric} {place} the chance level of {target.chance_level:g}."
    if np.isnan(verdict.adjusted.p):
        return "This model uses no imaging, so it can show nothing about it."
    p = p_equals(verdict.adjusted.p).replace("\N{NBSP}", " ")
    alike_in = formats.variables(verdict.alike_in)
    adjusted = fixed(verdict.adjusted.performance)
    if not verdict.adjusted.p < 1 - LEVEL:
        if not alike_in:
            return f"The interval of the {metric} is above chance, but the score test fails ({p})."
        return (
            f"The {metric} is above chance, but among people who are alike in {alike_in} it is "
            f"{adjusted} ({p}), so those may explain it."
        )
    if not verdict.shown:
        return f"The interval of the {metric} is above chance, but the permutation test disagrees."
    if not verdict.alike_in:
        return f"The {metric} is above chance ({p}). {UNCHECKED}"
    said = (
        f"The {metric} is above chance, and is {adjusted} among people who are alike in "
        f"{alike_in} ({p})."
    )
    return said if verdict.people_checked else f"{said} {ONLY_ACQUISITION}"


def _in_subgroup(row: Any) -> str:
    return f"{with_interval(row)} in \u201c{row.value}\u201d"
