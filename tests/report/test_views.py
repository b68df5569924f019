"""Each kind of page in a real browser: on a desk, on a phone and on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.report.figures.performance import even_bins
from tests.cohorts import SOURCE, TARGET, people, planted, write_parcellated
from tests.report.browser import PROBLEMS
from tests.report.pages import Page, result

QUICK = ("--folds", 3, "--repeats", 1, "--models", "ecgcn-plus")
PAPER = 703  # Pixels between the margins of A4
VIEWS = {
    "out/group_main.html": ["Permutation test", "Robustness", "Subgroups"],
    "out/group_classes.html": ["low, middle and high", "Each group against the rest"],
    "out/group_external.html": ["Testing a saved model", "Beside the training cohort"],
    "out/sub-046.html": ["The run was excluded.", "--min-seconds"],
    "out/sub-047.html": ["The run failed.", "nothing to show"],
    "scored/sub-045.html": ["The saved model's score", "this person's dose is"],
}
STICKING_OUT = """[...document.querySelectorAll("main :is(table, img, p, pre)")]
    .filter(each => each.getBoundingClientRect().right > innerWidth + 1)
    .map(each => each.id || each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def views(tmp_path_factory, cli):
    """One connection grows with `dose`. The last run is damaged, and the one before too short."""
    root, rng = tmp_path_factory.mktemp("views"), np.random.default_rng(0)
    series = list(planted(48, effect=0)[0])
    table = people(48).assign(dose=rng.permutation(48) / 40, site=[*"abc"] * 16)
    for each, dose in zip(series, table["dose"], strict=True):
        each[:, TARGET] += dose * each[:, SOURCE]
    table["stage"] = np.array(["low", "middle", "high"])[(table["dose"] // 0.4).astype(int)]
    series[46] = series[46][:10]
    write_parcellated(root / "in", series, table)
    damaged = next((root / "in").glob("sub-047/**/*timeseries.tsv"))
    damaged.write_text(damaged.read_text() + "1\tnot a number\n")

    def run(out, level, *options):
        return cli(root / "in", root / out, level, "--nprocs", 1, *options)

    assert run("out", "participant") != 0
    number = ("--outcome", "dose", "--include", "site != c", "--permutations", 30, "--robustness")
    assert run("out", "group", *number, *QUICK) == 0
    classes = ("--label-column", "stage", "--classes", "low", "middle", "high")
    assert run("out", "group", "--name", "classes", *classes, *QUICK) == 0
    model = ("--model", root / "out/group/main/model")
    assert run("out", "group", "--name", "external", "--include", "site == c", *model) == 0
    assert run("scored", "participant", "--participant-label", "045", *model) == 0
    return root


def check(browser, path, phrases):
    for width in (1280, 360):
        browser.open(path, width)
        assert browser.run("document.documentElement.scrollWidth <= innerWidth")
        assert browser.run("[...document.images].every(each => each.naturalWidth)")
        assert browser.seen(*PROBLEMS) == []
    browser.open(path, PAPER)
    browser.run("dispatchEvent(new Event('beforeprint'))")
    browser.call("Emulation.setEmulatedMedia", media="print")
    text, clipped = browser.run("document.body.innerText"), browser.run(STICKING_OUT)
    browser.call("Emulation.setEmulatedMedia", media="")
    assert clipped == []
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize("page", VIEWS)
@pytest.mark.slow
def test_a_view_fits_and_says_what_it_is(browser, views, page):
    check(browser, views / page, VIEWS[page])


@pytest.mark.slow
def test_connections_and_suspect_scans_fit_too(browser, demo, identified):
    check(browser, demo / "group_main.html", ["the connections that differ between the groups"])
    check(browser, identified / "group_main.html", ["sub-0_ses-2", "Looks like"])


@pytest.mark.slow
def test_links_lead_on_and_to_the_group_page_and_back(browser, views):
    browser.open(views / "out/sub-046.html")
    browser.go("document.querySelector('[rel=next]').click()")
    assert browser.run("document.title").startswith("sub-047")
    browser.go("document.querySelector('.links [href=\"group_main.html\"]').click()")
    browser.type("047")
    browser.go("quality.querySelector('tr:not([hidden]) a').click()")
    browser.go("document.querySelector('[rel=prev]').click()")
    assert browser.run("document.title").startswith("sub-046")


@pytest.mark.slow
def test_the_permutation_test_is_counted_alike_in_the_answer_its_figure_and_the_manuscript(views):
    observed, *reruns = result(views / "out", "permutations")["r"]
    as_good = sum(each >= observed for each in reruns) or "none"
    said = f"With dose shuffled within each site, {as_good} of 30 reruns did as well"
    page = Page(views / "out/group_main.html")
    assert said in page.text("answer") and said in page.text("models")
    assert f"Their median r is {np.median(reruns):z.2f}".replace("-", "\u2212") in page.text()
    assert said in (views / "out/group/main/manuscript.md").read_text(encoding="utf-8")


@given(st.integers(2, 300))
def test_a_histogram_of_steps_has_no_false_gaps_and_loses_no_value(steps):
    values = np.arange(steps + 1) / steps
    counts, _ = np.histogram(values, even_bins(values))
    assert counts.sum() == len(values)
    assert np.ptp(counts[:-1]) == 0 and counts[0] > 0
