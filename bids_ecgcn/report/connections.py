"""The connections that go with the outcome, and those that the models used."""

from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import SIGNIFICANT
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.evaluation.wording import extremes_in_words
from bids_ecgcn.report.figures.connections import Key, circle, glass_brain, networks
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.report.style import Layout

MAX_DRAWN = 20
_ARROWS = {1: "\N{RIGHTWARDS ARROW}", -1: "\N{LEFTWARDS ARROW}", 0: "\N{EN DASH}"}

MAX_DIFFERENCES = 100
MAX_NETWORKS = 30
_TITLES = {"pearson": "Pearson correlation", "ec": "Effective connectivity"}

MAX_LISTED = 200
MAX_LISTED_OF_OTHERS = 20
_OTHER_INPUTS = {
    "relevance_regions": "Regions",
    "relevance_atlases": "Connections of the other atlases",
    "relevance_features": "Your own measures",
}
_PLAIN = "Of the groups' means, in the view's own units, without the covariates of the test."


def with_arrows(edges: pd.DataFrame, orientation: pd.DataFrame) -> pd.DataFrame:
    """Add `arrow`: 1 where orientation supports source to target, -1 for the reverse, else 0.

    The order of source and target in `edges` is no evidence, and plays no part.
    """
    oriented = orientation[orientation["oriented"]] if len(orientation) else orientation
    supported = {(each.source, each.target) for each in oriented.itertuples()}
    pairs = zip(edges["source"], edges["target"], strict=True)
    return edges.assign(arrow=[(pair in supported) - (pair[::-1] in supported) for pair in pairs])


def one_per_pair(edges: pd.DataFrame) -> pd.DataFrame:
    """Of two rows that join the same regions, the first."""
    ends = np.sort(edges[["source", "target"]].to_numpy(), axis=1)
    return edges[~pd.DataFrame(ends).duplicated().to_numpy()]


def signs(results: WrittenResults) -> list[str]:
    """What a positive and a negative effect mean. Among several groups, effects have no sign."""
    if results.kind is TwoGroups:
        return [f"{way} in {results.resolved['Case']}" for way in ("Higher", "Lower")]
    if results.numeric:
        return [f"{way} with {results.resolved['LabelColumn']}" for way in ("Rises", "Falls")]
    return []


def stamp(caveat: str) -> str:
    return fill(f"Not interpretable: {caveat}.", 54) if caveat else ""


def pictures(
    gallery: Gallery, name: str, edges: pd.DataFrame, key: Key, caveat: str
) -> dict[str, Picture]:
    """On a circle and, where their regions' places are known, in the brain. None of no edges."""
    if edges.empty:
        return {}
    layout = Layout.of(gallery.results.table("regions"))
    drawn = {"circle": circle(edges, layout, key)}
    placed = layout.regions.dropna(subset=["x", "y", "z"])["name"]
    if edges[["source", "target"]].isin(set(placed)).all(axis=None):
        drawn["glass_brain"] = glass_brain(edges, layout, key)
    return {kind: gallery.add(f"{kind}_{name}", drawn[kind], stamp(caveat)) for kind in drawn}


def listed(results: WrittenResults, edges: pd.DataFrame, columns: list[Column]) -> Table:
    """The two ends with their networks and any arrow, and then `columns`."""
    regions = results.table("regions").set_index("name").reindex(columns=["network"])
    shown = {"way": edges["arrow"].map(_ARROWS)}
    for end in ("source", "target"):
        shown[f"{end}_network"] = edges[end].map(regions["network"])
        shown[end] = edges[end].map(formats.region)
    ends = [
        Column("source", "Source", below="source_network"),
        Column("way", "Direction", style="middle"),
        Column("target", "Target", below="target_network"),
    ]
    return table(edges.assign(**shown), [*ends, *columns])


def thousandths(value: float) -> str:
    """With more decimals where three would show nothing."""
    return formats.signed(value, formats.decimals([value], 0, 3))


