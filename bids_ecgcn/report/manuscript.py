"""A paper's results section and its tables, as HTML for Word, as Markdown and as LaTeX.

It has the same numbers and warnings as the page. Users' words are escaped in each format.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count
from bids_ecgcn.evaluation.wording import gaps
from bids_ecgcn.report import answer, connections, correlations, models, replication
from bids_ecgcn.report.cohort import INDENT, by_person, sides_of, table_one
from bids_ecgcn.report.methods import as_markdown
from bids_ecgcn.report.page import Cell, Column, Table, render, table
from bids_ecgcn.report.replication import MEASURE_TITLES
from bids_ecgcn.report.results import (
    ChangeResults,
    OutcomeResults,
    PredictionResults,
    ValidationResults,
)
from bids_ecgcn.store.manifest import add_files

MAX_LISTED = 10  # Connections
# Only commands of plain LaTeX, so that the file needs no package
_LATEX = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        **{letter: f"${letter}$" for letter in "<>|"},
        **{letter: f"{{{letter}}}" for letter in "[]*"},  # Else an argument of the row's end
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "\N{MINUS SIGN}": "$-$",
        "\N{PLUS-MINUS SIGN}": r"$\pm$",
        "\N{GREEK SMALL LETTER CHI}": r"$\chi$",
        "\N{SUPERSCRIPT TWO}": "$^2$",
        "\N{LESS-THAN OR EQUAL TO}": r"$\le$",
        "\N{GREATER-THAN OR EQUAL TO}": r"$\ge$",
        "\N{NBSP}": "~",
        "\u201c": "``",
        "\u201d": "''",
    }
)
_METRICS_IN_WORDS = {
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "mean absolute error",
}


class Captioned(NamedTuple):
    title: str
    note: str
    table: Table


@dataclass(frozen=True)
class Manuscript:
    paragraphs: Sequence[str]
    tables: Sequence[Captioned]

    def files(self) -> dict[str, str]:
        """The content by the file's ending."""
        page = render(
            "manuscript.html", manuscript=self, indent=INDENT, is_right_aligned=is_right_aligned
        )
        return {"html": page, "md": self._markdown(), "tex": self._latex()}

    def _markdown(self) -> str:
        parts = ["# Results", *map(as_markdown, self.paragraphs)]
        for number, (title, note, content) in enumerate(self.tables, 1):
            rows = [
                [as_markdown(column.title) for column in content.columns],
                ["--:" if is_right_aligned(column) else ":--" for column in content.columns],
                *([_markdown_cell(cell) for cell in row] for row in content.rows),
            ]
            lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            parts += [f"**Table {number}.** {as_markdown(title)}", lines, as_markdown(note)]
        return "\n\n".join(parts) + "\n"

    def _latex(self) -> str:
        parts = [r"\section{Results}", *map(_as_latex, self.paragraphs)]
        for title, note, content in self.tables:
            sides = "".join("r" if is_right_aligned(column) else "l" for column in content.columns)
            head = " & ".join(_as_latex(column.title) for column in content.columns)
            lines = [
                r"\begin{table}[htbp]",
                rf"\caption{{{_as_latex(title)} {_as_latex(note)}}}",
                r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
                rf"\begin{{tabular}}{{{sides}}}",
                rf"\hline {head} \\ \hline",
                *(" & ".join(map(_latex_cell, row)) + r" \\" for row in content.rows),
                r"\hline",
                r"\end{tabular}",
                r"\end{table}",
            ]
            parts.append("\n".join(lines))
        return "\n\n".join(parts) + "\n"


def write_manuscript(results: OutcomeResults, further: Sequence[str] = ()) -> None:
    """Write `group/<name>/manuscript.*`. The `further` sentences follow the primary result."""
    tables = [each for each in _tables(results) if len(each.table)]
    parts = [_primary(results), further, _warnings(results)]
    if len(results.optional("correlations")):
        title = f"Correlations with the score of {results.primary}."
        content = correlations.correlations_table(results)
        tables.append(Captioned(title, correlations.note(results), content))
        parts.append([*correlations.sentences(results), f"Table {len(tables)} gives the figures."])
    if isinstance(results, PredictionResults):
        strongest = strongest_table(results)
        if strongest:
            tables.append(strongest)
        on_connections = connection_sentences(results, len(tables) if strongest else None)
        parts += [_compared(results), _supplement(results), on_connections]
    else:
        parts += [_compared(results), _supplement(results)]
    if isinstance(results, ValidationResults) and results.joint:
        parts.insert(0, replication.discovery_in_words(results))
        findings = _findings_table(results)
        if findings:
            tables.append(findings)
        parts.append(_replicated(results, len(tables) if findings else None))
    _write(results, parts, tables)


