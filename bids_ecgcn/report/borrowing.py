"""What a study borrowed and what that gained, for the page, the methods text and the manuscript."""

from dataclasses import dataclass

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.models.registry import BORROWED_ALONE, STUDY_ALONE
from bids_ecgcn.report import answer
from bids_ecgcn.report.results import OutcomeResults


@dataclass(frozen=True)
class BorrowingSection:
    performance: list[tuple[str, str, answer.RoundedMetric]]  # A title, a model and its metric
    gain: str
    loans: list[str]


def borrowing_section(results: OutcomeResults) -> BorrowingSection | None:
    loans = loans_in_words(results)
    if not loans:
        return None
    borrowed = "model" if len(results.table("borrowed")) == 1 else "models"
    titles = {
        STUDY_ALONE: "The study alone",
        BORROWED_ALONE: f"The borrowed {borrowed} alone",
        results.primary: "Both",
    }
    performance = [
        (title, name, answer.estimates(results, name)[results.metric])
        for name, title in titles.items()
    ]
    row = results.table("comparisons", STUDY_ALONE).iloc[0].to_dict()
    gain = answer.difference(row, results.metric)
    interval = f" (95% interval {gain.interval})" if pd.notna(row["ci_low"]) else ""
    sentence = f"On the same folds, borrowing changed the {results.metric_title} by {gain.mean}"
    return BorrowingSection(performance, f"{sentence}{interval}.", loans)


def results_in_words(results: OutcomeResults) -> list[str]:
    """The manuscript's sentences."""
    section = borrowing_section(results)
    if not section:
        return []
    alone = [
        f"{found.mean} ({found.interval}) for {title.lower()}"
        for title, _, found in section.performance[:2]
    ]
    return [
        f"{results.primary} built on what other cohorts had trained.",
        f"The {results.metric_title} was {formats.joined(alone)}.",
        section.gain,
        *section.loans,
    ]


def loans_in_words(results: OutcomeResults) -> list[str]:
    """For each borrowed model: what it is, how far it was trusted, and how overlap was checked."""
    rows = results.optional("borrowed").to_dict("records")
    texts = []
    for row in rows:
        name = "The borrowed model" if len(rows) == 1 else f"Borrowed model {row['borrowed']}"
        target = "this study's target" if row["same_target"] else "another target"
        worked = "beat" if row["beats_chance"] else "did not clearly beat"
        tested = "its cohorts' own models, on average," if row["cohorts"] > 1 else "it"
        trust = [formats.percent(row[key]) for key in ("trust", "trust_low", "trust_high")]
        overlap = "A comparison of the scans found none of these people in its training."
        if row["compared_with_training"] != "scans":
            overlap = (
                "A test of the model found no sign that it was trained on these people, but its "
                "training scans were not all at hand, so a few shared people could be missed."
            )
        texts.append(
            f"{name} (checksum {row['checksum'][:8]}) predicts {row['predicts']}, which is "
            f"{target}. It was trained on {formats.count(row['people'])} people. In cross-"
            f"validation there, {tested} {worked} chance. "
            f"The probability that it transfers to this study was {trust[0]} "
            f"({trust[1]} to {trust[2]} over the training sets). {overlap}"
        )
    return texts
