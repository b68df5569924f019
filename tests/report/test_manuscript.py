"""The results to paste, and the figures' other formats."""

import re
import shutil
import subprocess

import pytest
from PIL import Image

from bids_ecgcn.report.document import Captioned, Manuscript
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.group import write_group_page
from bids_ecgcn.report.page import Cell, Column, Table
from tests.report.pages import ODD, Page, amend_settings, result


def test_the_tables_and_text_hold_what_was_written(demo):
    folder = demo / "group/main"
    page, auc = Page(folder / "manuscript.html"), result(demo, "verdicts").iloc[0]
    ages = result(demo, "cohort").query("truth == 1")["age"]
    age = f"{ages.mean():.1f} ± {ages.std():.1f}"
    assert page.rows("table-1")[0]["patient (n = 10)"] == age
    first = page.rows("table-2")[0]
    assert first["Model"] == "ecgcn (transductive)" and first["Significant"] == "Yes"
    assert first["AUC"] == f"{auc['auc']:.2f} ({auc['ci_low']:.2f} to {auc['ci_high']:.2f})"
    markdown, latex = ((folder / f"manuscript.{end}").read_text() for end in ("md", "tex"))
    assert f"| Age (years) | {age} |" in markdown and f"| {first['AUC']} |" in markdown
    assert age.replace("±", r"$\pm$") in latex and latex.isascii()
    for text in (page.source, markdown, latex):
        assert "These data are simulated." in text and "is transductive" in text


def test_every_figure_and_table_is_cited_in_order_in_a_journals_words(demo):
    markdown = (demo / "group/main/manuscript.md").read_text()
    text = markdown.partition("**Table 1.**")[0]
    label = r"(?:Table|Figure) S?\d+"
    cited = list(dict.fromkeys(re.findall(label, text)))
    assert set(cited) == set(re.findall(rf"\*\*({label})\.\*\* \w", markdown))
    for start in ("Table ", "Table S", "Figure ", "Figure S"):
        numbers = [each.removeprefix(start) for each in cited]
        numbers = [int(each) for each in numbers if each.isdigit()]
        assert numbers and numbers == list(range(1, len(numbers) + 1))
    files = re.findall(r"\]\((figures/\w+\.png)\)", markdown)
    assert "figures/flow.png" in files and all((demo / "group/main" / f).is_file() for f in files)
    assert "of networks" in text and "network-based statistic" in text
    assert "shown" not in markdown and "took in" not in markdown


def test_the_papers_rule_gives_its_table_5(demo, tmp_path):
    out = shutil.copytree(demo, tmp_path / "out")
    amend_settings(out, Group={"discriminant_rule": "paper"})
    write_group_page(out, "main")
    page = Page(out / "group/main/manuscript.html")
    found = result(demo, "relevance").query("model == 'ecgcn' and discriminant")
    index = result(demo, "regions").set_index("name")["index"]
    rows = page.rows("table-4")
    assert [row["Relevance score"] for row in rows] == [f"{r:.3f}" for r in found["relevance"]]
    assert rows[0]["Index"] == str(index[found["target"].iloc[0]]) and rows[0]["LASSO coefficient"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("packages", ["", r"\usepackage{graphicx}"])
def test_the_latex_compiles(demo, tmp_path, packages):
    body = r"\begin{document}\input{manuscript}\end{document}"
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}{packages}{body}")
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", tmp_path / "paper"]
    done = subprocess.run(command, cwd=demo / "group/main", capture_output=True, text=True)
    assert done.returncode == 0 and "Float too large" not in done.stdout, done.stdout


def test_a_users_words_stay_text(odd):
    page = Page(odd / "group/main/manuscript.html")
    assert page.find("odd") is None and page.rows("table-1")[-1]["Variable"] == ODD


def test_markdown_and_latex_take_no_label_for_markup():
    label = r"[a|b] \input{x} 5% & <i>_"
    table = Table([Column("a", label), Column("b", "b")], [[Cell(label, "", "", "")] * 2], 1)
    files = Manuscript(
        Gallery("", False), [label], {"Table 1": Captioned(label, label, table)}
    ).files()
    rows = [line for line in files["md"].splitlines() if line.startswith("|")]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [3, 3, 3]
    assert not re.search(r"(?<!\\)[<\[]", files["md"])
    assert not re.search(r"\\input|(?<!\\)[%_]", files["tex"].partition("Results")[2])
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
