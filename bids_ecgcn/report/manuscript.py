"""A paper's results section, with its tables, figures and supplement.

It has the same numbers and warnings as the page, in a journal's words. It is written after the
page's sections, since it cites the figures that they drew.
"""

from collections.abc import Iterator, Sequence

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, count, counted, p_equals
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import ONLY_ACQUISITION, UNCHECKED, gaps
from bids_ecgcn.report import answer, correlations, edges, models, replication
from bids_ecgcn.report import manuscript_tables as tables
from bids_ecgcn.report.document import Manuscript
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.flow import Flow
from bids_ecgcn.report.replication import MEASURE_TITLES
from bids_ecgcn.report.results import (
    ChangeResults,
    OutcomeResults,
    PredictionResults,
    ValidationResults,
)
from bids_ecgcn.store.manifest import add_files

_METRICS_IN_WORDS = {
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "mean absolute error",
}


def write_manuscript(
    results: OutcomeResults, gallery: Gallery, further: Sequence[str] = ()
) -> None:
    """Write `group/<name>/manuscript.*`. The `further` sentences follow the primary result."""
    paper = Manuscript(gallery)
    if isinstance(results, ValidationResults) and results.joint:
        paper.add_paragraph(replication.discovery_in_words(results))
    paper.add_paragraph(_sample(results, paper))
    paper.add_paragraph(_primary(results, paper))
    paper.add_paragraph(further)
    paper.add_paragraph(warnings_of(results))
    paper.add_paragraph(_correlations(results, paper))
    paper.add_paragraph(_compared(results, paper))
    paper.add_paragraph(_subgroups_and_robustness(results, paper))
    if isinstance(results, PredictionResults):
        add_connections(results, paper)
    elif isinstance(results, ValidationResults) and results.joint:
        paper.add_paragraph(_replicated(results, paper))
    _write(results, paper)


def write_change_manuscript(results: ChangeResults, gallery: Gallery) -> None:
    """The same for a change without a label."""
    paper = Manuscript(gallery)
    tries = results.tries.sentence if results.tries else ""
    paper.add_paragraph([*_sample(results, paper), "Each was scanned twice.", tries])
    add_connections(results, paper)
    paper.add_paragraph(answer.change_cautions(results))
    _write(results, paper)


def _write(results: OutcomeResults, paper: Manuscript) -> None:
    texts = paper.files()
    add_files(results.folder, {f"manuscript.{end}": text.encode() for end, text in texts.items()})


def _see(*labels: str) -> str:
    """Such as " (Table 2; Figure 2)". Empty if no label is given."""
    given = "; ".join(filter(None, labels))
    return f" ({given})" if given else ""


def _sample(results: OutcomeResults, paper: Manuscript) -> Iterator[str]:
    if results.simulated:
        yield "These data are simulated."
    flow = Flow.of(results)
    lost = "none was" if not flow.left_out else counted(flow.left_out, "was", "were")
    yield f"Of {flow.scanned} scanned, {lost} excluded{_see(paper.cite_figure('flow'))}."
    size_of = results.record.groups or {}
    sizes = [f"{size_of[name]} {name}" for name in results.groups.values() if results.models]
    who = f"with {results.outcome} as the outcome" if results.numeric else formats.joined(sizes)
    start = "The replication cohort" if results.joint else "The sample"
    cited = paper.cite(tables.characteristics(results))
    yield f"{start} comprised {results.sample}{_see(who, cited)}."


def _primary(results: OutcomeResults, paper: Manuscript) -> Iterator[str]:
    """The primary model's performance and verdict."""
    primary = results.primary
    if results.period:
        yield f"The models were given each person's change in connectivity {results.period}."
    found = answer.estimates(results, primary)
    headline = found[results.metric]
    cited = _see(
        f"95% confidence interval {headline.interval}",
        paper.cite(tables.performance(results)),
        paper.cite_figure("predicted" if results.numeric else "roc"),
    )
    metric = results.metric_title
    yield f"In {tables.tested(results)}, the {metric} of {primary} was {headline.mean}{cited}."
    rest = [
        f"{name} {found[key].mean}{results.in_units if key == 'mae' else ''} "
        f"({found[key].interval})"
        for key, name in _METRICS_IN_WORDS.items()
        if key in found
    ]
    cited = _see(*(paper.cite_figure(name, True) for name in ("scores", "calibration")))
    yield f"The other metrics were {formats.joined(rest)}{cited}."
    yield from _verdict(results, headline.digits)
    if results.tries:
        yield results.tries.sentence
    permuted = answer.permutation_summary(results)
    if permuted:
        yield permuted.sentence
    ablations = answer.ablations_in_words(results)
    if ablations:
        yield f"Each part of {primary} was taken out in turn."
        yield from ablations
    checked = (
        results.record.compared_with_training if isinstance(results, ValidationResults) else ""
    )
    if checked == "nothing":
        yield "Overlap between this cohort and the training cohort was not checked."
    elif checked == "ids":
        yield "Overlap with the training cohort was checked by ids, but not by all of its scans."
    if results.settings.adapt_to_site:
        used = "controls" if results.settings.adapt_with == "controls" else "unlabelled scans"
        yield f"This result is transductive: each new site's shift was removed, using its {used}."
    elif results.transductive:
        yield "This result is transductive: held-out people's data, without outcomes, were used."