def write_change_manuscript(results: ChangeResults) -> None:
    """The same for a change without a label."""
    note = f"Values are mean ± SD or n (%). {by_person(results)}"
    tables = [_cohort(results, note)]
    strongest = strongest_table(results)
    if strongest:
        tables.append(strongest)
    sample = ["These data are simulated."] if results.simulated else []
    sample.append(f"The analysis took in {results.sample}, each scanned twice (Table 1).")
    if results.tries:
        sample.append(results.tries.sentence)
    on_connections = connection_sentences(results, len(tables) if strongest else None)
    _write(results, [sample, on_connections, answer.change_cautions(results)], tables)


def _write(
    results: OutcomeResults, parts: Iterable[Iterable[str]], tables: Sequence[Captioned]
) -> None:
    """Each of the `parts` has the sentences of a paragraph."""
    paragraphs = [" ".join(sentences) for sentences in parts]
    texts = Manuscript(list(filter(None, paragraphs)), tables).files()
    add_files(results.folder, {f"manuscript.{end}": text.encode() for end, text in texts.items()})


def is_right_aligned(column: Column) -> bool:
    return column.numeric or column.style == "right"


def connection_sentences(results: PredictionResults, table_number: int | None) -> Iterator[str]:
    """The paragraph on connections. `table_number` is that of the strongest, if it has one."""
    if results.record.confounded_by:
        yield f"No connections are reported, because {connections.confounded(results)}."
        return
    counts = []
    for measure, rows in results.table("edges").groupby("measure", sort=False):
        passed = len(connections.passing(rows))
        family_wise = connections.count_family_wise(rows)
        counts.append(
            f"{count(passed)} of {count(len(rows))} {MEASURE_TITLES[str(measure)]} "
            f"connections ({count(family_wise)} at a family-wise p of 0.05)"
        )
    if counts:
        yield f"At a false discovery rate of 5%, {formats.joined(counts)} {_differed(results)}."
    if table_number:
        yield f"Table {table_number} lists the strongest."
    primary = results.primary
    used = results.optional("relevance", primary)
    if primary in results.record.explainable and len(used):
        rule = "their correlation with its score stood out, and passed a test at an FDR of 5%"
        if results.paper_rule:
            rule = "their relevance stood out, which is no statistical test"
        found = int(used["discriminant"].sum())
        start = f"Of the {count(len(used))} connections that {primary} used"
        if found:
            verb = "was" if found == 1 else "were"
            yield f"{start}, {count(found)} {verb} discriminant ({rule})."
        else:
            yield f"{start}, none was discriminant."


def strongest_table(results: PredictionResults) -> Captioned | None:
    """The strongest connections of the first measure in which any passes."""
    passed = connections.passing(results.table("edges"))
    if passed.empty or results.record.confounded_by:
        return None
    measure = passed["measure"].iloc[0]
    rows = passed[passed["measure"] == measure].sort_values("p", kind="stable")
    rows = connections.strongest(rows, MAX_LISTED)
    rows = formats.with_short_regions(rows)
    ends = [Column("source", "Region"), Column("target", "With region")]
    note = "q is the false discovery rate. Effects that pass a threshold are overestimated."
    signs = connections.signs(results)
    if signs:
        note = f"Above 0: {signs[0][0].lower()}{signs[0][1:]}. {note}"
    if measure == "pearson":
        note = f"Effects are in Fisher's z. {note}"
    else:
        ends = [Column("source", "Predicting region"), Column("target", "Predicted region")]
    if results.record.edges_given:
        note = f"The tests allow for {formats.variables(results.record.edges_given)}. {note}"
    title = f"The {MEASURE_TITLES[measure]} connections that most clearly {_differed(results)}."
    return Captioned(title, note, table(rows, [*ends, *connections.effect_columns(results)]))


def _replicated(results: ValidationResults, table_number: int | None) -> Iterator[str]:
    """The paragraph on the discovery cohort's connections. Its table has that number, if any."""
    if replication.obstacle(results):
        yield replication.obstacle(results)
    elif len(results.optional("replication_summary")):
        yield from replication.sentences(results, "connections")
        if table_number:
            yield f"Table {table_number} lists the findings that were clearest in replication."
        yield from replication.sentences(results, "networks")


def _findings_table(results: ValidationResults) -> Captioned | None:
    findings = replication.findings_table(results, "replication", MAX_LISTED)
    if not findings or replication.obstacle(results):
        return None
    note = "Pearson effects are in Fisher's z. q is the false discovery rate over the findings."
    signs = connections.signs(results)
    if signs:
        note = f"Above 0: {signs[0][0].lower()}{signs[0][1:]}. {note}"
    return Captioned("The discovery cohort's connections in both cohorts.", note, findings)


def _markdown_cell(cell: Cell) -> str:
    text = as_markdown(f"{cell.text} ({cell.below})".lstrip() if cell.below else cell.text)
    return re.sub(f"^{INDENT}", "&emsp;", text)


