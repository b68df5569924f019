"""The page of a cross-validation: its sections, its comparisons with baselines, its cautions."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, fixed, p_equals
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import answer, cohort, connections, models
from bids_ecgcn.report.answer import Answer, Card, NewSites, PermutationSummary
from bids_ecgcn.report.borrowing import BorrowingSection, borrowing_section, results_in_words
from bids_ecgcn.report.cohort import CohortSection, GraphSection
from bids_ecgcn.report.connections import DifferencesSection, ModelRelevance
from bids_ecgcn.report.correlations import CorrelationsSection, correlations_section
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.models import ModelsSection, RobustnessSection, SubgroupsSection
from bids_ecgcn.report.results import PredictionResults, row_ids

TOO_FEW = "Too few folds could be scored."
IS_THE_BASELINE = "The primary model is that baseline."


@dataclass(frozen=True)
class PredictionPage:
    """The values of templates/classify.html."""

    title: str
    answer: Answer
    borrowing: BorrowingSection | None
    permuted: PermutationSummary | None
    new_sites: NewSites
    motion_left: float | None
    cautions: list[str]
    cohort: CohortSection
    models: ModelsSection
    subgroups: SubgroupsSection | None
    correlations: CorrelationsSection | None
    robustness: RobustnessSection | None
    graph: GraphSection | None
    differences: DifferencesSection
    connections: list[ModelRelevance]


def content(results: PredictionResults, gallery: Gallery) -> PredictionPage:
    """Gather the sections, and write the manuscript's files."""
    page = PredictionPage(
        title=_title(results),
        answer=answer.answer_section(results, baseline_cards(results)),
        borrowing=borrowing_section(results),
        permuted=answer.permutation_summary(results),
        new_sites=answer.new_sites(results),
        motion_left=answer.motion_left(results),
        cautions=list(cautions(results)),
        cohort=cohort.cohort_section(results, gallery),
        models=models.models_section(results, gallery),
        subgroups=models.subgroups_section(results, gallery),
        correlations=correlations_section(results, gallery),
        robustness=models.robustness_section(results, gallery),
        graph=cohort.graph_section(results, gallery),
        differences=connections.differences_section(results, gallery),
        connections=connections.relevance_section(results, gallery),
    )
    write_manuscript(results, gallery, results_in_words(results))
    return page


def _title(results: PredictionResults) -> str:
    title = " versus ".join(results.groups.values()) or f"Predicting {results.outcome}"
    return f"{title}, by the change {results.period}" if results.period else title


def baseline_cards(results: PredictionResults) -> list[Card]:
    """Whether the primary model beats each simpler one."""
    cards = [_demographics_card(results), _linear_baseline_card(results)]
    if results.record.features:
        cards.insert(0, _features_card(results))
    return cards


def cautions(results: PredictionResults) -> Iterator[str]:
    """What could make the result mislead, the gravest first."""
    primary = results.primary
    group_ec = results.record.group_ec
    if group_ec and not group_ec.converged:
        yield (
            f"Group effective connectivity did not converge: its duality gap is "
            f"{group_ec.duality_gap:g}, above {results.settings.ec_tolerance:g}."
        )
    yield from answer.change_cautions(results)
    yield from answer.follow_up_cautions(results)
    yield from _unadjusted_differences(results)
    verdicts = results.table("verdicts")
    below_chance = verdicts.loc[verdicts["ci_high"] < results.kind.chance_level, "model"]
    if len(below_chance):
        yield (
            f"{formats.joined(below_chance)} scored below chance. That can happen to a model with "
            f"nothing to learn: holding {results.units} out tips the training set the other way."
        )
    folds = results.table("folds", primary)
    yield from _uneven_folds(results, folds)
    for note, times in folds["notes"].value_counts().head(3).items():
        yield f"In {times} of {len(folds)} folds of {primary}: {note}"
    # Adapting to a site has a note of its own.
    if results.transductive and not results.settings.adapt_to_site:
        yield (
            f"{primary} is transductive: held-out people's data, without their outcomes, took part "
            "in training. Its score does not show how it would do on a new person alone."
        )
    if results.several_sites and _folds_mix_sites(results):
        yield (
            "Folds mix the sites, so the score is for new people at these sites. "
            "--fold-column site tests new sites."
        )
    yield from answer.copies_caution(
        results,
        "They were never split between training and testing; the table of quality names them.",
    )


def _unadjusted_differences(results: PredictionResults) -> Iterator[str]:
    """The variables of Table 1 that go with the outcome, and are not among the confounds."""
    tests = results.table("demographics")
    tests = tests[(tests["p"] < SIGNIFICANT) & ~tests["variable"].isin(results.record.confounds)]
    if len(tests):
        named = [f"{formats.variable(r.variable)} ({p_equals(r.p)})" for r in tests.itertuples()]
        start = f"{results.outcome} goes with" if results.numeric else "The groups differ in"
        yield f"{start} {formats.joined(named)}, which the verdict does not allow for."


