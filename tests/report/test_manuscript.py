"""The results to paste, and the figures' other formats."""

import re

import pytest
from PIL import Image

from bids_ecgcn.report.manuscript import Captioned, Manuscript
from bids_ecgcn.report.page import Cell, Column, Table
from tests.report.pages import ODD, Page, result


def test_the_tables_and_text_hold_what_was_written(demo):
    folder = demo / "group/main"
    page, auc = Page(folder / "manuscript.html"), result(demo, "verdicts").iloc[0]
    ages = result(demo, "cohort").query("truth == 1")["age"]
    age = f"{ages.mean():.1f} ± {ages.std():.1f}"
    assert page.rows("table-1")[0]["patient (n = 10)"] == age
    first = page.rows("table-2")[0]
    assert first["Model"] == "ecgcn (transductive)" and first["Verdict"] == auc["verdict"]
    assert first["AUC"] == f"{auc['auc']:.2f} ({auc['ci_low']:.2f} to {auc['ci_high']:.2f})"
    markdown, latex = ((folder / f"manuscript.{end}").read_text() for end in ("md", "tex"))
    assert f"| Age | {age} |" in markdown and f"| {first['AUC']} |" in markdown
    assert age.replace("±", r"$\pm$") in latex and latex.isascii()
    for text in (page.source, markdown, latex):
        assert "These data are simulated." in text and "is transductive" in text


def test_a_users_words_stay_text(odd):
    page = Page(odd / "group/main/manuscript.html")
    assert page.find("odd") is None and page.rows("table-1")[-1]["Variable"] == ODD


def test_markdown_and_latex_take_no_label_for_markup():
    label = r"[a|b] \input{x} 5% & <i>_"
    table = Table([Column("a", label), Column("b", "b")], [[Cell(label, "", "", "")] * 2], 1)
    files = Manuscript([label], [Captioned(label, label, table)]).files()
    rows = [line for line in files["md"].splitlines() if line.startswith("|")]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [3, 3, 3]
    assert not re.search(r"(?<!\\)[<\[]", files["md"])
    assert not re.search(r"\\input|(?<!\\)[%_]", files["tex"])
    assert len(re.findall(r"(?<!\\)&", files["tex"])) == 2


def test_every_figure_is_also_a_pdf_and_a_png_of_its_size(demo):
    figures = list(demo.glob("group/main/figures/*.svg"))
    assert figures
    for path in figures:
        points = float(re.search(r'width="([\d.]+)pt"', path.read_text())[1])
        pdf = path.with_suffix(".pdf").read_bytes()
        assert float(re.search(rb"MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(points)
        assert b"CreationDate" not in pdf  # The same results give the same file
        with Image.open(path.with_suffix(".png")) as picture:
            assert picture.width == pytest.approx(points * 300 / 72, abs=1)
