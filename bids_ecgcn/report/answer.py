"""The answer at the top of a page, as far as a prediction and a validation share it.

That is the primary model's metrics, its verdict, and the warnings about sites and motion. The
manuscript says the same things with the same functions.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, RoundedEstimate, count, fixed, significant
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.adaptation import FEWEST
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import allowed_for, way_out
from bids_ecgcn.models.adjustment import (
    AT_BASELINE,
    BASELINE_LABEL,
    BETWEEN_VISITS,
    CHANGES,
)
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import OutcomeResults, PredictionResults, site_sizes
from bids_ecgcn.settings.model import DEMOGRAPHICS

METRIC_TITLES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "brier": "Brier score",
    "r": "r",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "Mean absolute error",
}
MAX_SITES_WITH_FIGURES = 4  # In the sentence on sites whose scores are far off
MOTION_WARNING_SHARE = 0.05  # Of the connections, which must correlate with motion for a warning
_TONES = {Finding.SHOWN: "yes", Finding.NOT_SHOWN: "unclear", Finding.CONFOUNDED: "no"}


class Card(NamedTuple):
    """One question at the top of a page, with its answer."""

    question: str
    verdict: str
    detail: str
    tone: str = ""  # Its colour: yes, unclear or no. Empty is neutral.


class RoundedMetric(NamedTuple):
    """A row of metrics.tsv: two numbers to sort by, and the texts to show."""

    value: float
    chance: float
    mean: str
    interval: str
    spread: str | None  # The SD and the interval, on two lines
    guess: str  # `chance` as text
    digits: int


class PermutationSummary(NamedTuple):
    sentence: str
    median: float  # Of the headline metric in the reruns


@dataclass(frozen=True)
class Answer:
    verdict: str
    metrics: dict[str, RoundedMetric]  # The primary model's
    cards: list[Card]
    confounds: list[str]  # Sentences on what was allowed for


@dataclass(frozen=True)
class NewSites:
    far_off: list[str]  # See `far_off_sites`
    adapted: bool
    unadapted: list[str]  # The sites that were left as they were
    changes: Table
    fewest: int  # The people that a site needs to be adapted to


def answer_section(results: OutcomeResults, cards: Sequence[Card]) -> Answer:
    """`cards` follow that of the verdict."""
    reasons = results.optional("confounds")  # Release 0.2.0 wrote none
    confounds = allowed_for(reasons) if "of_people" in reasons else []
    if results.record.confounded_by:
        confounds.append(way_out(results.record.confounded_by))
    return Answer(
        verdict=results.verdict["verdict"],
        metrics=estimates(results, results.primary),
        cards=[_verdict_card(results), *cards],
        confounds=confounds,
    )


def estimates(results: OutcomeResults, model: str) -> dict[str, RoundedMetric]:
    """A model's metrics by name. A metric has the same decimals for all models, everywhere."""
    everyones = results.table("metrics")
    found = {}
    for row in results.table("metrics", model).itertuples():
        least = least_digits(row.metric, row.chance)
        ends = everyones.loc[everyones["metric"] == row.metric, ["ci_low", "ci_high"]]
        digits = formats.shared_decimals(ends.to_numpy().ravel(), row.chance, least)
        digits = formats.decimals([row.ci_low, row.ci_high], row.chance, digits)
        mean = fixed(row.mean, digits)
        interval = formats.interval(row.ci_low, row.ci_high, digits)
        spread = None if pd.isna(row.sd) else f"SD {fixed(row.sd, digits)}\n{interval}"
        guess = fixed(row.chance, least)
        found[row.metric] = RoundedMetric(
            row.mean, row.chance, mean, interval, spread, guess, digits
        )
    return found


def metric_heading(results: OutcomeResults, metric: str) -> str:
    """A metric's title in a table. An error has the outcome's unit."""
    unit = results.record.unit if metric == "mae" else None
    return formats.with_unit(METRIC_TITLES[metric], unit)