def differences_section(results: WrittenResults, gallery: Gallery) -> dict[str, Any]:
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
    results: WrittenResults, gallery: Gallery, measure: str, rows: pd.DataFrame, caveat: str
) -> dict[str, Any]:
    passed = rows[rows["q"] <= SIGNIFICANT]
    edges = with_arrows(passed.head(MAX_DIFFERENCES), results.optional("orientation"))
    edges = edges.assign(strength=edges["robust_t"].abs(), pale=edges["p_fwe"] > SIGNIFICANT)
    drawn = one_per_pair(edges).head(MAX_DRAWN)
    key = Key(signs(results), "|t|", "Pale: passes q, but not family-wise p")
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
        "cut": len(one_per_pair(passed)) > len(drawn),
        "pictures": pictures(gallery, f"differences_{measure}", drawn, key, caveat),
        "table": listed(results, edges, columns(results)),
        "pairs": len(pairs),
        "pairs_table": table(pairs[pairs["q"] <= SIGNIFICANT], [*ends, *columns(results)]),
        "networks": _networks(gallery, measure, pairs, caveat),
        "components": [each for each in components.itertuples() if each.p_fwe <= SIGNIFICANT],
        "mean": next(mean.itertuples(), None),
    }


def _of(results: WrittenResults, name: str, measure: str) -> pd.DataFrame:
    rows = results.optional(name)
    return rows[rows["measure"] == measure] if "measure" in rows else rows


def _networks(gallery: Gallery, measure: str, pairs: pd.DataFrame, caveat: str) -> Picture | None:
    layout = Layout.of(gallery.results.table("regions"))
    if not (pairs["q"] <= SIGNIFICANT).any() or not 1 < len(layout.bands) <= MAX_NETWORKS:
        return None
    figure = networks(pairs, layout, MEASURES[measure].directed, signs(gallery.results))
    return gallery.add(f"networks_{measure}", figure, stamp(caveat))


def columns(results: WrittenResults) -> list[Column]:
    return [
        Column("effect", "Slope" if results.numeric else "Difference", thousandths),
        Column("robust_t", "t", formats.fixed, "Allows for unequal noise and for families."),
        Column("q", "q", formats.p_value, "The false discovery rate."),
        Column("p_fwe", "Family-wise p", formats.p_value),
    ]


_EFFECTS = [
    Column("group_difference", "Plain difference", thousandths, _PLAIN),
    Column("cohens_d", "Cohen's d", formats.signed),
    Column("eta_squared", "\N{GREEK SMALL LETTER ETA}\N{SUPERSCRIPT TWO}", formats.fixed),
    Column("correlation", "Correlation", formats.signed),
]
_PATTERN = [
    Column("pattern", "Pattern", formats.signed, below="pattern_group"),
    Column("q", "q", lambda q: "" if pd.isna(q) else formats.p_value(q), "False discovery rate."),
]
_GRADIENTS = [
    Column("relevance", "Relevance", lambda value: formats.fixed(value, 3)),
    Column("selection_frequency", "Folds", formats.percent, "The share of folds that used it."),
    Column("lasso_coefficient", "LASSO coefficient", lambda value: formats.signed(value, 3)),
]


