"""The models side by side (Tables 2 to 4 of Jun et al. 2020), and the primary one in detail."""

from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.report.answer import BASELINE, DEMOGRAPHICS
from bids_ecgcn.report import formats
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.formats import count, fixed, p_value, signed, significant
from bids_ecgcn.report.palette import SERIES
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

METRICS = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "brier": "Brier score",
}
MAX_CURVES = 4
_MODEL = Column("model", "Model")


def _three(value: float) -> str:
    return fixed(value, 3)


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
    Column("sensitivity", "Sensitivity", _three),
    Column("margin", "Margin", _three),
    Column("power", "Power (descriptive)", lambda value: formats.percent(value, 1)),
]
_SITES = [
    Column("site", "Site"),
    _MODEL,
    Column("cases", "Cases", count),
    Column("controls", "Controls", count),
    *(Column(key, title, _three) for key, title in METRICS.items()),
]
_VERDICTS = [
    _MODEL,
    Column("beats_chance", "Shown to beat chance"),
    Column("p_permutation", "Permutation p", p_value),
    Column("beats_demographics", "Shown to beat demographics"),
    Column("auc_over_demographics", "AUC over demographics", lambda value: signed(value, 3)),
    Column("p_over_demographics", "p", p_value),
]


def section(results: Results, gallery: Gallery) -> dict[str, Any]:
    return {
        "pictures": _pictures(results, gallery),
        "metrics": _metrics(results),
        "comparisons": _comparisons(results.table("comparisons")),
        "verdicts": table(results.table("verdicts"), _VERDICTS),
        "sites": table(results.optional("sites"), _SITES),
        "timing": table(results.optional("timing"), _TIMING),
        "power": table(results.optional("power"), _POWER),
        "notes": _notes(results.table("folds")),
        "parts": _parts(results.table("folds", results.models[0])),
    }


def _parts(folds: pd.DataFrame) -> dict[str, Any]:
    """How much ecgcn-plus made of its graph and of EC. Empty for other models."""
    chosen = folds.dropna(axis=1, how="all")
    parts: dict[str, Any] = {}
    if "gcn_correction" in chosen:
        parts |= {"corrected": (chosen["gcn_correction"] > 0).sum(), "folds": len(folds)}
    if "ec_share" in chosen:
        parts["ec_share"] = chosen["ec_share"].mean()
    return parts


def _colours(models: list[str]) -> dict[str, str]:
    """The few models that get a curve: the primary one, the baselines, and the first others."""
    first = sorted(models, key=lambda name: name not in (models[0], BASELINE, DEMOGRAPHICS))
    return dict(zip([name for name in models if name in first[:MAX_CURVES]], SERIES, strict=False))


def _pictures(results: Results, gallery: Gallery) -> dict[str, Picture]:
    primary, colours = results.models[0], _colours(results.models)
    verdicts, own = results.table("verdicts"), results.table("predictions", primary)
    drawn = {
        "calibration": figures.calibration(results.table("calibration"), colours),
        "confusion": figures.confusion(own, results.groups),
        "scores": figures.scores(own, results.groups),
    }
    if verdicts["auc"].notna().any():
        drawn["models"] = figures.forest(verdicts, colours)
        drawn["roc"] = figures.roc(results.table("predictions"), colours)
    if len(sites := results.optional("sites")) and sites.dropna(subset="auc")["site"].nunique() > 1:
        drawn["sites"] = figures.sites(sites, colours)
    if len(null := results.optional("permutations", primary)) and null["auc"].count() > 1:
        drawn["permutations"] = figures.permutations(null, colours[primary])
    if len(losses := results.optional("training")):
        trained = losses["model"].unique().tolist()[:MAX_CURVES]
        spare = iter(SERIES[MAX_CURVES:])
        drawn["training"] = figures.training(
            losses, {m: colours.get(m) or next(spare) for m in trained}
        )
    return {name: gallery.add(name, figure) for name, figure in drawn.items()}


def _metrics(results: Results) -> Table:
    rows = {
        name: {"model": name, "inference": results.resolved["Models"][name]}
        for name in results.models
    }
    guess = {"model": "Guessing", "inference": "the majority rate"}
    for each in results.table("metrics").itertuples():
        spread = f"SD {_three(each.sd)}\n{formats.interval(each.ci_low, each.ci_high)}"
        rows[each.model] |= {
            each.metric: each.mean,
            f"{each.metric} spread": None if pd.isna(each.sd) else spread,
        }
        guess[each.metric] = each.chance
    columns = [Column(key, title, _three, below=f"{key} spread") for key, title in METRICS.items()]
    frame = pd.DataFrame([*rows.values(), guess])
    return table(frame, [Column("model", "Model", below="inference"), *columns])


def _comparisons(rows: pd.DataFrame) -> Table:
    intervals = [formats.interval(r.ci_low, r.ci_high, 3) for r in rows.itertuples()]
    columns = [
        Column("model", "Compared with"),
        Column("auc_difference", "AUC difference", lambda value: signed(value, 3)),
        Column("interval", "95% interval", style="right"),
        Column("p_auc_holm", "p (Holm)", p_value),
        Column("only_primary_right", "Only the primary right", count),
        Column("only_model_right", "Only the other right", count),
        Column("p_mcnemar_holm", "McNemar p (Holm)", p_value),
    ]
    return table(rows.assign(interval=intervals), columns)


def _notes(folds: pd.DataFrame) -> Table:
    notes = folds.groupby(["model", "notes"], sort=False).size().reset_index(name="folds")
    total = len(folds) // folds["model"].nunique()
    columns = [
        _MODEL,
        Column("folds", f"Folds of {total}", count),
        Column("notes", "Note", style="prose"),
    ]
    return table(notes, columns)
