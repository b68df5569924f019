"""Who was analysed, how the groups compare (Table 1), and how much they moved."""

from typing import Any

import pandas as pd

from bids_ecgcn.report import formats
from bids_ecgcn.report.exclusions import exclusions
from bids_ecgcn.report.figures import cohort as figures
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.formats import count, fixed
from bids_ecgcn.report.results import Results
from bids_ecgcn.report.tables import Column, Table, table

_SIDES = {1: "case", 0: "control"}
_TITLES = {"age": "Age", "sex": "Sex", "site": "Site", "mean_fd": "Mean FD (mm)"}
MAX_LEVELS = 8  # Of a variable in Table 1; more go into a table of their own


def section(results: Results, gallery: Gallery) -> dict[str, Any]:
    tests = results.table("demographics").iloc[1:]
    crowded = tests["level"].notna() & (
        tests.groupby("variable")["level"].transform("count") > MAX_LEVELS
    )
    return {
        "everyone": len(results.table("cohort")),
        "included": len(results.included),
        "exclusions": exclusions(results),
        "table_one": _table_one(results, tests[~crowded]),
        "levels": {
            name: _table_one(results, rows) for name, rows in tests[crowded].groupby("variable")
        },
        "quality": _quality(results),
        **_motion(results, gallery),
    }


def _table_one(results: Results, tests: pd.DataFrame) -> Table:
    sizes, columns = (
        results.included["truth"].value_counts(),
        [Column("name", "Variable", style="pre")],
    )
    names = (
        tests["variable"]
        .replace(_TITLES)
        .where(tests["level"].isna(), "    " + tests["level"].astype("str"))
    )
    rows = pd.DataFrame([_test(row) for row in tests.to_dict("records")], tests.index)
    for truth, side in _SIDES.items():
        counts = tests[f"{side}_n"]
        known = counts.groupby([tests["variable"], tests["level"].isna()]).transform("sum")
        unknown = (sizes[truth] - known).where(tests["level"].isna() & (known < sizes[truth]))
        rows[side] = [
            _summary(row, side, n) for row, n in zip(tests.to_dict("records"), known, strict=True)
        ]
        rows[f"{side} unknown"] = unknown.map("{:.0f} unknown".format, na_action="ignore")
        title = f"{results.groups[truth]} (n\N{NBSP}=\N{NBSP}{sizes[truth]})"
        columns.append(Column(side, title, style="right", below=f"{side} unknown"))
    columns.append(Column("test", "Test", style="right", below="remark"))
    columns.append(Column("p", "p", lambda p: "" if pd.isna(p) else formats.p_value(p)))
    return table(rows.assign(name=names, p=tests["p"]), columns)


def _summary(row: dict[str, Any], side: str, known: int) -> str:
    """One group's count of a level, or its mean and SD of a number."""
    if pd.notna(row["level"]):
        return f"{count(row[f'{side}_n'])} ({formats.percent(row[f'{side}_n'] / (known or 1))})"
    if pd.isna(mean := row[f"{side}_mean"]):
        return ""
    digits = 3 if max(abs(row["case_mean"]), abs(row["control_mean"])) < 1 else 1
    return f"{fixed(mean, digits)} ± {fixed(row[f'{side}_sd'], digits)}"


def _test(row: dict[str, Any]) -> dict[str, Any]:
    if pd.isna(row["test"]):
        return {}
    numeric = pd.notna(row["welch_t"])
    test = f"{'t' if numeric else 'χ²'}({count(row['df'])}) = {fixed(row['statistic'])}"
    welch = f"Welch: t = {fixed(row['welch_t'])}, {formats.p_equals(row['welch_p'])}"
    return {"test": test, "remark": welch if numeric else row["note"]}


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


def _quality(results: Results) -> Table:
    cohort = results.table("cohort")
    scores = results.table("predictions", results.models[0]).groupby("participant_id")["score"]
    rows = cohort.assign(
        score=cohort["participant_id"].map(scores.mean()),
        note=cohort["reason"]
        .astype("str")
        .fillna("Same series as " + cohort["identical_to"].astype("str")),
    )
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("included", "Included"),
        Column("label", "Group"),
        Column("site", "Site"),
        Column("mean_fd", "Mean FD (mm)", lambda value: fixed(value, 3)),
        Column("runs", "Runs", count),
        Column("volumes", "Volumes kept", count),
        Column("missing_regions", "Missing regions", count),
        Column("score", "Score", fixed, "The primary model's mean held-out score."),
        Column("note", "Note", style="prose"),
    ]
    return table(rows, columns)
