"""A paper's results section, as Word, Markdown and LaTeX take it. Users' words stay text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT, count
from bids_ecgcn.evaluation.wording import gaps, tested_for_gaps
from bids_ecgcn.report import answer, connections, models
from bids_ecgcn.report.answer import Permuted, difference, estimates, motion_left
from bids_ecgcn.report.cohort import by_person, table_one
from bids_ecgcn.report.methods import as_markdown
from bids_ecgcn.report.page import Cell, Column, Table, render, table
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.store.manifest import add_files

INDENT = "    "  # Before the levels of a variable
# With these, the file needs no package.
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

MAX_LISTED = 10
_TITLES = {"pearson": "Pearson", "ec": "effective"}

_IN_WORDS = {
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
        page = render("manuscript.html", manuscript=self, indent=INDENT, is_figure=is_figure)
        return {"html": page, "md": self._markdown(), "tex": self._latex()}

    def _markdown(self) -> str:
        parts = ["# Results", *map(as_markdown, self.paragraphs)]
        for number, (title, note, content) in enumerate(self.tables, 1):
            rows = [
                [as_markdown(column.title) for column in content.columns],
                ["--:" if is_figure(column) else ":--" for column in content.columns],
                *([_markdown_cell(cell) for cell in row] for row in content.rows),
            ]
            lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            parts += [f"**Table {number}.** {as_markdown(title)}", lines, as_markdown(note)]
        return "\n\n".join(parts) + "\n"

    def _latex(self) -> str:
        parts = [r"\section{Results}", *map(_as_latex, self.paragraphs)]
        for title, note, content in self.tables:
            sides = "".join("r" if is_figure(column) else "l" for column in content.columns)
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


def is_figure(column: Column) -> bool:
    return column.numeric or column.style == "right"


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


def sentences(results: WrittenResults, table_number: int | None) -> Iterator[str]:
    resolved = results.resolved
    if resolved["ConfoundedBy"]:
        culprits = formats.variables(resolved["ConfoundedBy"])
        yield f"No connections are reported, because the study is confounded by {culprits}."
        return
    counts = [
        f"{count(len(_passed(rows)))} of {count(len(rows))} {_TITLES[str(measure)]} connections "
        f"({count((rows['p_fwe'] <= SIGNIFICANT).sum())} at a family-wise p of 0.05)"
        for measure, rows in results.table("edges").groupby("measure", sort=False)
    ]
    if counts:
        yield f"At a false discovery rate of 5%, {formats.joined(counts)} {_differed(results)}."
    if table_number:
        yield f"Table {table_number} lists the strongest."
    primary = results.models[0]
    if primary in resolved["Explainable"] and len(used := results.table("relevance", primary)):
        rule = "their correlation with its score stood out, and passed a test at an FDR of 5%"
        if results.settings["discriminant_rule"] == "paper":
            rule = "their relevance stood out, which is no statistical test"
        found = int(used["discriminant"].sum())
        start = f"Of the {count(len(used))} connections that {primary} used"
        yield (
            f"{start}, {count(found)} {'was' if found == 1 else 'were'} discriminant ({rule})."
            if found
            else f"{start}, none was discriminant."
        )


def strongest_table(results: WrittenResults) -> Captioned | None:
    """Of the first measure in which any connection passes."""
    passed = _passed(results.table("edges"))
    if passed.empty or results.resolved["ConfoundedBy"]:
        return None
    measure = passed["measure"].iloc[0]
    rows = passed[passed["measure"] == measure].nsmallest(MAX_LISTED, "p")
    rows = rows.assign(**{end: rows[end].map(formats.region) for end in ("source", "target")})
    ends = [Column("source", "Region"), Column("target", "With region")]
    note = "q is the false discovery rate. Effects that pass a threshold are overestimated."
    if signs := connections.signs(results):
        note = f"Above 0: {signs[0][0].lower()}{signs[0][1:]}. {note}"
    if measure == "pearson":
        note = f"Effects are in Fisher's z. {note}"
    else:
        ends = [Column("source", "Predicting region"), Column("target", "Predicted region")]
    if given := results.resolved["EdgesGiven"]:
        note = f"The tests allow for {formats.variables(given)}. {note}"
    title = f"The {_TITLES[measure]} connections that most clearly {_differed(results)}."
    return Captioned(title, note, table(rows, [*ends, *connections.columns(results)]))


def _passed(edges: pd.DataFrame) -> pd.DataFrame:
    return edges[edges["q"] <= SIGNIFICANT]


def _differed(results: WrittenResults) -> str:
    outcome = results.resolved["LabelColumn"]
    return f"went with {outcome}" if results.numeric else "differed between the groups"


def manuscript_of(results: WrittenResults, further: Sequence[str] = ()) -> Manuscript:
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
        listed = strongest_table(results)
        tables += [listed] if listed else []
        paragraphs.append(" ".join(sentences(results, len(tables) if listed else None)))
    return Manuscript(list(filter(None, paragraphs)), tables)


def write_manuscript(results: WrittenResults, further: Sequence[str] = ()) -> None:
    texts = manuscript_of(results, further).files()
    add_files(results.folder, {f"manuscript.{end}": text.encode() for end, text in texts.items()})


def _tested(results: WrittenResults) -> str:
    return "this cohort, with no retraining" if results.external else f"held-out {results.units}"


def _primary(results: WrittenResults) -> Iterator[str]:
    resolved = results.resolved
    primary = results.models[0]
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


def _warnings(results: WrittenResults) -> Iterator[str]:
    """Those at the top of the page."""
    if far_off := answer.sites_section(results)["far_off"]:
        what = "predictions were" if results.numeric else "decision threshold was"
        yield f"The model's {what} far off {formats.joined(far_off)}."
    if share := motion_left(results):
        yield (
            f"Motion was left in the data: {formats.percent(share)} of the Pearson connections "
            "correlated with mean FD at a false discovery rate of 5%, so the unadjusted "
            f"{results.kind.headline_title} and the connections may partly reflect it."
        )


def _compared(results: WrittenResults) -> Iterator[str]:
    if results.external:
        return
    metric = results.kind.headline
    parts = []
    for row in results.table("comparisons").dropna(subset="ci_low").to_dict("records"):
        found = difference(row, metric)
        p = formats.p_equals(row[f"p_{metric}_holm"])
        parts.append(f"{found.mean} for {row['model']} ({found.interval}; {p})")
    if parts:
        title = results.kind.headline_title
        lead = f"The {title} of {results.models[0]} less that of each other model"
        yield f"{lead} was {formats.joined(parts)}."
        if len(results.models) > 2:
            yield "Holm's correction was applied over the models."


def _supplement(results: WrittenResults) -> Iterator[str]:
    rows = results.optional("subgroups")
    if len(rows) and len(tested := rows.dropna(subset="p_gap")):
        by = formats.variables(tested["column"].unique())
        title = tested_for_gaps(rows, results.kind)
        yield from gaps(rows, results.kind) or [
            f"Subgroups by {by} showed no clear gap in the {title}."
        ]
    if len(results.optional("robustness")):
        yield from filter(None, models.robustness_in_words(results).values())


def _tables(results: WrittenResults) -> Iterator[Captioned]:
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
        table = models.subgroup_table(results)
        yield Captioned(f"Performance of {primary} by subgroup.", note, table)
    if len(results.optional("robustness")):
        note = f"{means} A change is from the primary analysis, paired by fold."
        yield Captioned(f"Robustness of {primary}.", note, models.robustness_table(results))


def _cohort(results: WrittenResults) -> Table:
    """Table 1 without Welch's test, and without what is the same for everyone."""
    rows = results.table("demographics")
    people = results.included
    constant = [name for name in people if people[name].nunique() == 1]
    rows = rows[~rows["variable"].isin(constant)]
    rows = rows.assign(welch_t=float("nan"))
    if len(rows) == 1:  # Nothing is known but the numbers of people
        return table_one(results, rows.assign(variable="People", level=None))
    return table_one(results, rows.iloc[1:])


def _performance(results: WrittenResults) -> Table:
    verdicts = results.table("verdicts").set_index("model")["verdict"]
    rows = results.table("metrics")
    rows = rows.assign(verdict=rows["model"].map(verdicts))
    rows["model"] += rows["inference"].map({"transductive": " (transductive)"}).fillna("")
    return models.by_metric(
        rows, [Column("model", "Model")], results, [Column("verdict", "Verdict")]
    )