def _latex_cell(cell: Cell) -> str:
    text = re.sub(f"^{INDENT}", r"\\quad ", _as_latex(cell.text))
    if not cell.below:
        return text
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\({_as_latex(cell.below)})\end{{tabular}}"


def _as_latex(text: str) -> str:
    return text.translate(_LATEX)


def _differed(results: OutcomeResults) -> str:
    return connections.contrast(results, past=True)


def _tested(results: OutcomeResults) -> str:
    return "this cohort, with no retraining" if results.external else f"held-out {results.units}"


def _primary(results: OutcomeResults) -> Iterator[str]:
    """The sample, and the primary model's performance and verdict."""
    primary = results.primary
    if results.simulated:
        yield "These data are simulated."
    size_of = results.record.groups or {}
    sizes = [f"{size_of[name]} {name}" for name in results.groups.values()]
    who = formats.joined(sizes) or f"with {results.outcome} as the outcome"
    start = "The replication cohort had" if results.joint else "The analysis took in"
    yield f"{start} {results.sample} ({who}; Table 1)."
    if results.period:
        yield f"The models were given each person's change in connectivity {results.period}."
    found = answer.estimates(results, primary)
    headline = found[results.metric]
    yield (
        f"In {_tested(results)}, the {results.metric_title} of {primary} was "
        f"{headline.mean} (95% confidence interval {headline.interval}; Table 2)."
    )
    rest = [
        f"{name} {found[key].mean}{results.in_units if key == 'mae' else ''} "
        f"({found[key].interval})"
        for key, name in _METRICS_IN_WORDS.items()
        if key in found
    ]
    yield f"The other metrics were {formats.joined(rest)}."
    yield results.verdict["statement"]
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


def _warnings(results: OutcomeResults) -> Iterator[str]:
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


def _compared(results: OutcomeResults) -> Iterator[str]:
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
        yield f"{lead} was {formats.joined(parts)}."
        if len(results.models) > 2:
            yield "Holm's correction was applied over the models."


def _supplement(results: OutcomeResults) -> Iterator[str]:
    """Subgroups and robustness."""
    rows = results.optional("subgroups")
    clear_gaps = gaps(rows, results.kind)
    yield from clear_gaps
    if not clear_gaps and len(rows) and rows["p_gap"].notna().any():
        by = formats.variables(rows.dropna(subset="p_gap")["column"].unique())
        yield f"Subgroups by {by} showed no clear gap in the {models.tested_for_gaps(results)}."
    if len(results.optional("robustness")):
        yield from filter(None, models.robustness_in_words(results))


def _tables(results: OutcomeResults) -> Iterator[Captioned]:
    primary = results.primary
    tests = "Pearson's r with the outcome, or a one-way ANOVA of it"
    if not results.numeric:
        tests = "Student's t" if len(results.groups) == 2 else "a one-way ANOVA"
        tests += " or Pearson's χ²"
    note = f"Values are mean ± SD or n (%). The test is {tests}; p is not corrected."
    note = f"{note} {by_person(results)}".rstrip()
    both = None
    if isinstance(results, ValidationResults) and len(results.optional("discovery_demographics")):
        both = replication.joint_table_one(results)
    if both:
        note += " Each p is within its cohort."
        yield Captioned("Characteristics of both cohorts.", note, both)
    else:
        yield _cohort(results, note)
    means = "Values are means over folds, with 95% confidence intervals in brackets."
    if results.external:
        means = "The 95% confidence intervals in brackets take the model as fixed."
    if len(results.optional("discovery_metrics")):
        note = (
            "95% confidence intervals are in brackets. In discovery, values are means over "
            "held-out folds. In replication, the models are fixed, with no retraining."
        )
        yield Captioned("Performance in both cohorts.", note, models.both_cohorts_table(results))
    else:
        yield Captioned(f"Performance in {_tested(results)}.", means, _performance(results))
    if len(results.optional("subgroups")):
        note = "95% confidence intervals are in brackets."
        metrics = models.tested_for_gaps(results)
        if metrics:
            note += (
                f" p is the smallest for a gap in {metrics} between a subgroup and the others, "
                "with Bonferroni's correction for all the comparisons."
            )
        yield Captioned(
            f"Performance of {primary} by subgroup.", note, models.subgroup_table(results)
        )
    if len(results.optional("robustness")):
        note = f"{means} A change is from the primary analysis, paired by fold."
        yield Captioned(f"Robustness of {primary}.", note, models.robustness_table(results))


def _cohort(results: OutcomeResults, note: str) -> Captioned:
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


def _performance(results: OutcomeResults) -> Table:
    verdicts = results.table("verdicts").set_index("model")["verdict"]
    rows = results.table("metrics")
    rows = rows.assign(verdict=rows["model"].map(verdicts))
    rows["model"] += rows["inference"].map({"transductive": " (transductive)"}).fillna("")
    return models.wide_table(results, rows, [models.MODEL_COLUMN], [Column("verdict", "Verdict")])