def least_digits(metric: str, chance: float) -> int:
    """Two decimals, but about three significant digits for an error in the outcome's units."""
    return max(2 - int(np.floor(np.log10(chance))), 0) if metric == "mae" else 2


def difference(comparison: Mapping[str, Any], metric: str) -> RoundedEstimate:
    """The primary model's lead in one row of comparisons.tsv."""
    lead = comparison[f"{metric}_difference"]
    return RoundedEstimate.change(lead, comparison["ci_low"], comparison["ci_high"], 3)


def permutation_summary(results: OutcomeResults) -> PermutationSummary | None:
    """None unless the primary model had a permutation test."""
    if not isinstance(results, PredictionResults) or pd.isna(results.verdict["p_permutation"]):
        return None
    null = results.table("permutations", results.permuted_model)
    p = results.verdict["p_permutation"]
    reruns = null.loc[null["permutation"] > 0, results.metric]
    as_good = round(p * (len(reruns) + 1)) - 1  # p also counts the true labels
    within = f" within each {results.permuted_within}" if results.permuted_within else ""
    shuffled = results.outcome if results.numeric else "the labels"
    sentence = (
        f"With {shuffled} shuffled{within}, {count(as_good) if as_good else 'none'} of "
        f"{formats.counted(len(reruns), 'rerun')} did as well (permutation {formats.p_equals(p)})."
    )
    if results.permuted_model != results.primary:
        sentence += (
            f" That test is of the linear path, {results.permuted_model}, which has the same null "
            "hypothesis."
        )
    return PermutationSummary(sentence, reruns.median())


def ablations_in_words(results: OutcomeResults) -> list[str]:
    """A sentence on what each part of ecgcn-plus adds."""
    sentences = []
    for row in results.optional("ablations").to_dict("records"):
        gain = difference(row, results.metric)
        interval = f" (95% interval {gain.interval})" if pd.notna(row["ci_low"]) else ""
        sentences.append(
            f"Its {row['part']} changed the {results.metric_title} by {gain.mean}{interval}, "
            + ("which is a clear gain." if row["adds"] else "which is no clear gain.")
        )
    return sentences


def new_sites(results: OutcomeResults) -> NewSites:
    """The sites whose scores are far off, and what `--adapt-to-site` did."""
    changes = results.optional("adaptation")
    return NewSites(
        far_off=far_off_sites(results),
        adapted=not changes.empty,
        unadapted=[] if changes.empty else changes.loc[~changes["adapted"], "site"].tolist(),
        changes=_adaptation_table(changes),
        fewest=FEWEST,
    )


def far_off_sites(results: OutcomeResults) -> list[str]:
    """A phrase for each site where the primary model's scores lean one way, the largest first."""
    sites = results.optional("sites", results.primary)
    # The only site of a cross-validation has the overall figures, which the page already gives.
    if "leans_to" not in sites or (len(sites) == 1 and not results.external):
        return []
    leaning = sites.loc[site_sizes(sites).index].dropna(subset="leans_to").to_dict("records")
    phrases = []
    for site in leaning[:MAX_SITES_WITH_FIGURES]:
        where = f"at {site['site']}" if "site" in results.included else "in this cohort"
        phrases.append(f"{where} ({_leaning(results, site)})")
    others = [site["site"] for site in leaning[MAX_SITES_WITH_FIGURES:]]
    if others:
        phrases.append(f"also at {formats.joined(others)}")
    return phrases


def motion_left(results: OutcomeResults) -> float | None:
    """The share of connections whose QC-FC passes an FDR of 5%, if it deserves a warning."""
    edges = results.optional("motion").reindex(columns=["r", "n"]).dropna().query("n > 3")
    if edges.empty:
        return None
    shape = edges["n"] / 2 - 1  # Under the null hypothesis, (1 + r) / 2 is Beta(shape, shape).
    p = 2 * stats.beta.sf((1 + edges["r"].abs()) / 2, shape, shape)
    share = float((stats.false_discovery_control(p.clip(0, 1)) < SIGNIFICANT).mean())
    return share if share >= MOTION_WARNING_SHARE else None


