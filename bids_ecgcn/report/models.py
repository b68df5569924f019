"""The models side by side, and the primary one in subgroups and under `--robustness`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import RoundedEstimate, count, fixed, p_value, significant
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation import wording as words
from bids_ecgcn.report.answer import difference, estimates, least_digits
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures.gallery import MAX_SITES, Gallery, Picture
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.report.style import SERIES, group_colours
from bids_ecgcn.store.schema import VariantKind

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

CHIEF = ("auc", "balanced_accuracy", "sensitivity", "specificity", "r", "r2", "mae")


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


def models_section(results: WrittenResults, gallery: Gallery) -> dict[str, Any]:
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


def _colours(results: WrittenResults) -> dict[str, str]:
    """The few models that get a curve: the primary one, the baselines, and the first others."""
    models = results.models
    chief = [models[0], results.resolved["LinearBaseline"], *results.models_with("demographics")]
    first = sorted(models, key=lambda name: name not in chief)
    return dict(zip([name for name in models if name in first[:MAX_CURVES]], SERIES, strict=False))


def _pictures(results: WrittenResults, gallery: Gallery) -> dict[str, Picture]:
    primary = results.models[0]
    colours = _colours(results)
    kind = results.kind
    verdicts = results.table("verdicts")
    metric = kind.headline
    drawn = of_scores(results, {m: results.table("predictions", m) for m in colours}, colours)
    if verdicts[metric].notna().any():
        drawn["models"] = figures.forest(verdicts, colours, kind)
    sites = results.optional("sites")
    null = results.optional("permutations", primary)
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


def caveat(results: WrittenResults) -> str:
    """For the figures of scores, which travel without the page and its verdict."""
    if culprits := results.resolved["ConfoundedBy"]:
        return f"Confounded by {formats.variables(culprits)}."
    primary = results.table("verdicts", results.models[0]).iloc[0]
    if primary["beats_chance"]:
        return ""
    return f"Verdict on {primary['model']}: {primary['verdict']}."


def of_scores(
    results: WrittenResults, curves: dict[str, pd.DataFrame], colours: dict[str, str]
) -> dict[str, Figure]:
    """The figures of the scores themselves, which each target has its own of.

    `curves` has the predictions of each model that has a colour.
    """
    primary = results.models[0]
    groups = results.groups
    own = curves[primary]
    outcome = results.resolved["LabelColumn"]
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


def _metrics(results: WrittenResults) -> Table:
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


def _verdicts(results: WrittenResults) -> Table:
    metric = results.kind.headline
    title = results.kind.headline_title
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


def _comparisons(results: WrittenResults) -> Table:
    rows = results.table("comparisons")
    metric = results.kind.headline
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


def site_table(results: WrittenResults) -> Table:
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


def subgroups(results: WrittenResults, gallery: Gallery) -> dict[str, Any] | None:
    rows = results.optional("subgroups")
    if rows.empty:
        return None
    own = rows[rows["metric"] == results.kind.headline]
    own = own[own.groupby("column")["people"].rank("first", ascending=False) <= MAX_SITES]
    labels = own["column"].map(formats.variable) + " " + own["value"]
    drawn = own.assign(label=labels, block=own["column"], marked=own["clear_gap"])
    return {
        "gaps": words.gaps(rows, results.kind),
        "tested": words.tested_for_gaps(rows, results.kind),
        "untested": [name for name, own in rows.groupby("column") if own["p_gap"].isna().all()],
        "picture": _forest("subgroups", drawn, results, gallery),
        "table": subgroup_table(results),
    }


def subgroup_table(results: WrittenResults) -> Table:
    rows = results.table("subgroups")
    rows = rows.assign(column=rows["column"].map(formats.variable))
    rows["p_gap"] = rows.groupby(["column", "value"])["p_gap"].transform("min")
    front = [Column("column", "By"), Column("value", "Subgroup"), _people(results)]
    back = [Column("p_gap", "p (corrected)", formats.p_value)]
    return by_metric(rows, front, results, back, against_chance=False)


def robustness(results: WrittenResults, gallery: Gallery) -> dict[str, Any] | None:
    rows = results.optional("robustness")
    if rows.empty:
        return None
    own = rows[rows["metric"] == results.kind.headline]
    drawn = own.assign(
        label=own["variant"], block=own["kind"], marked=own["kind"] == VariantKind.PRIMARY
    )
    curve = own[own["kind"].isin([VariantKind.LEARNING_CURVE, VariantKind.PRIMARY])]
    picture = None
    if curve["mean"].count() > 1:
        figure = figures.learning_curve(
            curve.sort_values("trained_on"), results.kind, results.units
        )
        picture = gallery.add("learning_curve", figure, caveat(results))
    return robustness_in_words(results) | {
        "picture": _forest("robustness", drawn, results, gallery, results.kind.chance_level),
        "curve": picture,
        "table": robustness_table(results),
        "notes": list(own.dropna(subset="note")[["variant", "note"]].itertuples(index=False)),
        "skipped": results.resolved["RobustnessSkipped"],
    }


def robustness_in_words(results: WrittenResults) -> dict[str, Any]:
    rows = results.table("robustness")
    own = rows[rows["metric"] == results.kind.headline]
    steps = own[own["kind"] == VariantKind.LEARNING_CURVE]
    curve = steps.dropna(subset="change_low")
    kind = results.kind
    variants = own[~own["kind"].isin([VariantKind.PRIMARY, VariantKind.LEARNING_CURVE])]
    primary = next(own.itertuples())
    return {
        "summary": words.variants_above_chance(variants, kind, len(steps)) if len(variants) else "",
        "learning": words.learning(curve, primary, kind, results.units) if len(curve) else "",
    }


def robustness_table(results: WrittenResults) -> Table:
    rows = results.table("robustness")
    title = results.kind.headline_title
    own = rows[rows["metric"] == results.kind.headline].dropna(subset="change")
    changes = [
        RoundedEstimate.of(r.change, r.change_low, r.change_high, 0) for r in own.itertuples()
    ]
    signed = [
        formats.signed(v, each.digits) for v, each in zip(own["change"], changes, strict=True)
    ]
    rows = rows.assign(
        change=own["change"],
        signed=pd.Series(signed, own.index, object),
        span=pd.Series([each.interval for each in changes], own.index, object),
    )
    change = Column("change", f"Change in {title}", written="signed", below="span")
    return by_metric(rows, [Column("variant", "Variant"), _people(results)], results, [change])


def by_metric(
    rows: pd.DataFrame,
    front: Sequence[Column],
    results: WrittenResults,
    back: Sequence[Column] = (),
    against_chance: bool = True,
) -> Table:
    """From a row per metric to a column per metric, with each interval under its mean.

    Intervals that are judged `against_chance` get more decimals where they end close to it.
    """
    chance = results.table("metrics", results.models[0]).set_index("metric")["chance"]
    cells = {}
    for row in rows[rows["metric"].isin(CHIEF)].itertuples():
        digits = least_digits(row.metric, chance[row.metric])
        level = chance[row.metric] if against_chance else None
        found = RoundedEstimate.of(row.mean, row.ci_low, row.ci_high, level, digits)
        span = found.interval if pd.notna(row.ci_low) else None
        cells[row.Index] = {
            row.metric: row.mean,
            f"{row.metric} text": found.mean,
            f"{row.metric} span": span,
        }
    metrics = [Column(m, METRICS[m], written=f"{m} text", below=f"{m} span") for m in CHIEF]
    written = [each.written for each in (*metrics, *back) if each.written]
    wide = rows.join(pd.DataFrame.from_dict(cells, orient="index"))
    frame = wide.groupby([each.key for each in front], sort=False).first().reset_index()
    frame[written] = frame.reindex(columns=written).astype(object).fillna(formats.MISSING)
    return table(frame, [*front, *metrics, *back])


def _people(results: WrittenResults) -> Column:
    return Column("people", results.units.capitalize(), count)


def _forest(
    name: str,
    rows: pd.DataFrame,
    results: WrittenResults,
    gallery: Gallery,
    chance: float | None = None,
) -> Picture | None:
    if rows["mean"].isna().all():
        return None
    overall = results.table("metrics", results.models[0]).set_index("metric")["mean"]
    figure = figures.variants_forest(rows, results.kind, overall[results.kind.headline], chance)
    return gallery.add(name, figure, caveat(results))
