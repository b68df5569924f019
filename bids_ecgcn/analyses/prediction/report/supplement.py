"""The primary model in subgroups, and under the variants of `--robustness`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.report.estimates import least_digits
from bids_ecgcn.analyses.prediction.report.models import METRICS, caveat
from bids_ecgcn.analyses.prediction.variants import Kind
from bids_ecgcn.report import formats
from bids_ecgcn.report import supplement as words
from bids_ecgcn.report.figures import supplement as figures
from bids_ecgcn.report.figures.gallery import MAX_SITES, Gallery, Picture
from bids_ecgcn.report.formats import Estimate, count
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

CHIEF = ("auc", "balanced_accuracy", "sensitivity", "specificity", "r", "r2", "mae")


def subgroups(results: Results, gallery: Gallery) -> dict[str, Any] | None:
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


def subgroup_table(results: Results) -> Table:
    rows = results.table("subgroups")
    rows = rows.assign(column=rows["column"].map(formats.variable))
    rows["p_gap"] = rows.groupby(["column", "value"])["p_gap"].transform("min")
    front = [Column("column", "By"), Column("value", "Subgroup"), _people(results)]
    back = [Column("p_gap", "p (corrected)", formats.p_value)]
    return by_metric(rows, front, results, back, against_chance=False)


def robustness(results: Results, gallery: Gallery) -> dict[str, Any] | None:
    rows = results.optional("robustness")
    if rows.empty:
        return None
    own = rows[rows["metric"] == results.kind.headline]
    drawn = own.assign(label=own["variant"], block=own["kind"], marked=own["kind"] == Kind.PRIMARY)
    curve, picture = own[own["kind"].isin([Kind.LEARNING_CURVE, Kind.PRIMARY])], None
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


def robustness_in_words(results: Results) -> dict[str, Any]:
    rows = results.table("robustness")
    own = rows[rows["metric"] == results.kind.headline]
    steps = own[own["kind"] == Kind.LEARNING_CURVE]
    curve, kind = steps.dropna(subset="change_low"), results.kind
    variants = own[~own["kind"].isin([Kind.PRIMARY, Kind.LEARNING_CURVE])]
    primary = next(own.itertuples())
    return {
        "summary": words.variants_above_chance(variants, kind, len(steps)) if len(variants) else "",
        "learning": words.learning(curve, primary, kind, results.units) if len(curve) else "",
    }


def robustness_table(results: Results) -> Table:
    rows, title = results.table("robustness"), results.kind.headline_title
    own = rows[rows["metric"] == results.kind.headline].dropna(subset="change")
    changes = [Estimate.of(r.change, r.change_low, r.change_high, 0) for r in own.itertuples()]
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
    results: Results,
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
        found = Estimate.of(row.mean, row.ci_low, row.ci_high, level, digits)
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


def _people(results: Results) -> Column:
    return Column("people", results.units.capitalize(), count)


def _forest(
    name: str, rows: pd.DataFrame, results: Results, gallery: Gallery, chance: float | None = None
) -> Picture | None:
    if rows["mean"].isna().all():
        return None
    overall = results.table("metrics", results.models[0]).set_index("metric")["mean"]
    figure = figures.forest(rows, results.kind, overall[results.kind.headline], chance)
    return gallery.add(name, figure, caveat(results))
