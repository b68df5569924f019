"""What the models used. Under the paper's rule, its Figure 3 and Tables 5 and A2."""

from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.report import links
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures.connections import Key
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, table

MAX_LISTED, MAX_LISTED_OF_OTHERS = 200, 20
_OTHER_INPUTS = {
    "relevance_regions": "Regions",
    "relevance_atlases": "Connections of the other atlases",
    "relevance_features": "Your own measures",
}
_PLAIN = "Of the groups' means, in the view's own units, without the covariates of the test."
_EFFECTS = [
    Column("group_difference", "Plain difference", links.thousandths, _PLAIN),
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


def section(results: Results, gallery: Gallery) -> list[dict[str, Any]]:
    """An entry for each model with relevance.

    The first and the paper's get figures, unless their connections are not to be interpreted.
    """
    verdicts = results.table("verdicts").set_index("model")
    entries: list[dict[str, Any]] = []
    for model, rows in results.table("relevance").groupby("model", sort=False):
        of_paper = model in results.models_with("ec", "lasso", "gcn")
        full = not entries or of_paper
        most, columns = MAX_LISTED if full else MAX_LISTED_OF_OTHERS, _columns(results, rows)
        discriminant, rest = (
            links.with_arrows(each.head(most), results.optional("orientation"))
            for each in (rows[rows["discriminant"]], rows[~rows["discriminant"]])
        )
        caveat = _caveat(results, verdicts.loc[model])
        drawn = links.one_per_pair(discriminant).head(links.MAX_DRAWN if full and not caveat else 0)
        entry = {
            "model": model,
            "of_paper": of_paper,
            "caveat": caveat,
            "statement": verdicts.at[model, "statement"],
            "directed": rows["directed"].iloc[0],
            "used": len(rows),
            "discriminant": int(rows["discriminant"].sum()),
            "table": links.listed(results, discriminant, columns),
            "rest": links.listed(results, rest.head(most - len(discriminant)), columns),
            "drawn": len(drawn),
            "pictures": _pictures(gallery, str(model), drawn),
            "agreement": next(results.optional("relevance_agreement", model).itertuples(), None),
            "shares": _shares(results.optional("relevance_shares", model)),
            "others": _other_inputs(results, str(model)),
        }
        entries.append(entry)
    return entries


def _caveat(results: Results, own: pd.Series) -> str:
    """Why a model's connections are not to be interpreted. Empty if they may be."""
    if own.name in results.resolved["Explainable"]:
        return ""
    if own["verdict"] == Finding.CONFOUNDED:
        return f"the study is confounded by {formats.variables(results.resolved['ConfoundedBy'])}"
    if own["verdict"] == Finding.SHOWN:
        return "connectivity was not shown to add to your own measures"
    return f"the verdict on {own.name} is \u201c{own['verdict']}\u201d"


def _columns(results: Results, rows: pd.DataFrame) -> list[Column]:
    if results.settings["discriminant_rule"] == "paper":
        return [*_GRADIENTS, *_EFFECTS]
    measure = [Column("measure", "View")] if rows["measure"].nunique() > 1 else []
    selected = (rows["selection_frequency"] < 1).any()
    return [*measure, *_PATTERN, *_EFFECTS, *_GRADIENTS[: 2 if selected else 1]]


def _pictures(gallery: Gallery, model: str, edges: pd.DataFrame) -> dict[str, Picture]:
    results = gallery.results
    strength, title = edges["pattern"].abs(), "|Pattern|"
    effect = edges["pattern"]  # A discriminant connection's test has this sign too
    if results.settings["discriminant_rule"] == "paper":
        strength, title = edges["relevance"], "Relevance"
        effect = edges.get("correlation" if results.numeric else "group_difference", 0)
    drawn = edges.assign(strength=strength, effect=effect, pale=False)
    return links.pictures(gallery, model, drawn, Key(links.signs(results), title), caveat="")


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


def _other_inputs(results: Results, model: str) -> list[dict[str, Any]]:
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
