"""The result in plain words, and what qualifies it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import fixed, interval, p_equals
from bids_ecgcn.report.results import Results

BASELINE, DEMOGRAPHICS = "tangent+ridge", "demographics"
SIGNIFICANT = 0.05
TOO_FEW = "Too few folds held both cases and controls."


class Card(NamedTuple):
    question: str
    verdict: str
    tone: str  # yes, unclear, no, or empty where the question was not put
    detail: str


def section(results: Results) -> dict[str, Any]:
    primary = results.models[0]
    verdicts = results.table("verdicts").set_index("model")
    own = verdicts.loc[primary]
    return {
        "verdict": own.to_dict(),
        "metrics": results.table("metrics", primary).set_index("metric").to_dict("index"),
        "cards": [_chance(own), _demographics(results, own), _baseline(results)],
        "cautions": list(_cautions(results, own)),
    }


def _chance(own: pd.Series) -> Card:
    question, p = "Better than chance?", own["p_permutation"]
    if pd.isna(own["ci_low"]):
        return Card(question, "Not tested", "", TOO_FEW)
    place = (
        "lies above"
        if own["ci_low"] > 0.5
        else "lies below"
        if own["ci_high"] < 0.5
        else "includes"
    )
    detail = f"The AUC's interval {place} 0.5"
    if pd.isna(p):
        detail += ". No permutation test was run."
    elif own["beats_chance"] and p > SIGNIFICANT:
        detail += f". No permutation did as well, but there were too few: {p_equals(p)}."
    else:
        agree = (p <= SIGNIFICANT) == (own["ci_low"] > 0.5)
        detail += f", {'and' if agree else 'but'} the permutation test gives {p_equals(p)}."
    if own["beats_chance"]:
        return Card(question, "Yes", "yes", detail)
    return Card(
        question,
        *(("No", "no") if own["ci_high"] < 0.5 else ("Not established", "unclear")),
        detail,
    )


def _demographics(results: Results, own: pd.Series) -> Card:
    question, known = "Better than demographics?", results.resolved["Demographics"]
    gain, p = own["auc_over_demographics"], own["p_over_demographics"]
    if own.name == DEMOGRAPHICS:
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if pd.isna(own["beats_demographics"]):
        why = "No age, sex, site or motion is known or varies, so they cannot be ruled out."
        return Card(
            question,
            "Not tested",
            "",
            TOO_FEW if pd.isna(own["ci_low"]) else why,
        )
    terms = formats.joined(map(formats.variable, known))
    detail = f"{_difference(gain)} a model of {terms} alone (uncorrected {p_equals(p)})."
    if own["beats_demographics"]:
        return Card(question, "Yes", "yes", detail)
    if p < SIGNIFICANT and gain < 0:
        return Card(question, "No, worse", "no", detail)
    if p < SIGNIFICANT:
        detail += " That counts only for a model that beats chance."
    return Card(question, "Not established", "unclear", detail)


def _baseline(results: Results) -> Card:
    question = "Better than the linear baseline?"
    if results.models[0] == BASELINE:
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if BASELINE not in results.models:
        return Card(question, "Not tested", "", f"Add {BASELINE} to --models to find out.")
    row = results.table("comparisons").set_index("model").loc[BASELINE]
    gain, p = row["auc_difference"], row["p_auc_holm"]
    if pd.isna(p):
        return Card(question, "Not tested", "", TOO_FEW)
    span = "alike in every fold"
    if pd.notna(row["ci_low"]):
        span = f"difference {interval(row['ci_low'], row['ci_high'])}"
    detail = f"{_difference(gain)} {BASELINE} ({span}; corrected {p_equals(p)})."
    if p < SIGNIFICANT and gain < 0:
        return Card(question, "No, worse", "no", detail)
    if p < SIGNIFICANT and results.table("verdicts")["beats_chance"].iloc[0]:
        return Card(question, "Yes", "yes", detail)
    return Card(question, "Not established", "unclear", detail)


def _difference(gain: float) -> str:
    if not round(gain, 3):
        return "Its AUC equals that of"
    size = fixed(abs(gain), 2 if abs(gain) >= 0.01 else 3)
    return f"Its AUC is {size} {'above' if gain > 0 else 'below'} that of"


def _cautions(results: Results, own: pd.Series) -> Iterator[str]:
    """What could make the figures above mislead, the gravest first."""
    primary, people = results.models[0], results.included
    if not (ec := results.resolved.get("GroupEC", {})).get("Converged", True):
        yield (
            f"Group effective connectivity did not converge: its duality gap is "
            f"{ec['DualityGap']:g}, above {results.settings['ec_tolerance']:g}."
        )
    tests = results.table("demographics")
    if len(uneven := tests[tests["p"] < SIGNIFICANT]):
        named = [f"{formats.variable(r.variable)} ({p_equals(r.p)})" for r in uneven.itertuples()]
        yield f"The groups differ in {formats.joined(named)}, which a model may pick up."
    verdicts = results.table("verdicts")
    if len(below := verdicts.loc[verdicts["ci_high"] < 0.5, "model"]):
        yield (
            f"{formats.joined(below)} scored below chance. That is expected where the groups are "
            "closely matched: holding people out tips the training set the other way."
        )
    folds = results.table("folds", primary)
    yield from _uneven_folds(results, folds)
    for note, times in folds["notes"].value_counts().head(3).items():
        yield f"In {times} of {len(folds)} folds of {primary}: {note}"
    if own["inference"] == "transductive":
        yield (
            f"{primary} is transductive: held-out people's data, without their labels, took part "
            "in training. Its score does not show how it would do on a new person alone."
        )
    if "site" in people and people["site"].nunique() > 1:
        yield from _sites(results, people)
    limit = results.record["Participant"]["max_mean_fd"]
    if limit and "mean_fd" in people and (moved := (people["mean_fd"] > limit).sum()):
        yield (
            f"{formats.counted(moved, 'included person has', 'included people have')} a mean FD "
            f"above {limit:g} mm. It is known only from the participants table, so --max-mean-fd "
            "did not apply."
        )
    if copies := people["identical_to"].notna().sum():
        yield f"{copies} people have the very same series as someone else. Check for copied files."


def _uneven_folds(results: Results, folds: pd.DataFrame) -> Iterator[str]:
    if 0 < (lacking := folds["auc"].isna().sum()) < len(folds):
        yield (
            f"{lacking} of {len(folds)} folds held only cases or only controls, and play no part "
            "in the AUC."
        )
    least, most = folds["tested_on"].min(), folds["tested_on"].max()
    area = results.table("metrics", results.models[0]).set_index("metric").loc["auc"]
    if most > 2 * least and pd.notna(area["pooled"]):
        yield (
            f"Folds held from {least} to {most} people, and each counts alike in the AUC and the "
            f"table of models. Weighted by pairs of people, the AUC is {fixed(area['pooled'])}."
        )


def _sites(results: Results, people: pd.DataFrame) -> Iterator[str]:
    if people.groupby("site")["truth"].nunique().max() == 1:
        yield (
            "Every site has only cases or only controls. No score can tell diagnosis from site, "
            "and permuting within site moves no label."
        )
    tested = results.table("predictions", results.models[0]).query("repeat == 1")
    sites = tested["participant_id"].map(people.set_index("participant_id")["site"])
    if tested["fold"].groupby(sites).nunique().max() > 1:
        yield (
            "Folds mix the sites, so the score is for new people at these sites. "
            "--fold-column site tests new sites."
        )