def _uneven_folds(results: PredictionResults, folds: pd.DataFrame) -> Iterator[str]:
    title = results.metric_title
    unscored = folds[results.metric].isna().sum()
    if 0 < unscored < len(folds):
        held = "too few different values" if results.numeric else "only one group"
        yield f"{unscored} of {len(folds)} folds held {held}, and play no part in the {title}."
    least = folds["tested_on"].min()
    most = folds["tested_on"].max()
    pooled = results.metrics.at[results.metric, "pooled"]
    if most > 2 * least and pd.notna(pooled):
        how = "Over all folds at once" if results.numeric else "Weighted by the pairs in each"
        yield (
            f"Folds held from {least} to {most} {results.units}, and each counts alike on this "
            f"page. {how}, the {title} would be {fixed(pooled)}."
        )


def _folds_mix_sites(results: PredictionResults) -> bool:
    tested = results.table("predictions", results.primary).query("repeat == 1")
    site_of = results.included["site"].set_axis(row_ids(results.included))
    return tested["fold"].groupby(row_ids(tested).map(site_of)).nunique().max() > 1


def _features_card(results: PredictionResults) -> Card:
    question = "Does connectivity add to your measures?"
    if results.primary in results.models_with("features"):
        return Card(question, "Does not apply", "The primary model has no connectivity.")
    return _lead_card(results, question, "features", "your measures")


def _demographics_card(results: PredictionResults) -> Card:
    question = "Better than demographics?"
    known = results.record.demographics
    if results.primary in results.models_with("demographics"):
        return Card(question, "Does not apply", IS_THE_BASELINE)
    if not known:
        why = "No age, sex, site or motion is known or varies, so they cannot be ruled out."
        return Card(question, "Not tested", why)
    return _lead_card(results, question, "demographics", formats.variables(known))


def _lead_card(results: PredictionResults, question: str, baseline: str, inputs: str) -> Card:
    """Against a `baseline` that verdicts.tsv has columns for, and that takes these `inputs`."""
    verdict = results.verdict
    beats = verdict[f"beats_{baseline}"]
    if pd.isna(beats):
        return Card(question, "Not tested", TOO_FEW)
    lead = verdict[f"{results.metric}_over_{baseline}"]
    p = verdict[f"p_over_{baseline}"]
    start = _lead_in_words(results, lead, 3)
    detail = f"{start} a model of {inputs} alone (uncorrected {p_equals(p)})."
    return _comparison_card(results, question, detail, beats, lead, p)


def _linear_baseline_card(results: PredictionResults) -> Card:
    question = "Better than the linear baseline?"
    baseline = results.record.linear_baseline
    if results.primary == baseline:
        return Card(question, "Does not apply", IS_THE_BASELINE)
    if baseline is None:
        return Card(question, "Not tested", "Add tangent+ridge to --models to find out.")
    row = results.table("comparisons", baseline).iloc[0].to_dict()
    metric = results.metric
    lead = row[f"{metric}_difference"]
    p = row[f"p_{metric}_holm"]
    if pd.isna(p):
        return Card(question, "Not tested", TOO_FEW)
    rounded = answer.difference(row, metric)
    span = "alike in every fold" if pd.isna(row["ci_low"]) else f"difference {rounded.interval}"
    start = _lead_in_words(results, lead, rounded.digits)
    detail = f"{start} {baseline} ({span}; corrected {p_equals(p)})."
    # The lead must hold both as it is and after adjusting for the confounds.
    least_lead = min(lead, row.get(f"{metric}_difference_adjusted", lead))
    largest_p = max(p, row.get("p_adjusted_holm", p))
    shown = results.verdict["verdict"] == Finding.SHOWN
    beats = shown and least_lead > 0 and largest_p < SIGNIFICANT
    return _comparison_card(results, question, detail, beats, lead, p)


def _comparison_card(
    results: PredictionResults, question: str, detail: str, beats: bool, lead: float, p: float
) -> Card:
    """`lead` and `p` are unadjusted, so the card explains a significant lead that does not beat."""
    if beats:
        return Card(question, "Yes", detail, "yes")
    if p < SIGNIFICANT:
        if lead < 0:
            return Card(question, "No, worse", detail, "no")
        if results.verdict["verdict"] == Finding.SHOWN:
            detail += " Among people who are alike in the confounds, that lead is not clear."
        else:
            detail += " That counts only where the verdict is \u201cshown\u201d."
    return Card(question, "Not established", detail, "unclear")


def _lead_in_words(results: PredictionResults, lead: float, digits: int) -> str:
    if not round(lead, digits):
        return f"Its {results.metric_title} equals that of"
    side = "above" if lead > 0 else "below"
    return f"Its {results.metric_title} is {fixed(abs(lead), digits)} {side} that of"
