"""The pages in a real browser."""

import shutil

import pytest

from bids_ecgcn.report.group import write_group_page
from bids_ecgcn.report.methods import methods_of
from bids_ecgcn.report.results import read_results
from tests.report.browser import PROBLEMS
from tests.report.pages import result, rewrite


@pytest.mark.parametrize("page", ["group_main.html", "sub-*1.html"])
@pytest.mark.parametrize("study", ["demo", "odd", "identified"])
@pytest.mark.slow
def test_a_page_works_alone_and_fits_the_screen(browser, request, tmp_path, study, page):
    path = tmp_path / "alone.html"
    shutil.copy(min(request.getfixturevalue(study).glob(page)), path)
    for width in (1280, 360):
        browser.open(path, width)
        browser.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert browser.run("document.documentElement.scrollWidth <= innerWidth")
        assert browser.run("[...document.images].filter(each => each.naturalWidth).length") >= 3
        assert browser.run("[...document.images].every(each => each.naturalWidth)")
        assert browser.run("document.querySelectorAll('nav a.here').length") == 1
        assert browser.seen(*PROBLEMS) == []
        assert browser.requests() == [path.as_uri()]


def test_the_checks_above_notice_an_error_and_a_request(browser, tmp_path):
    (path := tmp_path / "bad.html").write_text("<img src=other.png><script>nothing()</script>")
    browser.open(path)
    assert browser.seen("Runtime.exceptionThrown")
    assert (tmp_path / "other.png").as_uri() in browser.requests()


def test_a_table_sorts_both_ways_with_missing_values_last_and_filters(browser, demo):
    browser.open(demo / "group_main.html")
    *known, missing = browser.column("Mean FD (mm)")
    ascending = sorted(known, key=float)
    assert missing == "n/a" and known != ascending
    assert browser.column("Mean FD (mm)", click=True) == [*ascending, missing]
    assert browser.column("Mean FD (mm)", click=True) == [*ascending[::-1], missing]
    assert browser.column("Group", click=True) == ["control"] * 10 + ["patient"] * 11
    assert browser.type("SUB-07").startswith("1 of 21 rows match")
    assert browser.column("Participant") == ["sub-07"]


def test_the_filter_takes_several_words_and_a_typed_minus_and_intervals_sort(browser, moved):
    cohort = result(moved, "cohort")
    rewrite(moved, "cohort", cohort.assign(mean_fd=[-0.019, *[0.019] * 20]))
    lows = [-0.1, -0.3, 0.2]
    rows = result(moved, "comparisons").iloc[[0, 0, 0]].assign(ci_low=lows, ci_high=0.5)
    rewrite(moved, "comparisons", rows.assign(model=["tangent+ridge", "b", "c"]))
    browser.open(write_group_page(moved, "main"))
    browser.column("95% interval", click=True, table="comparisons")
    assert browser.column("Compared with", table="comparisons") == ["b", "tangent+ridge", "c"]
    browser.type("-0.019")
    assert browser.column("Participant") == ["sub-01"]
    site = cohort["site"].iloc[0]
    wanted = cohort.query("site == @site and label == 'patient'")["participant_id"].tolist()
    assert browser.type(f"patient  {site}").startswith(f"{len(wanted)} of 21 rows")
    assert browser.column("Participant") == wanted and 0 < len(wanted) < 10


def test_back_keeps_the_sort_and_the_filter(browser, demo):
    browser.open(demo / "group_main.html")
    browser.type("control")
    browser.column("Score", click=True)
    before = browser.column("Score", click=True), browser.column("Participant")
    browser.run("""new Promise(done => {
        addEventListener("hashchange", () => done());
        location.hash = "cohort";
    })""")
    browser.go("quality.querySelector('tr:not([hidden]) a').click()")
    browser.go("history.back()")
    assert (browser.column("Score"), browser.column("Participant")) == before
    assert len(before[0]) == 10
    assert browser.run("quality.closest('.table').querySelector('input').value") == "control"
    assert browser.run("document.activeElement.closest('tr.opened a').text") == before[1][0]


def test_the_filter_takes_values_before_notes(browser, moved):
    cohort = result(moved, "cohort")
    site = cohort["site"].iloc[0]
    rewrite(moved, "cohort", cohort.assign(reason=f"like a patient of {site}"))
    browser.open(write_group_page(moved, "main"))
    browser.type(f"{site} patient")
    wanted = cohort.query("site == @site and label == 'patient'")["participant_id"].tolist()
    assert browser.column("Participant") == wanted
    assert browser.type("like").startswith("21 of 21")


def test_a_page_sent_alone_gives_its_figures_text_and_commands(browser, demo, tmp_path):
    browser.open(shutil.copy(demo / "group_main.html", tmp_path / "alone.html"))
    where = {"behavior": "allow", "downloadPath": str(tmp_path), "eventsEnabled": True}
    browser.call("Browser.setDownloadBehavior", **where)
    browser.run("document.querySelector('#answer a.file').click()")
    browser.wait_for("Browser.downloadProgress", state="completed")
    figure = demo / "group/main/figures/models.svg"
    assert (tmp_path / "models.svg").read_bytes() == figure.read_bytes()

    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    browser.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    methods, copied = methods_of(read_results(demo, "main")), []
    for place in range(3):
        browser.run(f"document.querySelectorAll('.copy')[{place}].click()")
        copied.append(browser.run("navigator.clipboard.readText()"))
    assert copied[1:] == methods.commands
    assert (
        copied[0].split()
        == " ".join([*methods.paragraphs, "References", *methods.references]).split()
    )


def test_print_unfolds_results_and_cuts_long_tables_for_as_long_as_it_lasts(browser, demo):
    browser.open(demo / "group_main.html")
    browser.run("dispatchEvent(new Event('beforeprint'))")
    browser.call("Emulation.setEmulatedMedia", media="print")
    text, rows = browser.run("document.body.innerText"), browser.column("Participant")
    # Headings that stick are blank where they repeat.
    sticks = browser.run("getComputedStyle(quality.querySelector('th')).position == 'sticky'")
    browser.call("Emulation.setEmulatedMedia", media="")
    browser.run("dispatchEvent(new Event('afterprint'))")
    assert "ms per epoch" in text and "the first 8 of 21 rows" in text
    assert len(rows) == 8 and not sticks
    text = browser.run("document.body.innerText")
    assert "ms per epoch" not in text and "Cut for print" not in text
    assert len(browser.column("Participant")) == 21


def test_pointing_at_a_matrix_names_its_row_and_column(browser, odd):
    browser.open(odd / "sub-01.html")
    title = browser.run("""{
        const plot = document.querySelector(".square"), box = plot.getBoundingClientRect();
        const at = {clientX: box.x + box.width * 3.5 / 8, clientY: box.y + box.height * 1.5 / 8};
        plot.dispatchEvent(new PointerEvent("pointermove", at));
        plot.title;
    }""")
    assert title == "row 007\ncolumn </script>"
