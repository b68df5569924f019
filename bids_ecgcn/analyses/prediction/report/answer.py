"""The result in plain words. The verdict is repeated from verdicts.tsv, and never worked out."""

from typing import Any, NamedTuple

import pandas as pd

from bids_ecgcn.analyses.prediction.report import sites
from bids_ecgcn.analyses.prediction.report.cautions import cautions, motion_left
from bids_ecgcn.analyses.prediction.report.estimates import difference, estimates
from bids_ecgcn.analyses.prediction.report.permutation import Permuted
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import SIGNIFICANT, p_equals
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.verdict import allowed_for, people_checked, way_out

TOO_FEW = "Too few folds could be scored."
_TONES = {Finding.SHOWN: "yes", Finding.NOT_SHOWN: "unclear", Finding.CONFOUNDED: "no"}


class Card(NamedTuple):
    question: str
    verdict: str
    tone: str  # yes, unclear, no, or empty where the question was not put
    detail: str


def section(results: Results) -> dict[str, Any]:
    primary = results.models[0]
    own = results.table("verdicts").set_index("model").loc[primary]
    permuted = Permuted.of(results)
    cards = [
        verdict_card(results, own, permuted),
        _demographics(results, own),
        _baseline(results, own),
    ]
    if results.resolved["Features"]:
        cards.insert(1, _features(results, own))
    return {
        "verdict": own.to_dict(),
        "metrics": estimates(results, primary),
        "cards": cards,
        "confounds": confounds_note(results),
        "permuted": permuted,
        "new_sites": sites.section(results),
        "motion": motion_left(results),
        "cautions": list(cautions(results)),
    }


def confounds_note(results: Results) -> list[str]:
    """What was allowed for, and why. An earlier release's analysis has no such table."""
    reasons = results.optional("confounds")
    sentences = allowed_for(reasons) if "reason" in reasons else []
    culprits = results.resolved["ConfoundedBy"]
    return [*sentences, way_out(culprits)] if culprits else sentences


def verdict_card(results: Results, own: pd.Series, permuted: Permuted | None = None) -> Card:
    detail = formats.unbroken(own["statement"])
    if permuted:
        detail += f" {permuted.sentence}"
    finding = Finding(own["verdict"])
    if finding is Finding.SHOWN and not people_checked(results.resolved["Confounds"]):
        return Card("Beyond chance?", "Shown, but confounds were not checked", "unclear", detail)
    return Card("Beyond chance and confounds?", finding.capitalize(), _TONES[finding], detail)


def _features(results: Results, own: pd.Series) -> Card:
    question = "Does connectivity add to your measures?"
    if own.name in results.models_with("features"):
        return Card(question, "Does not apply", "", "The primary model has no connectivity.")
    return _lead(question, results, own, "features", "a model of your measures alone")


def _demographics(results: Results, own: pd.Series) -> Card:
    question, known = "Better than demographics?", results.resolved["Demographics"]
    if own.name in results.models_with("demographics"):
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if not known:
        why = "No age, sex, site or motion is known or varies, so they cannot be ruled out."
        return Card(question, "Not tested", "", why)
    rival = f"a model of {formats.variables(known)} alone"
    return _lead(question, results, own, "demographics", rival)


def _lead(question: str, results: Results, own: pd.Series, baseline: str, rival: str) -> Card:
    """Over a baseline that verdicts.tsv has columns for."""
    gain, p = own[f"{results.kind.headline}_over_{baseline}"], own[f"p_over_{baseline}"]
    if pd.isna(own[f"beats_{baseline}"]):
        return Card(question, "Not tested", "", TOO_FEW)
    detail = f"{_gain(results, gain, 3)} {rival} (uncorrected {p_equals(p)})."
    return _compared(question, own[f"beats_{baseline}"], gain, p, detail, own["verdict"])


def _baseline(results: Results, own: pd.Series) -> Card:
    question, baseline = "Better than the linear baseline?", results.resolved["LinearBaseline"]
    if own.name == baseline:
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if baseline is None:
        return Card(question, "Not tested", "", "Add tangent+ridge to --models to find out.")
    row = results.table("comparisons").set_index("model").loc[baseline].to_dict()
    metric = results.kind.headline
    gain, p, found = row[f"{metric}_difference"], row[f"p_{metric}_holm"], difference(row, metric)
    if pd.isna(p):
        return Card(question, "Not tested", "", TOO_FEW)
    span = "alike in every fold" if pd.isna(row["ci_low"]) else f"difference {found.interval}"
    detail = f"{_gain(results, gain, found.digits)} {baseline} ({span}; corrected {p_equals(p)})."
    least = min(gain, row.get(f"{metric}_difference_adjusted", gain))
    worst = max(p, row.get("p_adjusted_holm", p))
    beats = own["verdict"] == Finding.SHOWN and least > 0 and worst < SIGNIFICANT
    return _compared(question, beats, gain, p, detail, own["verdict"])


def _compared(question: str, beats: bool, gain: float, p: float, detail: str, finding: str) -> Card:
    if beats:
        return Card(question, "Yes", "yes", detail)
    if p < SIGNIFICANT and gain < 0:
        return Card(question, "No, worse", "no", detail)
    if p < SIGNIFICANT and finding == Finding.SHOWN:
        detail += " Among people who are alike in the confounds, that lead is not clear."
    elif p < SIGNIFICANT:
        detail += " That counts only where the verdict is \u201cshown\u201d."
    return Card(question, "Not established", "unclear", detail)


def _gain(results: Results, gain: float, digits: int) -> str:
    title = results.kind.headline_title
    if not round(gain, digits):
        return f"Its {title} equals that of"
    side = "above" if gain > 0 else "below"
    return f"Its {title} is {formats.fixed(abs(gain), digits)} {side} that of"
