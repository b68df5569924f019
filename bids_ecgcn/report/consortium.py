"""The page of `combine`, drawn from the combined model and its table of cohorts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import read_table
from bids_ecgcn.evaluation.meta_analysis import PLACE
from bids_ecgcn.report.figures.drawing import GUIDE, PAGE, label_rows, styled
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.methods import cited_text
from bids_ecgcn.report.page import Column, render, table
from bids_ecgcn.report.style import CASE, CONTROL
from bids_ecgcn.store.manifest import add_files, remove_others
from bids_ecgcn.store.members import Member
from bids_ecgcn.store.saved_model import SHARING, read_model
from bids_ecgcn.store.schema import text_columns

PAGE_NAME = "index.html"
FDR = 0.05
Z = 1.96
IN_FOREST = 3
MOST_ROWS = 100
TEST_COLUMNS = (
    Column("source", "Between"),
    Column("target", "And"),
    Column("effect", "Effect", formats.effect, "In Fisher's z"),
    Column("se", "SE", lambda se: formats.significant(se, 2)),
    Column("p", "p", formats.p_value),
    Column("q", "q", formats.p_value, "After correction for the false discovery rate"),
    Column("i2", "I²", formats.percent, "The share of the variation that is between cohorts"),
    Column("cohorts", "Cohorts", formats.count),
)


def write_consortium_page(folder: Path) -> Path:
    """Write `index.html` and its figures into the folder that `combine` wrote."""
    model = read_model(folder)
    assert model.findings
    edges = model.findings.edges
    networks = model.findings.networks
    target = model.target
    cohorts = read_table(folder / "cohorts.tsv", text_columns("consortium/cohorts"))
    cohorts["interval"] = list(map(formats.interval, cohorts["ci_low"], cohorts["ci_high"]))
    columns = [
        Column("cohort", "Cohort"),
        *(Column(name, name.title(), formats.count) for name in ("people", "cases", "controls")),
        Column(target.headline, f"Own {target.headline_title}", formats.fixed, below="interval"),
        Column("verdict", "Own verdict", style="status"),
        Column("confounds", "Allowed for"),
    ]
    gallery = Gallery("", model.training.simulated)
    if len(edges):
        with styled():
            gallery.add("forest", forest(edges[:IN_FOREST], model.members))
    found = edges[edges["q"] < FDR]
    facts = {"model": model, "target": target, "tested": len(edges)}
    methods = cited_text("methods/consortium.txt", **facts)
    text = render(
        "consortium.html",
        **facts,
        title=f"A consortium of {len(cohorts)} cohorts",
        simulated=model.training.simulated,
        found=found,
        median_i2=edges["i2"].median(),
        cohorts=table(cohorts, columns),
        edges=table(formats.with_short_regions(edges), TEST_COLUMNS, MOST_ROWS),
        networks=table(networks, TEST_COLUMNS, MOST_ROWS),
        pictures=gallery.pictures,
        methods=methods,
        sharing=SHARING,
    )
    add_files(folder, {PAGE_NAME: text.encode(), **gallery.files})
    remove_others(folder, "figures", gallery.files)
    return folder / PAGE_NAME


def forest(edges: pd.DataFrame, members: Sequence[Member]) -> Figure:
    """A forest plot of each pooled connection: every cohort's effect, and last the pooled one."""
    figure = Figure((PAGE, 1.3 + 0.17 * (len(members) + 1)), layout="constrained")
    panels = figure.subplots(1, len(edges), sharey=True, squeeze=False)[0]
    places = pd.MultiIndex.from_frame(edges[PLACE])
    tests = [member.findings.edges.set_index(PLACE).reindex(places) for member in members]
    own = np.array([each[["effect", "se"]] for each in tests], float)
    for n, (axes, edge) in enumerate(zip(panels, edges.to_dict("records"), strict=True)):
        _forest_panel(axes, own[:, n, 0], own[:, n, 1], edge["effect"], edge["se"])
        ends = (formats.shortened(formats.region(edge[end])) for end in ("source", "target"))
        axes.set_title("\n".join(ends))
        figures = f"q{formats.p_equals(edge['q'])[1:]}, I² = {formats.percent(edge['i2'])}"
        axes.set_xlabel(f"Effect (Fisher's z)\n{figures}")
        label_rows(axes, [*(member.name for member in members), "Pooled"])
    return figure


def _forest_panel(axes: Axes, effects: Array, errors: Array, pooled: float, error: float) -> None:
    rows = np.arange(len(effects))
    axes.axvline(0, **GUIDE)
    axes.hlines(rows, effects - Z * errors, effects + Z * errors, CONTROL, linewidth=0.9)
    axes.scatter(effects, rows, 6 + 24 * (np.nanmin(errors) / errors) ** 2, CONTROL, marker="s")
    corners = pooled + Z * error * np.array([-1, 0, 1, 0])
    axes.fill(corners, len(rows) + np.array([0, 0.3, 0, -0.3]), color=CASE)
    axes.xaxis.set_major_locator(MaxNLocator(4))
