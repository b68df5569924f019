"""The page of a saved model's test: its sections, its comparison with training, its cautions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pandas as pd
from scipy import stats

from bids_ecgcn.cohort.overlap import RECALLED, Checked
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count, fixed, significant
from bids_ecgcn.core.target import SeveralGroups, TwoGroups
from bids_ecgcn.report import answer, cohort, models
from bids_ecgcn.report.answer import Answer, Card, NewSites
from bids_ecgcn.report.cohort import CohortSection
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.models import SubgroupsSection
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import ValidationResults
from bids_ecgcn.report.style import SERIES

FAR_APART = 0.8  # In SDs, between the cohorts' means
_FLAG_COLUMNS = [
    Column("flag", "Flag"),
    Column("people", "Flagged", count),
    Column("example", "For example", style="prose"),
]


@dataclass(frozen=True)
class ValidationPage:
    """The values of templates/external.html."""

    title: str
    scores: Table
    flags: Table
    versus: Table | None  # This cohort beside the training one
    new_sites: NewSites
    cautions: list[str]
    exclusions: Table
    # These need enough known outcomes for a test.
    answer: Answer | None = None
    performance: Table | None = None
    sites: Table | None = None
    subgroups: SubgroupsSection | None = None
    cohort: CohortSection | None = None


def content(results: ValidationResults, gallery: Gallery) -> ValidationPage:
    """Gather the sections and, if the model could be tested, write the manuscript's files."""
    about = " versus ".join(results.groups.values()) or results.outcome
    untested = ValidationPage(
        title=f"A saved model's scores: {about}",
        scores=_scores_table(results),
        flags=table(results.table("flags"), _FLAG_COLUMNS),
        versus=_versus_training(results),
        new_sites=answer.new_sites(results),
        cautions=list(_cautions(results)),
        exclusions=cohort.exclusions(results),
    )
    if not results.record.tested:
        return untested
    tested = results.table("predictions").dropna(subset="truth")
    if results.kind is TwoGroups:
        tested = tested.astype({"truth": int})
    cards = {"Comparison with the model's own study": _own_study_card(results)}
    if pd.notna(results.metrics["mean"].get("calibration_slope")):
        cards["Calibration"] = _calibration_card(results, tested)
    sentences = [
        f"{topic}: {card.verdict.lower().removeprefix('no, ')}. {card.detail}"
        for topic, card in cards.items()
    ]
    write_manuscript(results, sentences + untested.cautions)
    caveat = models.caveat(results)
    if results.transductive:
        caveat = f"{caveat} Adapted to the site.".strip()
    models.add_score_figures(results, gallery, tested, {results.primary: SERIES[0]}, caveat)
    return replace(
        untested,
        title=f"Testing a saved model: {about}",
        answer=answer.answer_section(results, list(cards.values())),
        performance=_performance_table(results),
        sites=models.site_table(results),
        subgroups=models.subgroups_section(results, gallery),
        cohort=cohort.cohort_section(results, gallery),
    )


def _own_study_card(results: ValidationResults) -> Card:
    question = "As good as in its own study?"
    title = results.metric_title
    own_study = results.record.saved_model.get(results.metric.upper())
    if not own_study:
        return Card(question, "Not tested", f"Its own study gave no {title}.")
    mean, low, high = own_study
    detail = f"Its cross-validated {title} was {fixed(mean)} ({formats.interval(low, high)})."
    if results.record.too_good:
        detail += " People who were in training would give a higher one, as here."
        return Card(question, "Suspiciously high", detail, "unclear")
    # Newcombe's square-and-add interval of a difference, from the two ends that face each other
    here = results.verdict[results.metric]
    worse = here < mean
    margin_here = results.verdict["ci_high" if worse else "ci_low"] - here
    margin_there = (low if worse else high) - mean
    if not (here - mean) ** 2 > margin_here**2 + margin_there**2:
        detail += " The difference is within what the two intervals allow."
        return Card(question, "No clear difference", detail)
    return Card(question, "No, worse", detail, "no") if worse else Card(question, "Better", detail)


