"""Who was analysed, how the groups compare (Table 1), and how much they moved."""

from typing import Any

import pandas as pd

from bids_ecgcn.analyses.prediction.report.estimates import in_outcome_units
from bids_ecgcn.analyses.prediction.report.table_one import by_person, table_one
from bids_ecgcn.core.target import SeveralGroups
from bids_ecgcn.report.exclusions import exclusions
from bids_ecgcn.report.figures import cohort as figures
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.formats import count, fixed, percent
from bids_ecgcn.report.results import Results, row_ids
from bids_ecgcn.report.tables import Column, Table, table

MAX_LEVELS = 8  # Of a variable in Table 1; more go into a table of their own


def section(results: Results, gallery: Gallery) -> dict[str, Any]:
    tests = results.table("demographics").iloc[1:]
    crowded = tests["level"].notna() & (
        tests.groupby("variable")["level"].transform("count") > MAX_LEVELS
    )
    return {
        "everyone": results.table("cohort")["participant_id"].nunique(),
        "people": results.included["participant_id"].nunique(),
        "exclusions": exclusions(results),
        "table_one": table_one(results, tests[~crowded]),
        "by_person": by_person(results),
        "levels": {
            name: table_one(results, rows) for name, rows in tests[crowded].groupby("variable")
        },
        "quality": _quality(results),
        "strategies": _strategies(results),
        **_motion(results, gallery),
    }


def _motion(results: Results, gallery: Gallery) -> dict[str, Any]:
    people, edges = results.included, results.optional("motion")
    shown: dict[str, Any] = dict.fromkeys(["motion", "qcfc", "distance"])
    if "mean_fd" in people and people["mean_fd"].notna().any():
        shown["motion"] = gallery.add("motion", figures.motion_by_site(people, results.groups))
    if len(edges) and edges["r"].notna().any():
        shown["qcfc"] = gallery.add("motion_connectivity", figures.motion_correlations(edges))
        shown["median_r"] = edges["r"].abs().median()
        if len(edges.dropna(subset=["r", "distance"])) > 24:
            shown["distance"] = gallery.add("motion_distance", figures.motion_by_distance(edges))
    return shown


def _strategies(results: Results) -> Table:
    columns = [
        Column("strategy", "Strategy"),
        Column("analysed", "Analysed"),
        Column("people", "People who pass", count),
        Column("regressors", "Regressors", lambda value: fixed(value, 0)),
        Column("dof_lost", "Freedom lost", lambda value: fixed(value, 0)),
        Column("dof_left", "Freedom left", lambda value: fixed(value, 0)),
        Column("qcfc_median", "Median |QC-FC|", lambda value: fixed(value, 3)),
        Column("qcfc_significant", "QC-FC p < 0.05", percent),
        Column("distance_dependence", "With distance", fixed),
    ]
    return table(results.optional("strategies"), columns)


def _quality(results: Results) -> Table:
    cohort = results.table("cohort")
    twins = "Same scan or person as " + cohort["identical_to"].astype("str")
    rows = cohort.assign(
        score=row_ids(cohort).map(_mean_scores(results)),
        note=cohort["reason"].astype("str").fillna(twins),
    )
    outcome = [Column("label", "Group"), Column("score", "Score", fixed)]
    if results.numeric:
        rows["label"] = pd.to_numeric(rows["label"])
        title = results.resolved["LabelColumn"]
        number = in_outcome_units(results)
        outcome = [Column("label", title, number), Column("score", "Predicted", number)]
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("session_id", "Session"),
        Column("included", "Included"),
        *outcome,
        Column("site", "Site"),
        Column("mean_fd", "Mean FD (mm)", lambda value: fixed(value, 3)),
        Column("runs", "Runs", count),
        Column("volumes", "Volumes kept", count),
        Column("missing_regions", "Missing regions", count),
        Column("note", "Note", style="prose"),
    ]
    return table(rows, columns)


def _mean_scores(results: Results) -> pd.Series:
    """The primary model's, by row. Among several groups, the probability of one's own."""
    held_out = results.table("predictions", results.models[0])
    scores = held_out["score"]
    if results.kind is SeveralGroups:
        for name in results.groups:
            scores = scores.mask(held_out["truth"] == name, held_out[f"score_{name}"])
    return scores.groupby(row_ids(held_out)).mean()
