"""The sections on performance: the models side by side, subgroups, and `--robustness`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import RoundedEstimate, count, fixed, p_value, significant
from bids_ecgcn.core.target import Target, TwoGroups
from bids_ecgcn.evaluation.wording import gaps, metric_title
from bids_ecgcn.report import legends
from bids_ecgcn.report.answer import (
    METRIC_TITLES,
    ablations_in_words,
    difference,
    estimates,
    least_digits,
    metric_heading,
)
from bids_ecgcn.report.figures import performance as figures
from bids_ecgcn.report.figures.drawing import MAX_SITES
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.plots import scores as plots
from bids_ecgcn.report.plots.scores import MAX_CURVES, caveat
from bids_ecgcn.report.results import OutcomeResults, PredictionResults
from bids_ecgcn.report.style import SERIES
from bids_ecgcn.store.schema import VariantKind

MAIN_METRICS = ("auc", "balanced_accuracy", "sensitivity", "specificity", "r", "r2", "mae")
VIEW_TITLES = {
    "slow": "the slow band",
    "fast": "the fast band",
    "covariance": "covariance",
    "pearson": "Pearson correlation",
    "tangent": "tangent space",
    "ec": "effective connectivity",
    "amplitude": "amplitude",
    "autocorrelation": "autocorrelation",
    "features": "your own measures",
}
MODEL_COLUMN = Column("model", "Model")


@dataclass(frozen=True)
class PlusChoices:
    """What ecgcn-plus chose in the folds."""

    views: list[str]  # Each with its mean weight, the largest first
    convolved: int  # The folds in which its graph acted
    screened: int  # Those in which its screened score joined
    folds: int


@dataclass(frozen=True)
class ModelsSection:
    metrics: Table
    comparisons: Table
    verdicts: Table
    sites: Table
    timing: Table
    power: Table
    notes: Table
    plus: PlusChoices | None
    ablations: list[str]


@dataclass(frozen=True)
class SubgroupsSection:
    gaps: list[str]  # A sentence for each clear gap
    tested: str  # See `tested_for_gaps`
    untested: list[Any]  # The columns whose subgroups were too small to compare
    table: Table


@dataclass(frozen=True)
class RobustnessSection:
    summary: str  # A sentence on the variants
    learning: str  # A sentence on the learning curve
    table: Table
    notes: list[list[str]]  # Pairs of a variant and its note


def models_section(results: PredictionResults, gallery: Gallery) -> ModelsSection:
    _add_model_figures(results, gallery)
    timing = [
        MODEL_COLUMN,
        Column("epochs", "Epochs", count),
        Column("train_seconds_per_epoch", "Training (ms per epoch)", _milliseconds),
        Column("test_seconds", "Testing (ms)", _milliseconds),
    ]
    power = [
        MODEL_COLUMN,
        Column("cases", "Cases", count),
        Column("sensitivity", "Sensitivity", fixed),
        Column("margin", "Margin", fixed),
        Column("power", "Power (descriptive)", lambda value: formats.percent(value, 1)),
    ]
    return ModelsSection(
        metrics=_metrics_table(results),
        comparisons=comparisons_table(results),
        verdicts=_verdicts_table(results),
        sites=site_table(results),
        timing=table(results.optional("timing"), timing),
        power=table(results.optional("power"), power),
        notes=_notes_table(results.table("folds")),
        plus=_choices_of_plus(results.table("folds", results.primary)),
        ablations=ablations_in_words(results),
    )


def add_score_figures(results: OutcomeResults, gallery: Gallery, warning: str) -> None:
    """The figures of the scores themselves."""
    if results.numeric:
        gallery.add("predicted", plots.plot_scores(results), warning, legends.predicted(results))
        return
    gallery.add("confusion", plots.plot_confusion(results), warning, legends.confusion(results))
    if results.kind is TwoGroups:
        gallery.add("scores", plots.plot_scores(results), warning, legends.scores(results))
        figure = plots.plot_calibration(results)
        gallery.add("calibration", figure, warning, legends.calibration(results))
    if results.table("verdicts")["auc"].notna().any():
        gallery.add("roc", plots.plot_roc(results), warning, legends.roc(results))


def site_table(results: OutcomeResults) -> Table:
    columns = [
        Column("site", "Site"),
        MODEL_COLUMN,
        Column("cases", "Cases", count),
        Column("controls", "Controls", count),
        _people_column(results),
    ]
    for metric in METRIC_TITLES:
        title = metric_heading(results, metric)
        columns.append(Column(metric, title, significant if metric == "mae" else fixed))
    return table(results.optional("sites"), columns)


def wide_table(
    results: OutcomeResults,
    rows: pd.DataFrame,
    front: Sequence[Column],
    back: Sequence[Column],
    against_chance: bool = True,
) -> Table:
    """Turn a row for each metric into a column for each, with its interval under its mean.

    The `front` columns identify a row of the result, and the `back` ones follow the metrics.
    Intervals that are judged `against_chance` get more decimals where they end close to it.
    """
    chance = results.metrics["chance"]
    cells = {}
    for row in rows[rows["metric"].isin(MAIN_METRICS)].itertuples():
        digits = least_digits(row.metric, chance[row.metric])
        level = chance[row.metric] if against_chance else None
        ends = rows.loc[rows["metric"] == row.metric, ["ci_low", "ci_high"]].to_numpy()
        digits = formats.shared_decimals(ends.ravel(), level, digits) if against_chance else digits
        rounded = RoundedEstimate.of(row.mean, row.ci_low, row.ci_high, level, digits)
        span = rounded.interval if pd.notna(row.ci_low) else None
        cells[row.Index] = _metric_cells(row.metric, row.mean, rounded.mean, span)
    columns = [*front, *(_metric_column(results, each) for each in MAIN_METRICS), *back]
    wide = rows.join(pd.DataFrame.from_dict(cells, orient="index"))
    wide = wide.groupby([column.key for column in front], sort=False).first().reset_index()
    texts = [column.written for column in columns if column.written]
    wide[texts] = wide.reindex(columns=texts).astype(object).fillna(formats.MISSING)
    return table(wide, columns)


def both_cohorts_table(results: OutcomeResults) -> Table:
    """A saved model and its baselines, in their own study and in this cohort."""
    here = results.table("metrics")
    here = here.assign(cohort="Replication" + (" (adapted)" if results.transductive else ""))
    before = results.optional("discovery_metrics").assign(cohort="Discovery")
    rows = pd.concat([before, here], ignore_index=True)
    rows = rows[rows["model"].isin(results.models) & rows["metric"].isin(here["metric"])]
    return wide_table(results, rows, [Column("cohort", "Cohort"), MODEL_COLUMN], [])


def subgroups_section(results: OutcomeResults, gallery: Gallery) -> SubgroupsSection | None:
    rows = results.optional("subgroups")
    if rows.empty:
        return None
    drawn = _headline_rows(results, "subgroups")
    drawn = drawn[drawn.groupby("column")["people"].rank("first", ascending=False) <= MAX_SITES]
    labels = drawn["column"].map(formats.variable) + " " + drawn["value"]
    drawn = drawn.assign(label=labels, block=drawn["column"], marked=drawn["clear_gap"])
    _add_forest(results, gallery, "subgroups", drawn)
    return SubgroupsSection(
        gaps=gaps(rows, results.kind),
        tested=tested_for_gaps(results),
        untested=[name for name, own in rows.groupby("column") if own["p_gap"].isna().all()],
        table=subgroup_table(results),
    )


def subgroup_table(results: OutcomeResults) -> Table:
    rows = results.table("subgroups")
    rows = rows.assign(column=rows["column"].map(formats.variable))
    rows["p_gap"] = rows.groupby(["column", "value"])["p_gap"].transform("min")
    front = [Column("column", "By"), Column("value", "Subgroup"), _people_column(results)]
    back = [Column("p_gap", "p (corrected)", p_value)]
    return wide_table(results, rows, front, back, against_chance=False)


def tested_for_gaps(results: OutcomeResults) -> str:
    """Such as "AUC, sensitivity or specificity". Empty where no subgroups could be compared."""
    metrics = results.table("subgroups").dropna(subset="p_gap")["metric"].unique()
    return formats.joined(sorted(metric_title(each, results.kind) for each in metrics), "or")


def robustness_section(results: OutcomeResults, gallery: Gallery) -> RobustnessSection | None:
    if results.optional("robustness").empty:
        return None
    rows = _headline_rows(results, "robustness")
    is_primary = rows["kind"] == VariantKind.PRIMARY
    curve = rows[is_primary | (rows["kind"] == VariantKind.LEARNING_CURVE)]
    if curve["mean"].count() > 1:
        figure = figures.learning_curve(curve, results.kind, results.units)
        gallery.add("learning_curve", figure, caveat(results))
    drawn = rows.assign(label=rows["variant"], block=rows["kind"], marked=is_primary)
    _add_forest(results, gallery, "robustness", drawn, results.kind.chance_level)
    summary, learning = robustness_in_words(results)
    notes = rows[["variant", "note"]].dropna().to_numpy().tolist()
    return RobustnessSection(summary, learning, robustness_table(results), notes)


def robustness_table(results: OutcomeResults) -> Table:
    changed = _headline_rows(results, "robustness").dropna(subset="change")
    rounded = [
        RoundedEstimate.change(row.change, row.change_low, row.change_high)
        for row in changed.itertuples()
    ]
    texts = pd.DataFrame(rounded, changed.index, RoundedEstimate._fields)
    rows = results.table("robustness").assign(
        change=changed["change"], signed=texts["mean"], span=texts["interval"]
    )
    change = Column("change", f"Change in {results.metric_title}", written="signed", below="span")
    front = [Column("variant", "Variant"), _people_column(results)]
    return wide_table(results, rows, front, [change])


def robustness_in_words(results: OutcomeResults) -> tuple[str, str]:
    """A sentence on the variants and one on the learning curve. Either may be empty."""
    rows = _headline_rows(results, "robustness")
    steps = rows[rows["kind"] == VariantKind.LEARNING_CURVE]
    curve = steps.dropna(subset="change_low")
    variants = rows[~rows["kind"].isin([VariantKind.PRIMARY, VariantKind.LEARNING_CURVE])]
    primary = next(rows.itertuples())
    kind = results.kind
    return (
        variants_above_chance(variants, kind, len(steps)) if len(variants) else "",
        learning(curve, primary, kind, results.units) if len(curve) else "",
    )


def variants_above_chance(variants: pd.DataFrame, kind: type[Target], curve: int) -> str:
    """Count the variants above chance, and name those that fall short, but never the best.

    `variants` are rows of the headline metric. `curve` counts the learning curve's rows.
    """
    title = kind.headline_title
    short = variants.loc[~(variants["ci_low"] > kind.chance_level), "variant"]
    total = formats.counted(len(variants), "variant")
    said = (
        f"The interval of the {title} lay above chance in {len(variants) - len(short)} of {total}"
    )
    if 0 < len(short) < len(variants):
        said += f", but not in {'this one' if len(short) == 1 else 'these'}: {'; '.join(short)}"
    if curve:
        rows = formats.counted(curve, "row")
        said += f". That count leaves out the learning curve ({rows}), which trains on less data"
    return f"{said}."


def learning(curve: pd.DataFrame, primary: Any, kind: type[Target], units: str) -> str:
    """Whether more people would help, by the step from about half of the training set to all."""
    half = curve.loc[(curve["trained_on"] - primary.trained_on / 2).abs().idxmin()]
    gain = RoundedEstimate.change(-half["change"], -half["change_high"], -half["change_low"])
    said = (
        f"Training on {count(primary.trained_on)} {units} in place of "
        f"{count(half['trained_on'])} changed the "
        f"{kind.headline_title} by {gain.mean} ({gain.interval})"
    )
    if not primary.ci_low > kind.chance_level:
        return (
            f"{said}. With no clear effect at full size, the curve cannot say what size would do."
        )
    if half["change_high"] < 0:
        return f"{said}, so the model was still learning, and a larger sample is likely to help."
    return f"{said}, so a gain from a larger sample is neither established nor ruled out."


def _add_model_figures(results: PredictionResults, gallery: Gallery) -> None:
    colours = plots.model_colours(results)
    kind = results.kind
    metric = results.metric
    warning = caveat(results)
    add_score_figures(results, gallery, warning)
    verdicts = results.table("verdicts")
    if verdicts[metric].notna().any():
        gallery.add("models", plots.plot_models(results), warning, legends.models(results))
    sites = results.optional("sites")
    if len(sites) and sites.dropna(subset=metric)["site"].nunique() > 1:
        gallery.add("sites", figures.sites(sites, colours, kind, results.units), warning)
    null = results.optional("permutations", results.permuted_model)
    if len(null) and null[metric].count() > 1:
        figure = figures.permutations(null, colours[results.primary], kind)
        gallery.add("permutations", figure, warning)
    losses = results.optional("training")
    if len(losses):
        trained = losses["model"].unique()[:MAX_CURVES]
        spare = iter(SERIES[MAX_CURVES:])
        trained_colours = {model: colours.get(model) or next(spare) for model in trained}
        gallery.add("training", figures.training(losses, trained_colours), warning)


def _add_forest(
    results: OutcomeResults,
    gallery: Gallery,
    name: str,
    rows: pd.DataFrame,
    chance: float | None = None,
) -> None:
    if rows["mean"].notna().any():
        overall = results.metrics.at[results.metric, "mean"]
        figure = figures.variants_forest(rows, results.kind, overall, chance)
        gallery.add(name, figure, caveat(results))


def _metrics_table(results: PredictionResults) -> Table:
    rows = []
    for model, inference in results.record.models.items():
        row = {"model": model, "inference": inference}
        for metric, each in estimates(results, model).items():
            row |= _metric_cells(metric, each.value, each.mean, each.spread)
        rows.append(row)
    guessing = {"model": "Guessing", "inference": "the same for everyone"}
    for metric, each in estimates(results, results.primary).items():
        guessing |= _metric_cells(metric, each.chance, each.guess, None)
    columns = [
        Column("model", "Model", below="inference"),
        *(_metric_column(results, metric) for metric in METRIC_TITLES),
    ]
    return table(pd.DataFrame([*rows, guessing]), columns)


def _verdicts_table(results: PredictionResults) -> Table:
    adjusted = f"{results.metric}_adjusted"
    columns = [
        MODEL_COLUMN,
        Column("verdict", "Verdict", style="status"),
        Column(adjusted, f"Adjusted {results.metric_title}", fixed),
        Column("p_adjusted", "p", p_value),
        Column("p_permutation", "Permutation p", p_value, missing="not run"),
        Column("beats_demographics", "Shown to beat demographics"),
        Column("beats_features", "Shown to add to your measures"),
        Column("statement", "Why", style="prose"),
    ]
    rows = results.table("verdicts")
    rows = rows.assign(statement=rows["statement"].map(formats.unbroken))
    if not results.record.confounds:  # It would be a second value of the metric itself.
        rows = rows.drop(columns=adjusted)
    return table(rows, columns)


def comparisons_table(results: OutcomeResults) -> Table:
    rows = results.table("comparisons")
    metric = results.metric
    rounded = [difference(row, metric) for row in rows.to_dict("records")]
    columns = [
        Column("model", "Compared with"),
        Column(f"{metric}_difference", f"Difference in {results.metric_title}", written="mean"),
        Column("ci_low", "95% interval", written="interval"),
        Column(f"p_{metric}_holm", "p (Holm)", p_value),
        Column("only_primary_right", "Only the primary right", count),
        Column("only_model_right", "Only the other right", count),
        Column("p_mcnemar_holm", "McNemar p (Holm)", p_value),
    ]
    return table(rows.join(pd.DataFrame(rounded)), columns)


def _notes_table(folds: pd.DataFrame) -> Table:
    notes = folds.groupby(["model", "notes"], sort=False).size().reset_index(name="folds")
    total = len(folds) // folds["model"].nunique()
    columns = [
        MODEL_COLUMN,
        Column("folds", f"Folds of {total}", count),
        Column("notes", "Note", style="prose"),
    ]
    return table(notes, columns)


def _choices_of_plus(folds: pd.DataFrame) -> PlusChoices | None:
    """None where `folds` are not those of ecgcn-plus."""
    folds = folds.dropna(axis=1, how="all")
    if "graph_memberships" not in folds:
        return None
    shares = folds.filter(regex="_share$").mean().sort_values(ascending=False)
    views = [
        f"{VIEW_TITLES[column.removesuffix('_share')]} {formats.percent(share)}"
        for column, share in shares[shares > 0].items()
    ]
    convolved = (folds["graph_memberships"] > 0).sum()
    screened = int(np.count_nonzero(folds.get("screened_features", 0)))
    return PlusChoices(views=views, convolved=convolved, screened=screened, folds=len(folds))


def _headline_rows(results: OutcomeResults, name: str) -> pd.DataFrame:
    rows = results.table(name)
    return rows[rows["metric"] == results.metric]


def _metric_cells(metric: str, value: float, text: str, below: str | None) -> dict[str, Any]:
    """What `_metric_column` reads."""
    return {metric: value, f"{metric} text": text, f"{metric} below": below}


def _metric_column(results: OutcomeResults, metric: str) -> Column:
    title = metric_heading(results, metric)
    return Column(metric, title, written=f"{metric} text", below=f"{metric} below")


def _people_column(results: OutcomeResults) -> Column:
    return Column("people", results.units.capitalize(), count)


def _milliseconds(seconds: float) -> str:
    return significant(1000 * seconds)
