"""The worked examples print what their pages show."""

import re

import pytest

from docs.examples import DOCS, PAGES, pictures, rerun

DECIMAL = re.compile(r"-?\d+\.\d*(?:e[+-]\d+)?")


def assert_same_output(shown, printed):
    """Words and counts agree exactly. On another CPU, a near tie can move an AUC by a step."""
    assert DECIMAL.sub(" # ", printed).split() == DECIMAL.sub(" # ", shown).split()
    numbers = [[float(each) for each in DECIMAL.findall(text)] for text in (shown, printed)]
    assert numbers[1] == pytest.approx(numbers[0], rel=0.005, abs=0.011)


@pytest.mark.slow
def test_the_examples_print_and_draw_what_the_pages_show(tmp_path, monkeypatch):
    """If a change to the app fails this, run `make examples` and read the pages again."""
    monkeypatch.chdir(tmp_path)
    names, drawn = {}, {}
    for page in PAGES:
        shown = page.read_text("utf-8")
        assert_same_output(shown, rerun(shown, names))
        drawn |= {picture: result.is_file() for picture, result in pictures(shown)}
    of_a_benchmark = {DOCS / "images/identification.png"}
    assert drawn == dict.fromkeys(set(DOCS.glob("images/*")) - of_a_benchmark, True)


def test_the_example_of_a_trial_prints_what_its_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = (DOCS / "trials.md").read_text("utf-8")
    assert_same_output(shown, rerun(shown, {}))


@pytest.mark.parametrize(
    "stale",
    [
        "```console\n$ echo AUC 0.75\nAUC 0.70\n```",
        "```console\n$ echo not shown\nshown\n```",
        "```console\n$ echo 41 people\n40 people\n```",
        "```python\nprint(0.75)\n```\n\n```text\n0.70\n```",
        "```python\nprint(0.75)\n```",
    ],
)
def test_stale_output_is_noticed(stale):
    fresh = rerun(stale, {})
    with pytest.raises(AssertionError):
        assert_same_output(stale, fresh)
    assert_same_output(fresh, fresh.replace("0.75\n```", "0.751\n```"))