def _verdict(results: OutcomeResults, digits: int) -> Iterator[str]:
    """The verdict in the past tense. A rarer one keeps the words of verdicts.tsv."""
    verdict = results.verdict
    metric = results.metric_title
    chance = results.kind.chance_level
    confounds = formats.variables(results.record.confounds)
    adjusted = formats.fixed(verdict[f"{results.metric}_adjusted"], digits)
    test = f"score test, {p_equals(verdict['p_adjusted'])}"
    after = f"after adjustment for {confounds} ({metric} {adjusted}; {test})"
    if verdict["verdict"] == Finding.SHOWN:
        yield "Performance exceeded chance" + (f", also {after}." if confounds else f" ({test}).")
        yield from (each for each in (UNCHECKED, ONLY_ACQUISITION) if each in verdict["statement"])
        if "beats_features" in verdict and not verdict.fillna(False)["beats_features"]:
            yield "There was no evidence that connectivity added to the study's own measures."
    elif verdict["verdict"] == Finding.CONFOUNDED or pd.isna(verdict["p_adjusted"]):
        yield verdict["statement"]
    elif verdict["ci_low"] <= chance:
        yield "Performance did not significantly exceed chance."
    elif confounds and verdict["p_adjusted"] >= SIGNIFICANT:
        yield f"Performance exceeded chance, but not {after}, so those may explain it."
    else:
        yield verdict["statement"]


def warnings_of(results: OutcomeResults) -> Iterator[str]:
    """The warnings that stand at the top of the page."""
    yield from answer.change_cautions(results)
    if not results.external:  # Whose cautions all follow its primary result
        yield from answer.follow_up_cautions(results)
    far_off = answer.far_off_sites(results)
    if far_off:
        what = "predictions were" if results.numeric else "decision threshold was"
        yield f"The model's {what} far off {formats.joined(far_off)}."
    share = answer.motion_left(results)
    if share:
        motion = "changed with mean FD" if results.period else "correlated with mean FD"
        yield (
            f"Motion was left in the data: {formats.percent(share)} of the Pearson connections "
            f"{motion} at a false discovery rate of 5%, so the unadjusted "
            f"{results.metric_title} and the connections may partly reflect it."
        )


def _correlations(results: OutcomeResults, paper: Manuscript) -> Iterator[str]:
    if results.optional("correlations").empty:
        return
    names = [name for name in paper.gallery.pictures if name.startswith("correlation_")]
    cited = _see(paper.cite(tables.score_correlations(results)), *map(paper.cite_figure, names))
    yield f"The held-out scores were correlated with further measures{cited}."
    yield from correlations.sentences(results)


def _compared(results: OutcomeResults, paper: Manuscript) -> Iterator[str]:
    """The primary model against each of the others."""
    metric = results.metric
    parts = []
    for row in results.optional("comparisons").to_dict("records"):
        if pd.isna(row["ci_low"]):
            continue
        found = answer.difference(row, metric)
        p = formats.p_equals(row[f"p_{metric}_holm"])
        parts.append(f"{found.mean} for {row['model']} ({found.interval}; {p})")
    if parts:
        title = results.metric_title
        lead = f"The {title} of {results.primary} less that of each other model"
        yield f"{lead} was {formats.joined(parts)}{_see(paper.cite_figure('models', True))}."
        if len(results.models) > 2:
            yield "Holm's correction was applied over the models."


def _subgroups_and_robustness(results: OutcomeResults, paper: Manuscript) -> Iterator[str]:
    rows = results.optional("subgroups")
    if len(rows):
        by = formats.variables(rows["column"].unique())
        cited = _see(paper.cite(tables.subgroups(results), True))
        yield f"Performance was examined in subgroups by {by}{cited}."
        clear_gaps = gaps(rows, results.kind)
        yield from clear_gaps
        if not clear_gaps and rows["p_gap"].notna().any():
            yield f"No subgroup differed significantly in {models.tested_for_gaps(results)}."
    if len(results.optional("robustness")):
        cited = _see(paper.cite(tables.robustness(results), True))
        yield f"The analysis was repeated under other choices{cited}."
        yield from models.robustness_in_words(results)


