"""Paragraphs and tables as Word, Markdown and LaTeX take them. Users' words stay text in each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bids_ecgcn.report.methods import as_markdown
from bids_ecgcn.report.page import render
from bids_ecgcn.report.tables import Cell, Column, Table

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
        for number, (title, note, table) in enumerate(self.tables, 1):
            rows = [
                [as_markdown(column.title) for column in table.columns],
                ["--:" if is_figure(column) else ":--" for column in table.columns],
                *([_markdown_cell(cell) for cell in row] for row in table.rows),
            ]
            lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            parts += [f"**Table {number}.** {as_markdown(title)}", lines, as_markdown(note)]
        return "\n\n".join(parts) + "\n"

    def _latex(self) -> str:
        parts = [r"\section{Results}", *map(_as_latex, self.paragraphs)]
        for title, note, table in self.tables:
            sides = "".join("r" if is_figure(column) else "l" for column in table.columns)
            head = " & ".join(_as_latex(column.title) for column in table.columns)
            lines = [
                r"\begin{table}[htbp]",
                rf"\caption{{{_as_latex(title)} {_as_latex(note)}}}",
                r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
                rf"\begin{{tabular}}{{{sides}}}",
                rf"\hline {head} \\ \hline",
                *(" & ".join(map(_latex_cell, row)) + r" \\" for row in table.rows),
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
