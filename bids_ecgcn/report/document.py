"""A manuscript as HTML for Word, as Markdown and as LaTeX. Users' words are escaped in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bids_ecgcn.report.cohort import INDENT
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.methods import as_markdown
from bids_ecgcn.report.page import Cell, Column, Table, data_uri, render

SUPPLEMENT = "Supplementary material"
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
_LATEX_START = r"""% Load graphicx to see the figures. Without it, their files are named.
\providecommand{\includegraphics}[2][]{\fbox{\texttt{\detokenize{#2}}}}
\providecommand{\resizebox}[3]{#3}
\providecommand{\fitted}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}"""


class Captioned(NamedTuple):
    """A table, or else the gallery's figure of that name."""

    title: str
    note: str
    table: Table | None = None
    figure: str = ""

    @property
    def kind(self) -> str:
        return "Figure" if self.table is None else "Table"


@dataclass(frozen=True)
class Manuscript:
    """Tables and figures are numbered in the order in which the text cites them."""

    gallery: Gallery
    paragraphs: list[str] = field(default_factory=list)
    main: dict[str, Captioned] = field(default_factory=dict)  # By label, such as "Table 1"
    supplement: dict[str, Captioned] = field(default_factory=dict)

    def add_paragraph(self, sentences: Iterable[str]) -> None:
        text = " ".join(filter(None, sentences))
        if text:
            self.paragraphs.append(text)

    def cite(self, item: Captioned | None, supplementary: bool = False) -> str:
        """Add a table or a figure, and give its label. That is empty if there is nothing to add."""
        if item is None or not (item.table or item.figure):
            return ""
        items = self.supplement if supplementary else self.main
        number = 1 + sum(each.kind == item.kind for each in items.values())
        label = f"{item.kind} {'S' if supplementary else ''}{number}"
        items[label] = item
        return label

    def cite_figure(self, name: str, supplementary: bool = False) -> str:
        """As `cite`, for a figure that may not have been drawn."""
        picture = self.gallery.pictures.get(name)
        if picture is None or picture.legend is None:
            return ""
        title, text = picture.legend
        return self.cite(Captioned(f"{title}.", text, figure=name), supplementary)

    def files(self) -> dict[str, str]:
        """The content by the file's ending."""
        return {"html": self._html(), "md": self._markdown(), "tex": self._latex()}

    def _parts(self) -> list[tuple[str, list[tuple[str, Captioned]]]]:
        """Each heading after the text, with its tables and then its figures."""
        parts = {"": self.main, SUPPLEMENT: self.supplement}
        return [
            (heading, sorted(items.items(), key=lambda each: each[1].table is None))
            for heading, items in parts.items()
            if items
        ]

    def _html(self) -> str:
        return render(
            "manuscript.html",
            paragraphs=self.paragraphs,
            parts=self._parts(),
            pictures=self.gallery.pictures,
            png=lambda name: data_uri(self.gallery.files[f"figures/{name}.png"], "png"),
            indent=INDENT,
            is_right_aligned=is_right_aligned,
        )

    def _markdown(self) -> str:
        blocks = ["# Results", *map(as_markdown, self.paragraphs)]
        for heading, items in self._parts():
            blocks += [f"# {heading}"] if heading else []
            for label, item in items:
                title = f"**{label}.** {as_markdown(item.title)}"
                note = as_markdown(item.note)
                if item.table is None:
                    blocks += [f"![{label}](figures/{item.figure}.png)", f"{title} {note}"]
                else:
                    blocks += [title, _markdown_table(item.table), note]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _latex(self) -> str:
        blocks = [_LATEX_START, r"\section{Results}", *map(_as_latex, self.paragraphs)]
        for heading, items in self._parts():
            blocks += [rf"\clearpage\section*{{{heading}}}"] if heading else []
            blocks += [_latex_float(label, item) for label, item in items]
        return "\n\n".join(blocks) + "\n"


def is_right_aligned(column: Column) -> bool:
    return column.numeric or column.style == "right"


def _markdown_table(content: Table) -> str:
    rows = [
        [as_markdown(column.title) for column in content.columns],
        ["--:" if is_right_aligned(column) else ":--" for column in content.columns],
        *([_markdown_cell(cell) for cell in row] for row in content.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _markdown_cell(cell: Cell) -> str:
    text = as_markdown(f"{cell.text} ({cell.below})".lstrip() if cell.below else cell.text)
    return re.sub(f"^{INDENT}", "&emsp;", text)


def _latex_float(label: str, item: Captioned) -> str:
    kind, number = label.split()
    kind = kind.lower()
    caption = rf"\caption{{{_as_latex(item.title)} {_as_latex(item.note)}}}"
    if item.table is None:
        body = [rf"\fitted{{\includegraphics{{figures/{item.figure}.pdf}}}}", caption]
    else:
        body = [caption, _latex_table(item.table)]
    start = rf"\begin{{{kind}}}[htbp]\centering\renewcommand{{\the{kind}}}{{{number}}}"
    return "\n".join([start, *body, rf"\end{{{kind}}}"])


def _latex_table(content: Table) -> str:
    sides = "".join("r" if is_right_aligned(column) else "l" for column in content.columns)
    head = " & ".join(_as_latex(column.title) for column in content.columns)
    lines = [
        r"\smallskip\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\fitted{{\begin{{tabular}}{{{sides}}}",
        rf"\hline {head} \\ \hline",
        *(" & ".join(map(_latex_cell, row)) + r" \\" for row in content.rows),
        r"\hline",
        r"\end{tabular}}",
    ]
    return "\n".join(lines)


def _latex_cell(cell: Cell) -> str:
    text = _as_latex(f"{cell.text} ({cell.below})".lstrip() if cell.below else cell.text)
    return re.sub(f"^{INDENT}", r"\\quad ", text)


def _as_latex(text: str) -> str:
    return text.translate(_LATEX)