def connections_section(results: WrittenResults, gallery: Gallery) -> list[dict[str, Any]]:
    """An entry for each model with relevance.

    The first and the paper's get figures, unless their connections are not to be interpreted.
    """
    verdicts = results.table("verdicts").set_index("model")
    entries: list[dict[str, Any]] = []
    for model, rows in results.table("relevance").groupby("model", sort=False):
        of_paper = model in results.models_with("ec", "lasso", "gcn")
        full = not entries or of_paper
        most = MAX_LISTED if full else MAX_LISTED_OF_OTHERS
        columns = _columns(results, rows)
        discriminant, rest = (
            with_arrows(each.head(most), results.optional("orientation"))
            for each in (rows[rows["discriminant"]], rows[~rows["discriminant"]])
        )
        caveat = _caveat(results, verdicts.loc[model])
        drawn = one_per_pair(discriminant).head(MAX_DRAWN if full and not caveat else 0)
        entry = {
            "model": model,
            "of_paper": of_paper,
            "caveat": caveat,
            "statement": verdicts.at[model, "statement"],
            "directed": rows["directed"].iloc[0],
            "used": len(rows),
            "discriminant": int(rows["discriminant"].sum()),
            "table": listed(results, discriminant, columns),
            "rest": listed(results, rest.head(most - len(discriminant)), columns),
            "drawn": len(drawn),
            "pictures": _pictures(gallery, str(model), drawn),
            "agreement": next(results.optional("relevance_agreement", model).itertuples(), None),
            "shares": _shares(results.optional("relevance_shares", model)),
            "others": _other_inputs(results, str(model)),
        }
        entries.append(entry)
    return entries


def _caveat(results: WrittenResults, own: pd.Series) -> str:
    """Why a model's connections are not to be interpreted. Empty if they may be."""
    if own.name in results.resolved["Explainable"]:
        return ""
    if own["verdict"] == Finding.CONFOUNDED:
        return f"the study is confounded by {formats.variables(results.resolved['ConfoundedBy'])}"
    if own["verdict"] == Finding.SHOWN:
        return "connectivity was not shown to add to your own measures"
    return f"the verdict on {own.name} is \u201c{own['verdict']}\u201d"


def _columns(results: WrittenResults, rows: pd.DataFrame) -> list[Column]:
    if results.settings["discriminant_rule"] == "paper":
        return [*_GRADIENTS, *_EFFECTS]
    measure = [Column("measure", "View")] if rows["measure"].nunique() > 1 else []
    selected = (rows["selection_frequency"] < 1).any()
    return [*measure, *_PATTERN, *_EFFECTS, *_GRADIENTS[: 2 if selected else 1]]


def _pictures(gallery: Gallery, model: str, edges: pd.DataFrame) -> dict[str, Picture]:
    results = gallery.results
    strength = edges["pattern"].abs()
    title = "|Pattern|"
    effect = edges["pattern"]  # A discriminant connection's test has this sign too
    if results.settings["discriminant_rule"] == "paper":
        strength = edges["relevance"]
        title = "Relevance"
        effect = edges.get("correlation" if results.numeric else "group_difference", 0)
    drawn = edges.assign(strength=strength, effect=effect, pale=False)
    return pictures(gallery, model, drawn, Key(signs(results), title), caveat="")


def _shares(rows: pd.DataFrame) -> list[str]:
    """What the connections and the regions of each atlas, and the user's measures, add."""
    if rows.empty or rows["share"].isna().all():
        return []
    summed = rows.fillna({"atlas": ""}).groupby(["atlas", "describes"], sort=False)["share"].sum()
    named = rows["atlas"].nunique() > 1
    shares = []
    for (atlas, what), share in summed.items():
        source = f"{what} of {atlas}" if named else what
        shares.append(f"{formats.percent(share)} from {source if atlas else 'your own measures'}")
    return shares


def _other_inputs(results: WrittenResults, model: str) -> list[dict[str, Any]]:
    """What is no connection of the first atlas."""
    names = [Column(key, key.capitalize()) for key in ("feature", "region", "source", "target")]
    columns = [*names, Column("measure", "View"), *_PATTERN, *_EFFECTS]
    if len(results.resolved["Atlases"]) > 1:
        columns.insert(0, Column("atlas", "Atlas"))
    found = []
    for name, title in _OTHER_INPUTS.items():
        rows = results.optional(name, model)
        if len(rows):
            passed = table(rows[rows["discriminant"]], columns, MAX_LISTED_OF_OTHERS)
            found.append({"title": title, "file": f"{name}.tsv", "table": passed})
    return found