def _calibration_card(results: ValidationResults, tested: pd.DataFrame) -> Card:
    """Calibration in the large, by a paired t-test of the scores and outcomes, and then slope."""
    question = "Calibrated?"
    mean_score = tested["score"].mean()
    mean_truth = tested["truth"].mean()
    if results.kind is TwoGroups:
        level = f"The mean score is {fixed(mean_score)}, and the share of cases {fixed(mean_truth)}"
    else:
        level = (
            f"The mean prediction is {significant(mean_score)}, and the true mean "
            f"{significant(mean_truth)}"
        )
    rounded = answer.estimates(results, results.primary)["calibration_slope"]
    detail = f"{level}. The calibration slope is {rounded.mean} ({rounded.interval}); 1 is ideal."
    slope = results.metrics.loc["calibration_slope"]
    if stats.ttest_rel(tested["score"], tested["truth"]).pvalue < formats.SIGNIFICANT:
        if (tested["inference"] == "transductive").any():
            detail = f"{_effect_of_adapting(results)} {detail}"
            return Card(question, "Level set by adapting", detail, "unclear")
        fault = "too high" if mean_score > mean_truth else "too low"
    elif slope["ci_high"] < 1 or slope["ci_low"] > 1:
        fault = "too extreme" if slope["mean"] < 1 else "too cautious"
    else:
        return Card(question, "No clear fault", detail)
    return Card(question, f"Scores {fault}", detail, "unclear")


def _effect_of_adapting(results: ValidationResults) -> str:
    if results.numeric:
        return "Adapting forces a site's mean prediction to the training mean."
    if results.settings.adapt_with == "controls":
        return "Adapting sets a site's scores as if half of its people were cases."
    return "Adapting forces a site's mean score to 0.5, whatever its share of cases."


def _performance_table(results: ValidationResults) -> Table:
    titles = answer.METRIC_TITLES | {"calibration_slope": "Calibration slope"}
    found = answer.estimates(results, results.primary)
    rows = [{"metric": titles[key], **found[key]._asdict()} for key in titles if key in found]
    columns = [
        Column("metric", "Metric"),
        Column("value", "Value", written="mean"),
        Column("interval", "95% interval", style="right"),
        Column("guess", "Guessing", style="right"),
    ]
    return table(pd.DataFrame(rows).replace({"guess": {formats.MISSING: ""}}), columns)


def _scores_table(results: ValidationResults) -> Table:
    rows = results.table("predictions")
    number = significant if results.numeric else fixed
    if results.kind is TwoGroups:
        names = results.groups
        rows = rows.assign(truth=rows["truth"].map(names), predicted=rows["predicted"].map(names))
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("session_id", "Session"),
        Column("truth", "True", significant if results.numeric else None),
        Column("predicted", "Predicted"),
        Column("score", "Its probability" if results.kind is SeveralGroups else "Score", number),
        Column("unadapted", "Before adapting", number),
        Column("flags", "Flags", style="prose"),
    ]
    return table(rows, columns)


def _versus_training(results: ValidationResults) -> Table | None:
    rows = results.optional("versus_training")
    if len(rows) < 2:
        return None
    sides = {"new": "This cohort", "training": "Training"}
    return cohort.side_by_side(rows.iloc[1:], sides, rows.iloc[0])


def _cautions(results: ValidationResults) -> Iterator[str]:
    """What could make the result mislead, the gravest first."""
    record = results.record
    saved = record.saved_model
    if record.recalled:
        yield RECALLED
    if not saved["BeatsChance"]:
        yield "In its own study, the model was not shown to beat chance and the confounds."
    if results.kind is TwoGroups and record.case != saved["Case"]:
        yield f"The model's cases were {saved['Case']}; here they are {record.case}."
    if results.numeric and results.outcome != saved["LabelColumn"]:
        yield f"The model predicts {saved['LabelColumn']}; here it is {results.outcome}."
    if record.at_training_sites:
        meaning = "Their scanners are not new to the model, and they themselves may not be."
        if record.compared_with_training == Checked.SCANS:
            meaning = "They are new to the model, but their scanners are not."
        yield (
            f"{record.at_training_sites} of the {len(results.included)} {results.units} are from "
            f"sites that training had. {meaning}"
        )
    if record.features:
        yield (
            f"The scores also use {formats.counted(len(record.features), 'measure')} of your "
            "own, so this test does not show that connectivity adds to them."
        )
    versus = results.optional("versus_training").reindex(columns=["variable", "difference"])
    unlike = versus.loc[versus["difference"].abs() >= FAR_APART, "variable"]
    if len(unlike):
        yield (
            f"This cohort is unlike the training one in {formats.variables(unlike)}: "
            f"the means are {FAR_APART} standard deviations or more apart."
        )
    yield from answer.copies_caution(
        results, "Each such set counts as one in the intervals and tests; cohort.tsv names them."
    )