def add_connections(results: PredictionResults, paper: Manuscript) -> None:
    if results.record.confounded_by:
        paper.add_paragraph([f"No connections are reported, because {edges.confounded(results)}."])
        return
    measures = list(results.table("edges")["measure"].unique())
    paper.add_paragraph(_single_connections(results, measures, paper))
    paper.add_paragraph(each for name in measures for each in _networks(results, name, paper))
    paper.add_paragraph(_discriminant(results, paper))


def _single_connections(
    results: PredictionResults, measures: Sequence[str], paper: Manuscript
) -> Iterator[str]:
    """The first measure in which any passes has the main figures."""
    first = True
    for measure in measures:
        rows = edges.measure_rows(results, "edges", measure)
        passed = edges.passing(rows)
        main = first and len(passed) > 0
        first = first and not main
        figures = (f"{kind}_{measure}" for kind in ("matrix", "circle_differences", "brain"))
        cited = [paper.cite_figure(name, supplementary=not main) for name in figures]
        cited.append(paper.cite_figure(f"values_{measure}", supplementary=True))
        yield (
            f"At a false discovery rate of 5%, {count(len(passed))} of {count(len(rows))} "
            f"{MEASURE_TITLES[measure]} connections {edges.contrast(results, past=True)}"
            f"{_see(*cited)}."
        )
        if len(passed):
            positive = (passed["effect"] > 0).sum()
            signs = zip((positive, len(passed) - positive), edges.signs(results), strict=False)
            by_sign = "; ".join(f"{sign[0].lower()}{sign[1:]}: {count(n)}" for n, sign in signs)
            family_wise = count(edges.count_family_wise(rows))
            yield f"Of these{_see(by_sign)}, {family_wise} also passed a family-wise p of 0.05."
        if main:
            yield f"{paper.cite(tables.strongest_connections(results))} lists the strongest."


def _networks(results: PredictionResults, measure: str, paper: Manuscript) -> Iterator[str]:
    """Pairs of networks, and the network-based statistic."""
    title = MEASURE_TITLES[measure]
    differed = edges.contrast(results, past=True)
    supplementary = measure != "pearson"
    pairs = edges.measure_rows(results, "networks", measure)
    if len(pairs):
        cited = _see(
            paper.cite_figure(f"networks_{measure}", supplementary),
            paper.cite(tables.network_pairs(results, measure), True),
        )
        yield (
            f"At a false discovery rate of 5%, the mean {title} connection {differed} in "
            f"{len(edges.passing(pairs))} of {counted(len(pairs), 'pair')} of networks{cited}."
        )
    if not results.has("components"):
        return
    components = edges.measure_rows(results, "components", measure)
    members = edges.component_edges(results, measure)
    start = f"Among the {title} connections, the network-based statistic found"
    if members.empty:
        yield f"{start} no significant component."
        return
    found = components[components["p_fwe"] <= SIGNIFICANT]
    size = f"{counted(len(members), 'connection')} among {len(edges.degrees(members))} regions"
    p = formats.joined(map(p_equals, found["p_fwe"]))
    cited = _see(f"family-wise {p}", paper.cite_figure(f"component_{measure}", True))
    yield f"{start} {counted(len(found), 'component')}, with {size}{cited}."


def _discriminant(results: PredictionResults, paper: Manuscript) -> Iterator[str]:
    primary = results.primary
    used = results.optional("relevance", primary)
    if used.empty:
        return
    if primary not in results.record.explainable:
        yield f"The connections that {primary} relied on are not reported, given its performance."
        return
    found = int(used["discriminant"].sum())
    start = f"Of the {count(len(used))} connections that {primary} used"
    if not found:
        yield f"{start}, none was discriminant."
        return
    rule = "their correlation with its score stood out, and passed a test at an FDR of 5%"
    listed = ""
    if results.paper_rule:
        rule = "their relevance stood out, which is no statistical test"
        listed = paper.cite(tables.by_sensitivity_analysis(results))
    drawn = paper.cite_figure(f"circle_{primary}", supplementary=not results.paper_rule)
    yield f"{start}, {counted(found, 'was', 'were')} discriminant{_see(rule, listed, drawn)}."


def _replicated(results: ValidationResults, paper: Manuscript) -> Iterator[str]:
    """The paragraph on the discovery cohort's connections."""
    if replication.obstacle(results):
        yield replication.obstacle(results)
    elif len(results.optional("replication_summary")):
        table = paper.cite(tables.replicated_findings(results))
        cited = _see(table, paper.cite_figure("replication"))
        yield f"The discovery cohort's connections were tested again{cited}."
        yield from replication.sentences(results, "connections")
        yield from replication.sentences(results, "networks")
