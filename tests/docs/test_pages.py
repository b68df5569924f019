import re
import shlex
from pathlib import Path

import pytest

from bids_ecgcn.cli.app import app
from bids_ecgcn.cli.manual import options_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == options_page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_guides_commands_are_ones_that_the_app_takes():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"^bids-ecgcn (\S+ \S+ (?:participant|group)\b.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        app.make_context("bids-ecgcn", shlex.split(command, comments=True))
