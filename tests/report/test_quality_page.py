"""Working through the quality page of 871 people, by the keyboard, in a real browser."""

import shutil

import pandas as pd
import pytest

from bids_ecgcn.core.tables import read_table
from bids_ecgcn.group import run_group
from bids_ecgcn.report.group import write_group_page
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.schema import write_result
from tests.report.browser import PROBLEMS
from tests.report.pages import ODD
from tests.studies import Study, brains

PEOPLE = 871
REAL = 12


@pytest.fixture
def out(tmp_path):
    """A real check of 12 people, whose table is then filled up with rows like theirs."""
    out = Study(tmp_path, None).extract(brains(REAL, volumes=70, regions=8)).tree.out
    check(out, no_reports=True)
    real = read_table(out / "group/quality/quality.tsv").sort_values("run")
    rows = real.iloc[[n % REAL for n in range(PEOPLE)]]
    people = pd.Index([f"sub-{n:03}" for n in range(PEOPLE)])
    rows = rows.assign(
        participant_id=people, run=people + "_task-rest", likeness=range(PEOPLE, 0, -1)
    )
    write_result(out / "group/quality", "quality", rows)
    return out


def check(out, **options):
    run_group(out, out, GroupSettings(analysis="quality", nprocs=1, **options))


def current(browser):
    return browser.run("document.querySelector('.run.current').dataset.person")


def marked(browser):
    return browser.run("[...document.querySelectorAll('.marked .mark')].map(p => p.textContent)")


def download(browser, folder):
    where = {"behavior": "allow", "downloadPath": str(folder), "eventsEnabled": True}
    browser.call("Browser.setDownloadBehavior", **where)
    browser.events.clear()
    browser.press("d")
    browser.wait_for("Browser.downloadProgress", state="completed")
    return folder / "exclude.tsv"


def test_marks_survive_a_reload_and_come_back_through_exclude(browser, out, tmp_path):
    page = write_group_page(out, "quality")
    browser.open(page)
    browser.run("scrollTo(0, document.body.scrollHeight)")
    browser.press("1")  # The run is out of sight, so this only shows it.
    assert marked(browser) == []
    browser.press("j", "2", "p")
    browser.call("Input.insertText", text=f"={ODD}")
    browser.press("Enter", "x", *"nod", "Escape", "x", *"nod", "Enter", "4", "k", "u")
    expected = ["Run marked: registration", f"Person marked: ={ODD}", "Run marked: nod"]
    assert marked(browser) == expected and current(browser) == "sub-004"

    seen = set()
    whole = """[...sheet.children].filter(card => {
        const {top, bottom} = card.getBoundingClientRect();
        return top >= controls.getBoundingClientRect().bottom - 1 && bottom <= innerHeight;
    }).map(card => card.dataset.person)"""
    for _ in range(40):
        seen |= set(browser.run(whole))
        if current(browser) == "sub-870":
            break
        browser.press("n")
    assert len(seen) == PEOPLE and browser.seen(*PROBLEMS) == []

    browser.open(page)
    assert marked(browser) == expected and current(browser) == "sub-870"
    browser.run("order.value = 'likeness'; order.dispatchEvent(new Event('change'))")
    browser.press("j")
    assert current(browser) == "sub-869"
    assert browser.requests() == [page.as_uri()]

    check(out, exclude=download(browser, tmp_path / "first"))
    assert read_table(out / "group/quality/exclusions.tsv").fillna("").values.tolist() == [
        ["sub-001", "sub-001_task-rest", "registration"],
        ["sub-002", "", f"={ODD}"],
        ["sub-003", "sub-003_task-rest", "nod"],
    ]
    # On another machine, the page starts from the table that it was given.
    browser.open(shutil.copy(page, tmp_path / "sent.html"), width=360)
    assert browser.run("sheet.children.length") == REAL - 3
    assert browser.run("document.documentElement.scrollWidth <= innerWidth")
    again = download(browser, tmp_path / "second")
    assert again.read_text() == (tmp_path / "first/exclude.tsv").read_text()
