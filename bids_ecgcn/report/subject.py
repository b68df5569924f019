"""A subject's page, built from the written outputs."""

from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import read_matrix, read_series, read_table
from bids_ecgcn.report import formats, panels
from bids_ecgcn.report.layout import Layout
from bids_ecgcn.report.page import write_page
from bids_ecgcn.report.prediction import prediction
from bids_ecgcn.report.tables import Column, Table, table
from bids_ecgcn.store.derivatives import QUALITY, SERIES, atlas_table, read_quality, subject_page
from bids_ecgcn.store.status import DONE, Record, is_intact, output_path, read_status

# Of each carpet or matrix, shared among the runs. It keeps a page under 1 MB.
PIXELS = 170_000
# The measures shown, with the end of their colour scale where it is fixed.
MATRICES = {"pearson": 1.0, "sem": None}


def write_subject_page(output_dir: Path, subject: str) -> None:
    """Write `sub-X.html`: what became of each run, and pictures to judge it by."""
    output_dir = Path(output_dir)
    status = read_status(output_dir, subject)
    records = status["Runs"]
    pixels = PIXELS // max(sum("Outputs" in record for record in records), 1)
    runs = [_run(output_dir, record, n, pixels) for n, record in enumerate(records, 1)]
    # Runs nearly always share their regions, whose names the page then holds once.
    regions = list(dict.fromkeys(run.get("regions", ()) for run in runs))
    for run in runs:
        run["atlas"] = regions.index(run.get("regions", ()))
    write_page(
        subject_page(output_dir, subject),
        "subject.html",
        title=subject,
        simulated=any(record.get("Simulated") for record in records),
        status=status,
        runs=runs,
        usable=sum(record["Status"] == DONE for record in records),
        regions=regions,
        prediction=prediction(output_dir, subject),
        overview=_overview(runs),
    )


def _run(output_dir: Path, record: Record, number: int, pixels: int) -> dict[str, Any]:
    facts, settings = record.get("Facts", {}), record.get("Settings", {})
    files, changed = _files(output_dir, record)
    arrays = read_quality(files["quality"]) if "quality" in files else {}
    series, names = read_series(files["series"]) if "series" in files else (None, None)
    layout = _layout(output_dir, settings, names, arrays)
    run = {
        "id": f"run-{number}",
        "label": record["Name"].partition("_")[2] or record["Name"],
        "status": record["Status"],
        "reason": record["Reason"],
        "facts": facts,
        "settings": settings,
        "changed": changed,
        "slices": panels.slices(arrays, pixels),
        **_over_time(arrays, facts, settings),
    }
    if layout is None:
        return run
    run |= {"regions": tuple(layout.names), "axis": panels.region_axis(layout)}
    if "coverage" in arrays:
        missing = facts.get("MissingRegions", [])
        run["coverage"] = panels.coverage(arrays["coverage"], layout, missing)
    raw = None if settings.get("denoise") == "none" and series is not None else arrays.get("raw")
    run["carpets"] = {
        stage: panels.carpet(values, arrays["kept"], layout, pixels)
        for stage, values in {"before": raw, "after": series}.items()
        if values is not None and "kept" in arrays
    }
    run["matrices"] = {
        measure: panels.matrix(read_matrix(files[measure]), layout, limit, pixels)
        for measure, limit in MATRICES.items()
        if measure in files
    }
    return run


def _files(output_dir: Path, record: Record) -> tuple[dict[str, Path], list[str]]:
    """The outputs to show that are as they were written, and the names of those that are not."""
    endings = {"quality": QUALITY, "series": SERIES}
    endings |= {measure: f"meas-{measure}_relmat.tsv" for measure in MATRICES}
    paths = {key: output_path(output_dir, record, ending) for key, ending in endings.items()}
    intact = {key: path for key, path in paths.items() if path and is_intact(path, record)}
    return intact, [path.name for key, path in paths.items() if path and key not in intact]


def _over_time(
    arrays: dict[str, Array], facts: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    if "kept" not in arrays:
        return {}
    dummies, seconds = facts.get("DummyVolumes", 0), facts.get("RepetitionTime")
    shown: dict[str, Any] = {"timeline": panels.timeline(arrays["kept"], dummies, seconds)}
    if "framewise_displacement" in arrays:
        threshold = settings.get("fd_threshold", 0)
        shown["motion"] = panels.motion(arrays["framewise_displacement"], threshold)
    return shown


def _layout(
    output_dir: Path, settings: dict[str, Any], names: list[str] | None, arrays: dict[str, Array]
) -> Layout | None:
    """The run's regions, with what the atlas's table says of them if it is about the same ones."""
    if names is None and "coverage" not in arrays:
        return None
    if (path := atlas_table(output_dir, settings["atlas"])).is_file():
        regions = read_table(path, text=["name", "network"])
        if regions["name"].tolist() == names or (
            names is None and len(regions) == len(arrays["coverage"])
        ):
            return Layout.of(regions)
    numbers = range(1, len(arrays.get("coverage", ())) + 1)
    return Layout.of(pd.DataFrame({"name": names or [f"region {n}" for n in numbers]}))


def _overview(runs: list[dict[str, Any]]) -> Table:
    rows = []
    for run in runs:
        facts = run["facts"]
        kept, seconds = facts.get("KeptVolumes"), facts.get("RepetitionTime")
        missing = facts.get("MissingRegions")
        rows.append(
            facts
            | {key: run[key] for key in ("label", "status")}
            | {
                "minutes": kept * seconds / 60 if kept is not None and seconds else None,
                "missing": None if missing is None else len(missing),
            }
        )
    columns = [
        Column("label", "Run", links={run["label"]: f"#{run['id']}" for run in runs}),
        Column("status", "Status", style="status"),
        Column("Volumes", "Volumes", formats.count),
        Column("KeptVolumes", "Kept", formats.count),
        Column("minutes", "Minutes kept", lambda value: formats.fixed(value, 1)),
        Column("MeanFramewiseDisplacement", "Mean FD (mm)", formats.fixed),
        Column("DegreesOfFreedom", "Degrees of freedom", formats.count),
        Column("missing", "Missing regions", formats.count),
    ]
    return table(pd.DataFrame(rows), columns)
