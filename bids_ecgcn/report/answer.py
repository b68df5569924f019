"""The top of a prediction's page: its result in plain words, and what could make that mislead."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import (
    SIGNIFICANT,
    RoundedEstimate,
    count,
    fixed,
    p_equals,
    signed,
    significant,
)
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.adaptation import FEWEST
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import allowed_for, people_checked, way_out
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import WrittenResults, row_ids

MOST_NAMED = 4
_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "mae": "Mean absolute error",
}

PLAINLY_LEFT = 0.05  # The share of connections that must go with motion

TOO_FEW = "Too few folds could be scored."
_TONES = {Finding.SHOWN: "yes", Finding.NOT_SHOWN: "unclear", Finding.CONFOUNDED: "no"}


class Metric(NamedTuple):
    value: float  # The mean over folds
    chance: float
    mean: str
    interval: str
    spread: str | None  # The SD and the interval, on two lines
    guess: str  # What chance gives


def estimates(results: WrittenResults, model: str) -> dict[str, Metric]:
    found = {}
    for row in results.table("metrics", model).itertuples():
        least = least_digits(row.metric, row.chance)
        mean, interval, digits = RoundedEstimate.of(
            row.mean, row.ci_low, row.ci_high, row.chance, least
        )
        spread = None if pd.isna(row.sd) else f"SD {fixed(row.sd, digits)}\n{interval}"
        guess = fixed(row.chance, least)
        found[row.metric] = Metric(row.mean, row.chance, mean, interval, spread, guess)
    return found


def least_digits(metric: str, chance: float) -> int:
    """An error has the outcome's units, and gets about three significant digits."""
    return max(2 - int(np.floor(np.log10(chance))), 0) if metric == "mae" else 2


def in_outcome_units(results: WrittenResults) -> Callable[[Any], str]:
    """How to write a number that is predicted: with the decimals of its error."""
    chance = results.table("metrics", results.models[0]).set_index("metric")["chance"]
    return lambda value: fixed(value, least_digits("mae", chance["mae"]))


def difference(comparison: Mapping[str, Any], metric: str) -> RoundedEstimate:
    """Of a row of comparisons.tsv."""
    gain = comparison[f"{metric}_difference"]
    found = RoundedEstimate.of(gain, comparison["ci_low"], comparison["ci_high"], 0, 3)
    return found._replace(mean=signed(gain, found.digits))


class Permuted(NamedTuple):
    sentence: str
    median: float  # Of the headline metric in the reruns

    @classmethod
    def of(cls, results: WrittenResults) -> Self | None:
        primary = results.models[0]
        null = results.optional("permutations", primary)
        p = results.table("verdicts", primary)["p_permutation"].iloc[0]
        if null.empty or pd.isna(p):
            return None
        reruns = null.loc[null["permutation"] > 0, results.kind.headline]
        as_good = round(p * (len(reruns) + 1)) - 1  # p also counts the true labels
        within = f" within each {results.permuted_within}" if results.permuted_within else ""
        shuffled = results.resolved["LabelColumn"] if results.numeric else "the labels"
        sentence = (
            f"With {shuffled} shuffled{within}, "
            f"{formats.count(as_good) if as_good else 'none'} of "
            f"{formats.counted(len(reruns), 'rerun')} did as well "
            f"(permutation {formats.p_equals(p)})."
        )
        return cls(sentence, reruns.median())


def sites_section(results: WrittenResults) -> dict[str, Any]:
    changes = results.optional("adaptation")
    return {
        "far_off": _far_off(results),
        "adapted": not changes.empty,
        "unadapted": [] if changes.empty else changes.loc[~changes["adapted"], "site"].tolist(),
        "changes": _changes(changes),
        "fewest": FEWEST,
    }


def _far_off(results: WrittenResults) -> list[str]:
    """A phrase for each of the primary model's sites, the largest first."""
    rows = results.optional("sites", results.models[0])
    # The only site of a cross-validation has the overall figures, which stand beside this.
    if "leans_to" not in rows or (len(rows) == 1 and not results.external):
        return []
    sizes = rows.filter(["cases", "controls", "people"]).sum(axis=1)
    rows = rows.loc[sizes.sort_values(ascending=False, kind="stable").index]
    found = rows.dropna(subset="leans_to").to_dict("records")
    named = "site" in results.included
    phrases = [
        f"{'at ' + row['site'] if named else 'in this cohort'} ({_figures(results, row)})"
        for row in found[:MOST_NAMED]
    ]
    others = [row["site"] for row in found[MOST_NAMED:]]
    return phrases + ([f"also at {formats.joined(others)}"] if others else [])


