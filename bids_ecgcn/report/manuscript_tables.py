"""The tables of a manuscript, with their titles and notes."""

from bids_ecgcn.core import formats
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import connections, correlations, edges, models, replication
from bids_ecgcn.report.cohort import by_person, sides_of, table_one
from bids_ecgcn.report.document import Captioned
from bids_ecgcn.report.page import Column, table
from bids_ecgcn.report.replication import MEASURE_TITLES
from bids_ecgcn.report.results import OutcomeResults, PredictionResults, ValidationResults

MAX_LISTED = 10  # Connections
MAX_ROWS = 40  # Of a longer table, which must still fit a page
_MEANS = "Values are means over folds, with 95% confidence intervals in brackets."
_FINDINGS = {Finding.SHOWN: "Yes", Finding.NOT_SHOWN: "No", Finding.CONFOUNDED: "Not testable"}


def characteristics(results: OutcomeResults) -> Captioned:
    """Table 1."""
    note = "Values are mean ± SD or n (%)."
    tests = "Pearson's r with the outcome, or a one-way ANOVA of it"
    if not results.numeric:
        tests = "Student's t" if len(results.groups) == 2 else "a one-way ANOVA"
        tests += " or Pearson's χ²"
    if results.models:
        note += f" The test is {tests}; p is not corrected."
    note = f"{note} {by_person(results)}".rstrip()
    both = None
    if isinstance(results, ValidationResults) and len(results.optional("discovery_demographics")):
        both = replication.joint_table_one(results)
    if both:
        note += " Each p is within its cohort."
        return Captioned("Characteristics of both cohorts.", note, both)
    return _one_cohort(results, note)


def _one_cohort(results: OutcomeResults, note: str) -> Captioned:
    """Table 1 without Welch's test, and without what is the same for everyone."""
    title = "Characteristics of the sample."
    rows = results.table("demographics").assign(welch_t=float("nan"))
    people = results.included
    constant = [name for name in people if people[name].nunique() == 1]
    varying = rows[~rows["variable"].isin(constant)].iloc[1:]
    if len(varying):
        return Captioned(title, note, table_one(results, varying))
    # All that can be told is how many people there were, and what they all had.
    rows = rows[~rows["variable"].isin(("runs", "missing_regions"))]
    rows.loc[0, "variable"] = "People"
    for side in sides_of(results):
        rows.loc[0, f"{side}_mean"] = rows.loc[0, f"{side}_n"]
    note = "Nothing that differs between people, such as age or sex, was known."
    return Captioned(title, note, table_one(results, rows))


def performance(results: OutcomeResults) -> Captioned:
    if len(results.optional("discovery_metrics")):
        note = (
            "95% confidence intervals are in brackets. In discovery, values are means over "
            "held-out folds. In replication, the models are fixed, with no retraining."
        )
        return Captioned("Performance in both cohorts.", note, models.both_cohorts_table(results))
    note = _MEANS
    if results.external:
        note = "The 95% confidence intervals in brackets take the model as fixed."
    note += (
        f" A result is significant if the interval of the {results.metric_title} lies above chance"
        " and the scores pass the score test given any confounds."
    )
    verdicts = results.table("verdicts").set_index("model")["verdict"]
    rows = results.table("metrics")
    rows = rows.assign(finding=rows["model"].map(verdicts).map(_FINDINGS))
    rows["model"] += rows["inference"].map({"transductive": " (transductive)"}).fillna("")
    last = [Column("finding", "Significant")]
    content = models.wide_table(results, rows, [models.MODEL_COLUMN], last)
    return Captioned(f"Performance in {tested(results)}.", note, content)


def subgroups(results: OutcomeResults) -> Captioned:
    note = "95% confidence intervals are in brackets."
    metrics = models.tested_for_gaps(results)
    if metrics:
        note += (
            f" p is the smallest for a gap in {metrics} between a subgroup and the others, with "
            "Bonferroni's correction for all the comparisons."
        )
    title = f"Performance of {results.primary} by subgroup."
    return Captioned(title, note, models.subgroup_table(results))