def copies_caution(results: OutcomeResults, remedy: str) -> list[str]:
    """A caution if some people seem to be enrolled twice. `remedy` says what was done about it."""
    copies = results.included["identical_to"].count()
    caution = (
        f"{copies} {results.units} share a scan with another id, or look like the same person, as "
        f"two people who moved a lot also can. {remedy}"
    )
    return [caution] if copies else []


def follow_up_cautions(results: OutcomeResults) -> Iterator[str]:
    """The same for --outcome-session, or for a study that may have needed it."""
    record = results.record
    column = record.visit_column
    if record.other_visits_differ:
        yield f"{results.outcome} was taken at the scan, so this says nothing of its later values."
    if column is None:
        return
    if results.missed_outcomes:
        yield f"{results.missed_outcomes} The result holds for those who were followed up."
    if not set(AT_BASELINE) & set(record.confounds):
        if results.numeric or BASELINE_LABEL in results.included:
            yield f"The baseline {column} was not allowed for, and may explain the result."
    elif results.numeric and len(results.settings.outcome_session) == 1:
        yield (
            f"The baseline {column} was allowed for as it was measured. A scan that only reflects "
            "the true level can add to a noisy measure, so this does not show that it predicts "
            "change."
        )
    if BETWEEN_VISITS not in results.included and not results.period:
        yield "The time to follow-up was not known, so it was not allowed for."


def change_cautions(results: OutcomeResults) -> Iterator[str]:
    """What could make an analysis of --change mislead. Each sentence also suits a manuscript."""
    if not results.period:
        return
    if results.missed_visits:
        yield f"{results.missed_visits} The result holds for those who have both scans."
    if not results.models:
        yield (
            "Without a control group, a change may come from time, practice or the scanner as well "
            "as from a treatment."
        )
    people = results.included
    if CHANGES["mean_fd"] not in people:
        yield "Motion was not known for each visit, so its change was not allowed for."
    if results.models and BETWEEN_VISITS not in people:
        yield "The time between the visits was not known, so it was not allowed for."


def _verdict_card(results: OutcomeResults) -> Card:
    detail = formats.unbroken(results.verdict["statement"])
    permuted = permutation_summary(results)
    if permuted:
        detail += f" {permuted.sentence}"
    finding = Finding(results.verdict["verdict"])
    if finding is Finding.SHOWN and not _people_checked(results):
        return Card("Beyond chance?", "Shown, but confounds were not checked", detail, "unclear")
    return Card("Beyond chance and confounds?", finding.capitalize(), detail, _TONES[finding])


def _people_checked(results: OutcomeResults) -> bool:
    """Whether anything is allowed for beyond the acquisition."""
    reasons = results.optional("confounds")
    if "of_people" not in reasons:  # Release 0.2.0 wrote no such table
        return any(name in DEMOGRAPHICS for name in results.record.confounds)
    return bool((reasons["used"] & reasons["of_people"]).any())


def _leaning(results: OutcomeResults, site: Mapping[Any, Any]) -> str:
    if results.numeric:
        return f"too {site['leans_to']}"
    if results.kind is not TwoGroups:
        return f"too many are taken for {site['leans_to']}"
    rates = [name for name in ("sensitivity", "specificity") if pd.notna(site[name])]
    return ", ".join(f"{name} {fixed(site[name])}" for name in rates)


def _adaptation_table(changes: pd.DataFrame) -> Table:
    """Each site's metrics before and after adapting."""
    columns = [
        Column("site", "Site"),
        Column("people", "Scored", count),
        Column("adapted", "Adapted"),
    ]
    texts = {}
    for metric in ("sensitivity", "specificity", "balanced_accuracy", "mae"):
        if f"{metric}_after" in changes:
            number = significant if metric == "mae" else fixed
            before = changes[f"{metric}_before"].map(number)
            after = changes[f"{metric}_after"].map(number)
            texts[metric] = before + " \N{RIGHTWARDS ARROW} " + after
            columns.append(Column(f"{metric}_after", METRIC_TITLES[metric], written=metric))
    return table(changes.assign(**texts), columns)