def _figures(results: WrittenResults, row: dict[Any, Any]) -> str:
    if results.numeric:
        return f"too {row['leans_to']}"
    if results.kind is not TwoGroups:
        return f"too many are taken for {row['leans_to']}"
    rates = [name for name in ("sensitivity", "specificity") if pd.notna(row[name])]
    return ", ".join(f"{name} {fixed(row[name])}" for name in rates)


def _changes(changes: pd.DataFrame) -> Table:
    columns = [
        Column("site", "Site"),
        Column("people", "Scored", count),
        Column("adapted", "Adapted"),
    ]
    texts = {}
    for name, title in _TITLES.items():
        if f"{name}_after" in changes:
            number = significant if name == "mae" else fixed
            before, after = (changes[f"{name}_{when}"].map(number) for when in ("before", "after"))
            texts[name] = before + " \N{RIGHTWARDS ARROW} " + after
            columns.append(Column(f"{name}_after", title, written=name))
    return table(changes.assign(**texts), columns)


def motion_left(results: WrittenResults) -> float | None:
    """The share of connections that correlate with motion at an FDR of 5%, if it is large."""
    edges = results.optional("motion")
    if not len(edges) or not len(edges := edges[edges["r"].notna() & (edges["n"] > 3)]):
        return None
    shape = edges["n"] / 2 - 1  # Of the distribution of r among unrelated values
    p = 2 * stats.beta.sf((1 + edges["r"].abs()) / 2, shape, shape)
    share = float((stats.false_discovery_control(p.clip(0, 1)) < SIGNIFICANT).mean())
    return share if share >= PLAINLY_LEFT else None


def cautions(results: WrittenResults) -> Iterator[str]:
    """The gravest first."""
    primary = results.models[0]
    people = results.included
    units = results.units
    if not (ec := results.resolved.get("GroupEC", {})).get("Converged", True):
        yield (
            f"Group effective connectivity did not converge: its duality gap is "
            f"{ec['DualityGap']:g}, above {results.settings['ec_tolerance']:g}."
        )
    yield from _other_differences(results)
    verdicts = results.table("verdicts")
    if len(below := verdicts.loc[verdicts["ci_high"] < results.kind.chance_level, "model"]):
        yield (
            f"{formats.joined(below)} scored below chance. That can happen to a model with nothing "
            f"to learn: holding {units} out tips the training set the other way."
        )
    folds = results.table("folds", primary)
    yield from _uneven_folds(results, folds)
    for note, times in folds["notes"].value_counts().head(3).items():
        yield f"In {times} of {len(folds)} folds of {primary}: {note}"
    adapted = results.settings.get("adapt_to_site")  # The answer has a note of its own for that
    if results.resolved["Models"][primary] == "transductive" and not adapted:
        yield (
            f"{primary} is transductive: held-out people's data, without their outcomes, took part "
            "in training. Its score does not show how it would do on a new person alone."
        )
    if "site" in people and people["site"].nunique() > 1 and _folds_mix_sites(results):
        yield (
            "Folds mix the sites, so the score is for new people at these sites. "
            "--fold-column site tests new sites."
        )
    if copies := people["identical_to"].count():
        yield (
            f"{copies} {units} share a scan with another id, or look like the same person, as two "
            "people who moved a lot also can. They were never split between training and testing; "
            "the table of quality names them."
        )


def _other_differences(results: WrittenResults) -> Iterator[str]:
    tests = results.table("demographics")
    tests = tests[
        (tests["p"] < SIGNIFICANT) & ~tests["variable"].isin(results.resolved["Confounds"])
    ]
    if len(tests):
        named = [f"{formats.variable(r.variable)} ({p_equals(r.p)})" for r in tests.itertuples()]
        outcome = results.resolved["LabelColumn"]
        start = f"{outcome} goes with" if results.numeric else "The groups differ in"
        yield f"{start} {formats.joined(named)}, which the verdict does not allow for."


