"""The manual builds without a warning, and its pages need no network."""

import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import bids_ecgcn
from tests.report.conftest import browser  # noqa: F401

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", DOCS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tmp_path


@pytest.mark.parametrize(
    ("words", "page"),
    [
        ("symptom score", "targets.html"),
        ("adjust for age", "targets.html"),
        ("exclude a subject", "quality.html"),
        ("singularity", "containers.html"),
    ],
)
@pytest.mark.slow
def test_the_search_finds_and_quotes(site, browser, words, page):  # noqa: F811
    browser.open(site / "search.html")
    browser.go(f"location.search = '?q={words}'")
    quoted = browser.run("""new Promise(done => setInterval(() => {
        if (/finished|did not/.test(document.querySelector(".search-summary")?.textContent))
            setTimeout(() => done([...document.querySelectorAll("ul.search li:has(p.context) > a")]
                .map(link => link.getAttribute("href").split("#")[0])), 100);
    }, 50))""")
    assert page in quoted[:4]


@pytest.mark.slow
def test_the_site_is_whole(site):
    pages = {
        path.stem: BeautifulSoup(path.read_bytes(), "html.parser") for path in site.glob("*.html")
    }
    for name, page in pages.items():
        for tag in page.select("[src], link[rel=stylesheet]"):
            address = tag.get("src") or tag["href"]
            assert (site / address.partition("?")[0]).is_file(), f"{name} loads {address}"

    described = {tag["id"] for tag in pages["api"].select("dt[id]")}
    names = {*bids_ecgcn.__all__, "plotting.plot_brain"} - {"plotting"}
    assert {f"bids_ecgcn.{name}" for name in names} <= described
    assert "p_fwe" in pages["columns"].select_one("#edges").text