def robustness(results: OutcomeResults) -> Captioned:
    note = f"{_MEANS} A change is from the primary analysis, paired by fold."
    return Captioned(f"Robustness of {results.primary}.", note, models.robustness_table(results))


def score_correlations(results: OutcomeResults) -> Captioned:
    title = f"Correlations with the score of {results.primary}."
    return Captioned(title, correlations.note(results), correlations.correlations_table(results))


def strongest_connections(results: PredictionResults) -> Captioned | None:
    """Of the first measure in which any passes."""
    passed = edges.passing(results.table("edges"))
    if passed.empty or results.record.confounded_by:
        return None
    measure = passed["measure"].iloc[0]
    rows = passed[passed["measure"] == measure].sort_values("p", kind="stable")
    rows = formats.with_short_regions(edges.strongest(rows, MAX_LISTED))
    ends = [Column("source", "Region"), Column("target", "With region")]
    if measure != "pearson":
        ends = [Column("source", "Predicting region"), Column("target", "Predicted region")]
    differed = edges.contrast(results, past=True)
    title = f"The {MEASURE_TITLES[measure]} connections that most clearly {differed}."
    content = table(rows, [*ends, *connections.effect_columns(results)])
    return Captioned(title, _note_on_tests(results, measure), content)


def network_pairs(results: PredictionResults, measure: str) -> Captioned:
    rows = edges.passing(edges.measure_rows(results, "networks", measure))
    ends = [Column("source", "Network"), Column("target", "With network")]
    differed = edges.contrast(results, past=True)
    title = f"The pairs of networks whose mean {MEASURE_TITLES[measure]} connection {differed}."
    note = _note_on_tests(results, measure)
    if len(rows) > MAX_ROWS:
        note += f" These are the first {MAX_ROWS} of {len(rows)}."
    content = table(rows, [*ends, *connections.effect_columns(results)], MAX_ROWS)
    return Captioned(title, note, content)


def by_sensitivity_analysis(results: PredictionResults) -> Captioned:
    """The primary model's discriminant connections, as Table 5 of Jun et al. (2020) has them."""
    rows = results.table("relevance", results.primary)
    rows = rows[rows["discriminant"]]
    index = results.table("regions").set_index("name")["index"]
    rows = rows.assign(source_index=rows["source"].map(index), index=rows["target"].map(index))
    columns = [
        Column("source_index", "Index", formats.count),
        Column("source", "Source region"),
        Column("index", "Index", formats.count),
        Column("target", "Destination region"),
        Column("relevance", "Relevance score", lambda value: formats.fixed(value, 3)),
        Column("lasso_coefficient", "LASSO coefficient", lambda value: formats.signed(value, 3)),
    ]
    note = (
        "They are in descending order of relevance, as in Table 5 of Jun et al. (2020). Relevance "
        "is no statistical test, and a weight's direction is not causal evidence."
    )
    if len(rows) > MAX_ROWS:
        note += f" These are the first {MAX_ROWS} of {len(rows)}."
    title = f"Discriminant connections from the sensitivity analysis of {results.primary}."
    return Captioned(title, note, table(formats.with_short_regions(rows), columns, MAX_ROWS))


def replicated_findings(results: ValidationResults) -> Captioned | None:
    findings = replication.findings_table(results, "replication", MAX_LISTED)
    if not findings:
        return None
    note = "Pearson effects are in Fisher's z. q is the false discovery rate over the findings."
    title = "The discovery cohort's connections in both cohorts."
    return Captioned(title, _above_zero(results) + note, findings)


def tested(results: OutcomeResults) -> str:
    return "this cohort, with no retraining" if results.external else f"held-out {results.units}"


def _note_on_tests(results: PredictionResults, measure: str) -> str:
    note = _above_zero(results)
    note += "q is the false discovery rate. Effects that pass a threshold are overestimated."
    if measure == "pearson":
        note = f"Effects are in Fisher's z. {note}"
    if results.record.edges_given:
        note = f"The tests are adjusted for {formats.variables(results.record.edges_given)}. {note}"
    return note


def _above_zero(results: OutcomeResults) -> str:
    signs = edges.signs(results)
    return f"Above 0: {signs[0][0].lower()}{signs[0][1:]}. " if signs else ""
