"""The models side by side (Tables 2 to 4 of Jun et al. 2020), and the primary one in detail."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.analyses.prediction.report.estimates import difference, estimates
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.formats import count, fixed, p_value, significant
from bids_ecgcn.report.palette import SERIES, group_colours
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

METRICS = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "brier": "Brier score",
    "r": "r",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "Mean absolute error",
}
VIEWS = {
    "slow": "the slow band",
    "fast": "the fast band",
    "covariance": "covariance",
    "pearson": "Pearson correlation",
    "ec": "effective connectivity",
    "amplitude": "amplitude",
    "autocorrelation": "autocorrelation",
    "features": "your own measures",
}
MAX_CURVES = 4
_MODEL = Column("model", "Model")


def _milliseconds(seconds: float) -> str:
    return significant(1000 * seconds)


_TIMING = [
    _MODEL,
    Column("epochs", "Epochs", count),
    Column("train_seconds_per_epoch", "Training (ms per epoch)", _milliseconds),
    Column("test_seconds", "Testing (ms)", _milliseconds),
]
_POWER = [
    _MODEL,
    Column("cases", "Cases", count),
    Column("sensitivity", "Sensitivity", fixed),
    Column("margin", "Margin", fixed),
    Column("power", "Power (descriptive)", lambda value: formats.percent(value, 1)),
]


def section(results: Results, gallery: Gallery) -> dict[str, Any]:
    return {
        "pictures": _pictures(results, gallery),
        "metrics": _metrics(results),
        "comparisons": _comparisons(results),
        "verdicts": _verdicts(results),
        "sites": site_table(results),
        "timing": table(results.optional("timing"), _TIMING),
        "power": table(results.optional("power"), _POWER),
        "notes": _notes(results.table("folds")),
        "parts": _parts(results.table("folds", results.models[0])),
    }


def _parts(folds: pd.DataFrame) -> dict[str, Any]:
    """How much ecgcn-plus made of each view, and of its graph. Empty for other models."""
    chosen = folds.dropna(axis=1, how="all")
    if "graph_memberships" not in chosen:
        return {}
    shares = chosen.filter(regex="_share$").mean().sort_values(ascending=False)
    views = [
        f"{VIEWS[column.removesuffix('_share')]} {formats.percent(share)}"
        for column, share in shares[shares > 0].items()
    ]
    return {
        "views": views,
        "convolved": (chosen["graph_memberships"] > 0).sum(),
        "folds": len(folds),
    }


def _colours(results: Results) -> dict[str, str]:
    """The few models that get a curve: the primary one, the baselines, and the first others."""
    models = results.models
    chief = [models[0], results.resolved["LinearBaseline"], *results.models_with("demographics")]
    first = sorted(models, key=lambda name: name not in chief)
    return dict(zip([name for name in models if name in first[:MAX_CURVES]], SERIES, strict=False))


def _pictures(results: Results, gallery: Gallery) -> dict[str, Picture]:
    primary, colours, kind = results.models[0], _colours(results), results.kind
    verdicts, metric = results.table("verdicts"), kind.headline
    drawn = of_scores(results, {m: results.table("predictions", m) for m in colours}, colours)
    if verdicts[metric].notna().any():
        drawn["models"] = figures.forest(verdicts, colours, kind)
    sites, null = results.optional("sites"), results.optional("permutations", primary)
    if len(sites) and sites.dropna(subset=metric)["site"].nunique() > 1:
        drawn["sites"] = figures.sites(sites, colours, kind, results.units)
    if len(null) and null[metric].count() > 1:
        drawn["permutations"] = figures.permutations(null, colours[primary], kind)
    if len(losses := results.optional("training")):
        trained = losses["model"].unique().tolist()[:MAX_CURVES]
        spare = iter(SERIES[MAX_CURVES:])
        drawn["training"] = figures.training(
            losses, {m: colours.get(m) or next(spare) for m in trained}
        )
    return {name: gallery.add(name, figure, caveat(results)) for name, figure in drawn.items()}


def caveat(results: Results) -> str:
    """For the figures of scores, which travel without the page and its verdict."""
    if culprits := results.resolved["ConfoundedBy"]:
        return f"Confounded by {formats.variables(culprits)}."
    primary = results.table("verdicts", results.models[0]).iloc[0]
    if primary["beats_chance"]:
        return ""
    return f"Verdict on {primary['model']}: {primary['verdict']}."


def of_scores(
    results: Results, curves: dict[str, pd.DataFrame], colours: dict[str, str]
) -> dict[str, Figure]:
    """The figures of the scores themselves, which each target has its own of.

    `curves` has the predictions of each model that has a colour.
    """
    primary, groups = results.models[0], results.groups
    own, outcome = curves[primary], results.resolved["LabelColumn"]
    if results.numeric:
        return {"predicted": figures.predicted_against_true(own, outcome, colours[primary])}
    drawn = {"confusion": figures.confusion(own, groups)}
    if results.kind is TwoGroups:
        drawn["scores"] = figures.scores(own, groups, results.units)
        drawn["calibration"] = figures.calibration(results.table("calibration"), colours)
    else:
        colours = group_colours(groups)
        curves = {
            name: own.assign(truth=own["truth"].eq(name).astype(int), score=own[f"score_{name}"])
            for name in groups
        }
    if results.table("verdicts")["auc"].notna().any():
        drawn["roc"] = figures.roc(curves, colours)
    return drawn


def _metrics(results: Results) -> Table:
    rows = []
    for model in results.models:
        row = {"model": model, "inference": results.resolved["Models"][model]}
        for key, each in estimates(results, model).items():
            row |= {key: each.value, f"{key} text": each.mean, f"{key} spread": each.spread}
        rows.append(row)
    guess: dict[str, Any] = {"model": "Guessing", "inference": "the same for everyone"}
    for key, each in estimates(results, results.models[0]).items():
        guess |= {key: each.chance, f"{key} text": each.guess}
    columns = [
        Column(key, title, written=f"{key} text", below=f"{key} spread")
        for key, title in METRICS.items()
    ]
    frame = pd.DataFrame([*rows, guess])
    return table(frame, [Column("model", "Model", below="inference"), *columns])


def _verdicts(results: Results) -> Table:
    metric, title = results.kind.headline, results.kind.headline_title
    columns = [
        _MODEL,
        Column("verdict", "Verdict", style="status"),
        Column(f"{metric}_adjusted", f"Adjusted {title}", fixed),
        Column("p_adjusted", "p", p_value),
        Column("p_permutation", "Permutation p", lambda p: "not run" if pd.isna(p) else p_value(p)),
        Column("beats_demographics", "Shown to beat demographics"),
        Column("beats_features", "Shown to add to your measures"),
        Column("statement", "Why", style="prose"),
    ]
    rows = results.table("verdicts")
    rows = rows.assign(statement=rows["statement"].map(formats.unbroken))
    if not results.resolved["Confounds"]:  # It would be a second value of the metric itself
        rows = rows.drop(columns=f"{metric}_adjusted")
    return table(rows, columns)


def _comparisons(results: Results) -> Table:
    rows, metric = results.table("comparisons"), results.kind.headline
    found = [difference(row, metric) for row in rows.to_dict("records")]
    columns = [
        Column("model", "Compared with"),
        Column(f"{metric}_difference", f"Difference in {METRICS[metric]}", written="difference"),
        Column("ci_low", "95% interval", written="interval"),
        Column(f"p_{metric}_holm", "p (Holm)", p_value),
        Column("only_primary_right", "Only the primary right", count),
        Column("only_model_right", "Only the other right", count),
        Column("p_mcnemar_holm", "McNemar p (Holm)", p_value),
    ]
    texts = {"difference": [e.mean for e in found], "interval": [e.interval for e in found]}
    return table(rows.assign(**texts), columns)


def site_table(results: Results) -> Table:
    columns = [
        Column("site", "Site"),
        _MODEL,
        Column("cases", "Cases", count),
        Column("controls", "Controls", count),
        Column("people", results.units.capitalize(), count),
        *(
            Column(key, name, significant if key == "mae" else fixed)
            for key, name in METRICS.items()
        ),
    ]
    return table(results.optional("sites"), columns)


def _notes(folds: pd.DataFrame) -> Table:
    notes = folds.groupby(["model", "notes"], sort=False).size().reset_index(name="folds")
    total = len(folds) // folds["model"].nunique()
    columns = [
        _MODEL,
        Column("folds", f"Folds of {total}", count),
        Column("notes", "Note", style="prose"),
    ]
    return table(notes, columns)
