"""Verdicts, subgroups and robustness in words, for the log, the tables and the pages."""

import shlex
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.formats import RoundedEstimate, fixed, p_equals
from bids_ecgcn.core.target import Number, Target
from bids_ecgcn.evaluation.metrics import LEVEL
from bids_ecgcn.evaluation.verdict import Finding, Verdict
from bids_ecgcn.models.baselines import ACQUISITION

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
            f"{_variables(verdict)} it is {formats.fixed(verdict.adjusted.performance)} ({p}), "
            "so those may explain it."
            if verdict.alike_in
            else f"The interval of the {metric} is above chance, but the score test fails ({p})."
        )
    if not verdict.shown:
        return f"The interval of the {metric} is above chance, but the permutation test disagrees."
    if not verdict.alike_in:
        return f"The {metric} is above chance ({p}). {UNCHECKED}"
    said = (
        f"The {metric} is above chance, and is {formats.fixed(verdict.adjusted.performance)} among "
        f"people who are alike in {_variables(verdict)} ({p})."
    )
    return said if people_checked(verdict.alike_in) else f"{said} {ONLY_ACQUISITION}"


def _variables(verdict: Verdict) -> str:
    return formats.variables(verdict.alike_in)


def with_interval(row: Any, chance: float | None = None) -> str:
    """Of a row with a `mean`, a `ci_low` and a `ci_high`, with the decimals that `chance` needs."""
    found = RoundedEstimate.of(row.mean, row.ci_low, row.ci_high, chance)
    return found.mean if found.interval == formats.MISSING else f"{found.mean} ({found.interval})"


def gaps(subgroups: pd.DataFrame, kind: type[Target]) -> list[str]:
    """A sentence for each clear gap, the clearest first. Two subgroups have only one."""
    if subgroups.empty:
        return []
    found = []
    for _, rows in subgroups.dropna(subset="p_gap").groupby(["column", "metric"], sort=False):
        tested: list[Any] = list(rows.sort_values("mean").itertuples())
        for row in (each for each in (tested if tested[2:] else tested[:1]) if each.clear_gap):
            rest = f"{fixed(row.others)} in the others"
            if not tested[2:]:
                rest = f"{with_interval(tested[1])} in {_named(tested[1])}"
            sentence = (
                f"The {_title(row.metric, kind)} differs by {formats.variable(row.column)}: it is "
                f"{with_interval(row)} in {_named(row)}, against {rest} "
                f"(corrected {p_equals(row.p_gap)})."
            )
            found.append((row.p_gap, sentence))
    return [sentence for _, sentence in sorted(found)]


def tested_for_gaps(subgroups: pd.DataFrame, kind: type[Target]) -> str:
    """Such as "AUC, sensitivity or specificity". Empty where no subgroups could be compared."""
    metrics = subgroups.dropna(subset="p_gap")["metric"].unique()
    return formats.joined(sorted(_title(each, kind) for each in metrics), "or")


def _title(metric: str, kind: type[Target]) -> str:
    return kind.headline_title if metric == kind.headline else metric


def _named(row: Any) -> str:
    return f"\u201c{row.value}\u201d"


def extremes_in_words(extremes: pd.DataFrame, outcome: str) -> str:
    """Of the rows of extreme_outcomes.tsv. Empty if there are none."""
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


def variants_above_chance(variants: pd.DataFrame, kind: type[Target], curve: int) -> str:
    """Of rows of the headline metric. It names those that fall short, and never the best.

    `curve` is the number of the learning curve's rows, which stand in the same table.
    """
    title = kind.headline_title
    short = variants.loc[~(variants["ci_low"] > kind.chance_level), "variant"]
    total = formats.counted(len(variants), "variant")
    said = (
        f"The interval of the {title} lay above chance in {len(variants) - len(short)} of {total}"
    )
    if 0 < len(short) < len(variants):
        said += f", but not in {'this one' if len(short) == 1 else 'these'}: {'; '.join(short)}"
    if curve:
        rows = formats.counted(curve, "row")
        said += f". That count leaves out the learning curve ({rows}), which trains on less data"
    return f"{said}."


def learning(curve: pd.DataFrame, primary: Any, kind: type[Target], units: str) -> str:
    """Whether more people would help, by the step from about half of the training set to all."""
    half = curve.loc[(curve["trained_on"] - primary.trained_on / 2).abs().idxmin()]
    gain = RoundedEstimate.of(-half["change"], -half["change_high"], -half["change_low"], 0, 2)
    said = (
        f"Training on {formats.count(primary.trained_on)} {units} in place of "
        f"{formats.count(half['trained_on'])} changed the "
        f"{kind.headline_title} by {formats.signed(-half['change'], gain.digits)} ({gain.interval})"
    )
    if not primary.ci_low > kind.chance_level:
        return (
            f"{said}. With no clear effect at full size, the curve cannot say what size would do."
        )
    if half["change_high"] < 0:
        return f"{said}, so the model was still learning, and a larger sample is likely to help."
    return f"{said}, so a gain from a larger sample is neither shown nor ruled out."