def _uneven_folds(results: WrittenResults, folds: pd.DataFrame) -> Iterator[str]:
    metric = results.kind.headline
    title = results.kind.headline_title
    if 0 < (lacking := folds[metric].isna().sum()) < len(folds):
        held = "too few different values" if results.numeric else "only one group"
        yield f"{lacking} of {len(folds)} folds held {held}, and play no part in the {title}."
    least = folds["tested_on"].min()
    most = folds["tested_on"].max()
    pooled = results.table("metrics", results.models[0]).set_index("metric").at[metric, "pooled"]
    if most > 2 * least and pd.notna(pooled):
        how = "Over all folds at once" if results.numeric else "Weighted by the pairs in each"
        yield (
            f"Folds held from {least} to {most} {results.units}, and each counts alike on this "
            f"page. {how}, the {title} would be {fixed(pooled)}."
        )


def _folds_mix_sites(results: WrittenResults) -> bool:
    tested = results.table("predictions", results.models[0]).query("repeat == 1")
    sites = row_ids(tested).map(results.included["site"].set_axis(row_ids(results.included)))
    return tested["fold"].groupby(sites).nunique().max() > 1


class Card(NamedTuple):
    question: str
    verdict: str
    tone: str  # yes, unclear, no, or empty where the question was not put
    detail: str


def answer_section(results: WrittenResults) -> dict[str, Any]:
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
        "new_sites": sites_section(results),
        "motion": motion_left(results),
        "cautions": list(cautions(results)),
    }


def confounds_note(results: WrittenResults) -> list[str]:
    """What was allowed for, and why. An earlier release's analysis has no such table."""
    reasons = results.optional("confounds")
    sentences = allowed_for(reasons) if "reason" in reasons else []
    culprits = results.resolved["ConfoundedBy"]
    return [*sentences, way_out(culprits)] if culprits else sentences


def verdict_card(results: WrittenResults, own: pd.Series, permuted: Permuted | None = None) -> Card:
    detail = formats.unbroken(own["statement"])
    if permuted:
        detail += f" {permuted.sentence}"
    finding = Finding(own["verdict"])
    if finding is Finding.SHOWN and not people_checked(results.resolved["Confounds"]):
        return Card("Beyond chance?", "Shown, but confounds were not checked", "unclear", detail)
    return Card("Beyond chance and confounds?", finding.capitalize(), _TONES[finding], detail)


def _features(results: WrittenResults, own: pd.Series) -> Card:
    question = "Does connectivity add to your measures?"
    if own.name in results.models_with("features"):
        return Card(question, "Does not apply", "", "The primary model has no connectivity.")
    return _lead(question, results, own, "features", "a model of your measures alone")


def _demographics(results: WrittenResults, own: pd.Series) -> Card:
    question = "Better than demographics?"
    known = results.resolved["Demographics"]
    if own.name in results.models_with("demographics"):
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if not known:
        why = "No age, sex, site or motion is known or varies, so they cannot be ruled out."
        return Card(question, "Not tested", "", why)
    rival = f"a model of {formats.variables(known)} alone"
    return _lead(question, results, own, "demographics", rival)


def _lead(
    question: str, results: WrittenResults, own: pd.Series, baseline: str, rival: str
) -> Card:
    """Over a baseline that verdicts.tsv has columns for."""
    gain = own[f"{results.kind.headline}_over_{baseline}"]
    p = own[f"p_over_{baseline}"]
    if pd.isna(own[f"beats_{baseline}"]):
        return Card(question, "Not tested", "", TOO_FEW)
    detail = f"{_gain(results, gain, 3)} {rival} (uncorrected {p_equals(p)})."
    return _compared(question, own[f"beats_{baseline}"], gain, p, detail, own["verdict"])


def _baseline(results: WrittenResults, own: pd.Series) -> Card:
    question = "Better than the linear baseline?"
    baseline = results.resolved["LinearBaseline"]
    if own.name == baseline:
        return Card(question, "Does not apply", "", "The primary model is that baseline.")
    if baseline is None:
        return Card(question, "Not tested", "", "Add tangent+ridge to --models to find out.")
    row = results.table("comparisons").set_index("model").loc[baseline].to_dict()
    metric = results.kind.headline
    gain = row[f"{metric}_difference"]
    p = row[f"p_{metric}_holm"]
    found = difference(row, metric)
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


def _gain(results: WrittenResults, gain: float, digits: int) -> str:
    title = results.kind.headline_title
    if not round(gain, digits):
        return f"Its {title} equals that of"
    side = "above" if gain > 0 else "below"
    return f"Its {title} is {formats.fixed(abs(gain), digits)} {side} that of"
