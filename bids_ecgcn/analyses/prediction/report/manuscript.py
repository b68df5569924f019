"""What a paper's results section takes from an analysis. The verdict is only repeated."""

from collections.abc import Iterator, Sequence

from bids_ecgcn.analyses.prediction.report import sites, strongest, supplement
from bids_ecgcn.analyses.prediction.report.cautions import motion_left
from bids_ecgcn.analyses.prediction.report.estimates import difference, estimates
from bids_ecgcn.analyses.prediction.report.permutation import Permuted
from bids_ecgcn.analyses.prediction.report.table_one import by_person, table_one
from bids_ecgcn.report import formats
from bids_ecgcn.report.manuscript import Captioned, Manuscript
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.supplement import gaps, tested_for_gaps
from bids_ecgcn.report.tables import Column, Table
from bids_ecgcn.store.written import add_files

_IN_WORDS = {
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "mean absolute error",
}


def manuscript_of(results: Results, further: Sequence[str] = ()) -> Manuscript:
    """`further` sentences follow the primary result."""
    tables = [each for each in _tables(results) if len(each.table)]
    parts = [
        _primary(results),
        further,
        _warnings(results),
        _compared(results),
        _supplement(results),
    ]
    paragraphs = [" ".join(each) for each in parts]
    if not results.external:
        listed = strongest.listed(results)
        tables += [listed] if listed else []
        paragraphs.append(" ".join(strongest.sentences(results, len(tables) if listed else None)))
    return Manuscript(list(filter(None, paragraphs)), tables)


def write_manuscript(results: Results, further: Sequence[str] = ()) -> None:
    texts = manuscript_of(results, further).files()
    add_files(results.folder, {f"manuscript.{end}": text.encode() for end, text in texts.items()})


def _tested(results: Results) -> str:
    return "this cohort, with no retraining" if results.external else f"held-out {results.units}"


def _primary(results: Results) -> Iterator[str]:
    resolved, primary = results.resolved, results.models[0]
    if results.record["Simulated"]:
        yield "These data are simulated."
    sizes = [f"{resolved['Groups'][name]} {name}" for name in results.groups.values()]
    who = formats.joined(sizes) or f"with {resolved['LabelColumn']} as the outcome"
    yield f"The analysis took in {results.sample} ({who}; Table 1)."
    found = estimates(results, primary)
    headline = found[results.kind.headline]
    yield (
        f"In {_tested(results)}, the {results.kind.headline_title} of {primary} was "
        f"{headline.mean} (95% confidence interval {headline.interval}; Table 2)."
    )
    rest = [
        f"{name} {found[key].mean} ({found[key].interval})"
        for key, name in _IN_WORDS.items()
        if key in found
    ]
    yield f"The other metrics were {formats.joined(rest)}."
    yield results.table("verdicts", primary)["statement"].iloc[0]
    if not results.external and (permuted := Permuted.of(results)):
        yield permuted.sentence
    if results.external and resolved["ComparedWithTraining"] == "nothing":
        yield "Overlap between this cohort and the training cohort was not checked."
    elif results.external and resolved["ComparedWithTraining"] == "ids":
        yield "Overlap with the training cohort was checked by ids, but not by all of its scans."
    if results.settings.get("adapt_to_site"):
        used = "controls" if results.settings["adapt_with"] == "controls" else "unlabelled scans"
        yield f"This result is transductive: each new site's shift was removed, using its {used}."
    elif resolved["Models"][primary] == "transductive":
        yield "This result is transductive: held-out people's data, without outcomes, were used."


def _warnings(results: Results) -> Iterator[str]:
    """Those at the top of the page."""
    if far_off := sites.section(results)["far_off"]:
        what = "predictions were" if results.numeric else "decision threshold was"
        yield f"The model's {what} far off {formats.joined(far_off)}."
    if share := motion_left(results):
        yield (
            f"Motion was left in the data: {formats.percent(share)} of the Pearson connections "
            "correlated with mean FD at a false discovery rate of 5%, so the unadjusted "
            f"{results.kind.headline_title} and the connections may partly reflect it."
        )


def _compared(results: Results) -> Iterator[str]:
    if results.external:
        return
    metric, parts = results.kind.headline, []
    for row in results.table("comparisons").dropna(subset="ci_low").to_dict("records"):
        found, p = difference(row, metric), formats.p_equals(row[f"p_{metric}_holm"])
        parts.append(f"{found.mean} for {row['model']} ({found.interval}; {p})")
    if parts:
        title = results.kind.headline_title
        lead = f"The {title} of {results.models[0]} less that of each other model"
        yield f"{lead} was {formats.joined(parts)}."
        if len(results.models) > 2:
            yield "Holm's correction was applied over the models."


def _supplement(results: Results) -> Iterator[str]:
    rows = results.optional("subgroups")
    if len(rows) and len(tested := rows.dropna(subset="p_gap")):
        by, title = (
            formats.variables(tested["column"].unique()),
            tested_for_gaps(rows, results.kind),
        )
        yield from gaps(rows, results.kind) or [
            f"Subgroups by {by} showed no clear gap in the {title}."
        ]
    if len(results.optional("robustness")):
        yield from filter(None, supplement.robustness_in_words(results).values())


def _tables(results: Results) -> Iterator[Captioned]:
    primary = results.models[0]
    tests = "Pearson's r with the outcome, or a one-way ANOVA of it"
    if not results.numeric:
        tests = "Student's t" if len(results.groups) == 2 else "a one-way ANOVA"
        tests += " or Pearson's χ²"
    note = f"Values are mean ± SD or n (%). The test is {tests}; p is not corrected."
    note = f"{note} {by_person(results)}".rstrip()
    yield Captioned("Characteristics of the sample.", note, _cohort(results))
    means = "Values are means over folds, with 95% confidence intervals in brackets."
    if results.external:
        means = "The 95% confidence intervals in brackets take the model as fixed."
    yield Captioned(f"Performance in {_tested(results)}.", means, _performance(results))
    if len(results.optional("subgroups")):
        note = "95% confidence intervals are in brackets."
        if metrics := tested_for_gaps(results.table("subgroups"), results.kind):
            note += (
                f" p is the smallest for a gap in {metrics} between a subgroup and the others, "
                "with Bonferroni's correction for all the comparisons."
            )
        table = supplement.subgroup_table(results)
        yield Captioned(f"Performance of {primary} by subgroup.", note, table)
    if len(results.optional("robustness")):
        note = f"{means} A change is from the primary analysis, paired by fold."
        yield Captioned(f"Robustness of {primary}.", note, supplement.robustness_table(results))


def _cohort(results: Results) -> Table:
    """Table 1 without Welch's test, and without what is the same for everyone."""
    rows, people = results.table("demographics"), results.included
    constant = [name for name in people if people[name].nunique() == 1]
    rows = rows[~rows["variable"].isin(constant)]
    rows = rows.assign(welch_t=float("nan"))
    if len(rows) == 1:  # Nothing is known but the numbers of people
        return table_one(results, rows.assign(variable="People", level=None))
    return table_one(results, rows.iloc[1:])


def _performance(results: Results) -> Table:
    verdicts = results.table("verdicts").set_index("model")["verdict"]
    rows = results.table("metrics")
    rows = rows.assign(verdict=rows["model"].map(verdicts))
    rows["model"] += rows["inference"].map({"transductive": " (transductive)"}).fillna("")
    return supplement.by_metric(
        rows, [Column("model", "Model")], results, [Column("verdict", "Verdict")]
    )
