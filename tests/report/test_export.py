"""The files of a figure."""

import io
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bids_ecgcn.report.figures import cohort
from bids_ecgcn.report.figures.drawing import canvas, styled
from bids_ecgcn.report.figures.gallery import export
from bids_ecgcn.report.group import write_group_page


def labelled(text):
    with styled():
        figure, axes = canvas()
        axes.plot([0, 1], [1, -1], color="#d55e00")
        axes.set_xlabel(text)
    return figure


def test_the_png_is_opaque_and_a_column_wide_at_300_dpi():
    ours = Image.open(io.BytesIO(export(labelled("Score"))["png"]))
    pixels = np.asarray(ours.convert("RGBA"))
    assert ours.size == (1050, 840) and (pixels[..., 3] == 255).all()
    assert (pixels[..., :3] == (0xD5, 0x5E, 0)).all(axis=2).sum() > 1000
    assert ours.info["dpi"] == pytest.approx((300, 300), abs=0.01)


@pytest.mark.parametrize("label", ["Score", "\u0160\u010dor\u00e9"])
def test_the_pdf_embeds_truetype(label):
    pdf = export(labelled(label))["pdf"]
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_every_figure_that_was_drawn_is_on_the_page(demo):
    drawn = {path.name for path in demo.glob("group/main/figures/*.svg")}
    page = (demo / "group_main.html").read_text(encoding="utf-8")
    assert len(drawn) > 5 and [name for name in drawn if f"figures/{quote(name)}" not in page] == []


def test_the_same_results_give_the_same_files(demo, moved):
    write_group_page(moved, "main")
    for path in demo.glob("group/main/figures/*"):
        assert (moved / path.relative_to(demo)).read_bytes() == path.read_bytes(), path.name


def test_a_large_graph_is_laid_out_by_its_links_and_stays_a_small_file():
    rng, people = np.random.default_rng(0), 4000
    side = np.arange(people) % 2
    ends = np.repeat(np.arange(people), 3)
    links = np.column_stack([ends, 2 * rng.integers(people // 2, size=len(ends)) + side[ends]])
    places = cohort.force_layout(people, links)
    one, other = places[side == 0], places[side == 1]
    assert np.linalg.norm(one.mean(axis=0) - other.mean(axis=0)) > 2 * one.std(axis=0).max()
    with styled():
        figure = cohort.population_graph(pd.DataFrame({"truth": side}), links, {1: "a", 0: "b"}, "")
    assert export(figure)["svg"].count(b"<use") < 10
