"""The connections and pairs of networks that go with the outcome, whatever the models did."""

from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.report import links
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.connections import Key, networks
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.formats import SIGNIFICANT
from bids_ecgcn.report.layout import Layout
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.supplement import extremes_in_words
from bids_ecgcn.report.tables import Column, table

MAX_LISTED, MAX_NETWORKS = 100, 30
_TITLES = {"pearson": "Pearson correlation", "ec": "Effective connectivity"}


def section(results: Results, gallery: Gallery) -> dict[str, Any]:
    """An entry for each measure that could be tested."""
    culprits = results.resolved["ConfoundedBy"]
    caveat = f"the study is confounded by {formats.variables(culprits)}" if culprits else ""
    measures = [
        _measure(results, gallery, str(measure), rows, caveat)
        for measure, rows in results.table("edges").groupby("measure", sort=False)
    ]
    given = results.resolved["EdgesGiven"]
    not_given = [name for name in results.resolved["Confounds"] if name not in given]
    outcome = results.resolved["LabelColumn"]
    extremes = extremes_in_words(results.optional("extreme_outcomes"), outcome)
    return {"caveat": caveat, "measures": measures, "extremes": extremes, "not_given": not_given}


def _measure(
    results: Results, gallery: Gallery, measure: str, rows: pd.DataFrame, caveat: str
) -> dict[str, Any]:
    passed = rows[rows["q"] <= SIGNIFICANT]
    edges = links.with_arrows(passed.head(MAX_LISTED), results.optional("orientation"))
    edges = edges.assign(strength=edges["robust_t"].abs(), pale=edges["p_fwe"] > SIGNIFICANT)
    drawn = links.one_per_pair(edges).head(links.MAX_DRAWN)
    key = Key(links.signs(results), "|t|", "Pale: passes q, but not family-wise p")
    pairs, components, mean = (
        _of(results, name, measure) for name in ("networks", "components", "mean_connectivity")
    )
    ends = [Column("source", "Network"), Column("target", "With network")]
    return {
        "measure": measure,
        "title": _TITLES[measure],
        "directed": MEASURES[measure].directed,
        "tested": len(rows),
        "passed": len(passed),
        "positive": int((passed["effect"] > 0).sum()),
        "family_wise": int((rows["p_fwe"] <= SIGNIFICANT).sum()),
        "drawn": len(drawn),
        "cut": len(links.one_per_pair(passed)) > len(drawn),
        "pictures": links.pictures(gallery, f"differences_{measure}", drawn, key, caveat),
        "table": links.listed(results, edges, columns(results)),
        "pairs": len(pairs),
        "pairs_table": table(pairs[pairs["q"] <= SIGNIFICANT], [*ends, *columns(results)]),
        "networks": _networks(gallery, measure, pairs, caveat),
        "components": [each for each in components.itertuples() if each.p_fwe <= SIGNIFICANT],
        "mean": next(mean.itertuples(), None),
    }


def _of(results: Results, name: str, measure: str) -> pd.DataFrame:
    rows = results.optional(name)
    return rows[rows["measure"] == measure] if "measure" in rows else rows


def _networks(gallery: Gallery, measure: str, pairs: pd.DataFrame, caveat: str) -> Picture | None:
    layout = Layout.of(gallery.results.table("regions"))
    if not (pairs["q"] <= SIGNIFICANT).any() or not 1 < len(layout.bands) <= MAX_NETWORKS:
        return None
    figure = networks(pairs, layout, MEASURES[measure].directed, links.signs(gallery.results))
    return gallery.add(f"networks_{measure}", figure, links.stamp(caveat))


def columns(results: Results) -> list[Column]:
    return [
        Column("effect", "Slope" if results.numeric else "Difference", links.thousandths),
        Column("robust_t", "t", formats.fixed, "Allows for unequal noise and for families."),
        Column("q", "q", formats.p_value, "The false discovery rate."),
        Column("p_fwe", "Family-wise p", formats.p_value),
    ]
