"""The page of a saved model's test: its sections, its comparison with training, its cautions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from scipy import stats

from bids_ecgcn.cohort.overlap import RECALLED, Checked
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count, fixed, significant
from bids_ecgcn.core.target import SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.subgroups import FAR_IN_SHARE, RATES
from bids_ecgcn.evaluation.wording import with_interval
from bids_ecgcn.report import answer, cohort, models, replication
from bids_ecgcn.report.answer import Answer, Card, NewSites
from bids_ecgcn.report.cohort import CohortSection
from bids_ecgcn.report.correlations import CorrelationsSection, correlations_section
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.models import SubgroupsSection
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.plots.scores import held_out
from bids_ecgcn.report.replication import ReplicationSection
from bids_ecgcn.report.results import ValidationResults

FAR_APART = 0.8  # In SDs, between the cohorts' means
THRESHOLD_HOLDS = "Yes, it holds"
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
    correlations: CorrelationsSection | None
    # These need enough known outcomes for a test.
    answer: Answer | None = None
    threshold_holds: bool = False
    performance: Table | None = None
    both_cohorts: Table | None = None  # The model and its baselines, here and in their own study
    comparisons: Table | None = None
    replication: ReplicationSection | None = None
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
        correlations=correlations_section(results, gallery),
    )
    if not results.record.tested:
        return untested
    tested = held_out(results, results.primary)
    cards = {"Comparison with the model's own study": _own_study_card(results)}
    if not results.numeric:
        cards["Decision threshold"] = _threshold_card(results)
    if pd.notna(results.metrics["mean"].get("calibration_slope")):
        cards["Calibration"] = _calibration_card(results, tested)
    sentences = [
        f"{topic}: {card.verdict.lower().removeprefix('no, ').removeprefix('yes, ')}. {card.detail}"
        for topic, card in cards.items()
    ]
    compared = len(results.models) > 1
    cross_validated = len(results.optional("discovery_metrics")) > 0
    if compared:
        cards["Baselines"] = _baselines_card(results)
    if len(results.optional("replication_summary")):
        cards["Replication"] = replication.card(results)
    caveat = models.caveat(results)
    if results.transductive:
        caveat = f"{caveat} Adapted to the site.".strip()
    models.add_score_figures(results, gallery, caveat)
    page = replace(
        untested,
        title=f"Testing a saved model: {about}",
        answer=answer.answer_section(results, list(cards.values())),
        threshold_holds=any(card.verdict == THRESHOLD_HOLDS for card in cards.values()),
        performance=_performance_table(results),
        both_cohorts=models.both_cohorts_table(results) if cross_validated else None,
        comparisons=models.comparisons_table(results) if compared else None,
        replication=replication.replication_section(results, gallery),
        sites=models.site_table(results),
        subgroups=models.subgroups_section(results, gallery),
        cohort=cohort.cohort_section(results, gallery),
    )
    write_manuscript(results, gallery, sentences + untested.cautions)
    return page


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
    here = results.metrics.loc[results.metric]
    if not _clearly_differs(here, mean, low, high):
        detail += " The difference is within what the two intervals allow."
        return Card(question, "No clear difference", detail)
    if here["mean"] < mean:
        return Card(question, "No, worse", detail, "no")
    return Card(question, "Better", detail)


def _clearly_differs(here: pd.Series, mean: float, low: float, high: float) -> bool:
    """A row of metrics.tsv against another estimate, by Newcombe's square-and-add interval."""
    lower = here["mean"] < mean
    margin_here = here["ci_high" if lower else "ci_low"] - here["mean"]
    margin_there = (low if lower else high) - mean
    return bool((here["mean"] - mean) ** 2 > margin_here**2 + margin_there**2)


def _threshold_card(results: ValidationResults) -> Card:
    """Whether the model divides these people as it did its own, or leans to one group."""
    question = "Does its threshold hold here?"
    names = RATES if results.kind is TwoGroups else ("balanced_accuracy",)
    here = results.metrics.loc[list(names)]
    own: dict[str, Any] = {name: replication.own_metric(results, name) for name in names}
    figures = []
    fallen = []
    for row in here.itertuples():
        name = str(row.Index)
        there = own[name]
        figures.append(f"{answer.METRIC_TITLES[name]} is {with_interval(row)}")
        figures[-1] += f", against {with_interval(there)} in its own study." if there else "."
        if there and row.mean < there.mean:
            clear = _clearly_differs(here.loc[name], there.mean, there.ci_low, there.ci_high)
            fallen += [answer.METRIC_TITLES[name].lower()] if clear else []
    detail = " ".join(figures)
    if answer.far_off_sites(results):
        everywhere = results.table("sites")["leans_to"].notna().all()
        return Card(question, "No, far off" if everywhere else "Not at every site", detail, "no")
    if fallen:
        return Card(question, f"Lower {formats.joined(fallen)}", detail, "unclear")
    shifts = [here.loc[name, "mean"] - (own[name].mean if own[name] else 0) for name in names]
    if max(shifts) - min(shifts) > FAR_IN_SHARE:
        detail += " The balance of the two seems to differ, but too few people tell."
        return Card(question, "Unclear", detail, "unclear")
    if not results.verdict["beats_chance"]:
        return Card(question, "No clear shift", detail)
    return Card(question, THRESHOLD_HOLDS, detail, "yes")


def _baselines_card(results: ValidationResults) -> Card:
    """Every baseline's result, the best first. A lead must also hold given the confounds."""
    question = "Better than its baselines?"
    metric = results.metric
    rows = results.table("comparisons").sort_values(f"{metric}_difference")
    gain = rows[f"{metric}_difference"]
    clear = rows[f"p_{metric}_holm"] < formats.SIGNIFICANT
    adjusted = rows["p_adjusted_holm"].where(rows[f"{metric}_difference_adjusted"] > 0)
    beaten = clear & (gain > 0) & (adjusted < formats.SIGNIFICANT) & results.verdict["beats_chance"]
    better = rows.loc[clear & (gain < 0), "model"]
    figures = [
        f"{answer.estimates(results, name)[metric].mean} for {name}" for name in rows["model"]
    ]
    detail = f"Here, the {results.metric_title} is {formats.joined(figures)}."
    if len(better):
        return Card(question, f"No, worse than {formats.joined(better)}", detail, "no")
    if beaten.all():
        return Card(question, "Yes", detail, "yes")
    if beaten.any():
        return Card(question, f"Only beats {formats.joined(rows.loc[beaten, 'model'])}", detail)
    return Card(question, "Not shown", detail)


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
            f"{significant(mean_truth)}{results.in_units}"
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
    titles = {metric: answer.metric_heading(results, metric) for metric in answer.METRIC_TITLES}
    titles["calibration_slope"] = "Calibration slope"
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
        Column(
            "truth",
            results.with_unit(results.outcome, "True"),
            significant if results.numeric else None,
        ),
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
    return cohort.side_by_side(rows.iloc[1:], sides, rows.iloc[0], results.record.column_units)


def _cautions(results: ValidationResults) -> Iterator[str]:
    """What could make the result mislead, the gravest first."""
    record = results.record
    saved = record.saved_model
    if record.recalled:
        yield RECALLED
    if record.tested:
        yield from answer.follow_up_cautions(results)
    if not saved["BeatsChance"]:
        yield "In its own study, the model did not clearly beat chance and the confounds."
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
    if record.features and "features+ridge" not in results.models:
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
