"""The manual builds without a warning, and its pages need no network."""

import subprocess
import sys
from pathlib import Path

from bs4 import BeautifulSoup

import bids_ecgcn

DOCS = Path(__file__).parents[2] / "docs"


def test_the_site_builds_and_is_whole(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", DOCS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    pages = {
        path.stem: BeautifulSoup(path.read_bytes(), "html.parser")
        for path in tmp_path.glob("*.html")
    }
    for name, page in pages.items():
        for tag in page.select("[src], link[rel=stylesheet]"):
            address = tag.get("src") or tag["href"]
            assert (tmp_path / address.partition("?")[0]).is_file(), f"{name} loads {address}"

    described = {tag["id"] for tag in pages["api"].select("dt[id]")}
    names = {*bids_ecgcn.__all__, "plotting.plot_brain"} - {"plotting"}
    assert {f"bids_ecgcn.{name}" for name in names} <= described
    assert "p_fwe" in pages["columns"].select_one("#edges").text
