"""A subject's page, built from the written outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array, Atlas, Block, Edges
from bids_ecgcn.core.pieces import largest
from bids_ecgcn.core.tables import read_json, read_matrix, read_series, read_table
from bids_ecgcn.inputs.bids.names import subject_folders
from bids_ecgcn.report import panels
from bids_ecgcn.report.neighbours import Neighbours, group_pages, links, of_subjects, standing
from bids_ecgcn.report.page import Column, Table, render, table
from bids_ecgcn.report.place import latest_check, place_in_cohort
from bids_ecgcn.report.style import Layout
from bids_ecgcn.signal.quality import dvars, signal_measures
from bids_ecgcn.store import migrate
from bids_ecgcn.store.derivatives import QUALITY, SERIES, image_atlas, listed_atlas, read_quality
from bids_ecgcn.store.manifest import index_path, save_page
from bids_ecgcn.store.runs import RunRecord, Status, read_status

# Of each carpet or matrix, shared among the runs. It keeps a page under 1 MB.
PIXELS = 170_000
# The measures shown, with the end of their colour scale where it is fixed.
MATRICES = {"pearson": 1.0, "sem": None}
STRONGEST = 10  # Connections listed under each

_DENOISING_COLUMNS = (
    Column("stage", "Signal"),
    Column("regressors", "Regressors", formats.count),
    Column("freedom", "Degrees of freedom", formats.count),
    Column("dvars", "Mean DVARS", formats.significant),
    Column("with_motion", "DVARS with FD (r)", formats.fixed),
    Column("connectivity", "Mean correlation", formats.fixed),
)
_RELEVANCE_COLUMNS = [
    Column("source", "Source"),
    Column("target", "Target"),
    Column("contribution", "Contribution", formats.significant),
    Column("relevance", "Relevance", formats.fixed),
    Column("gradient", "Gradient", formats.significant),
]


@dataclass
class RunSection:
    """What the page shows of one run under one atlas. A panel is None where its data are absent."""

    id: str
    label: str
    status: Status
    reason: str
    facts: dict[str, Any]  # Its quality, under the keys of its sidecar
    settings: Mapping[str, Any]
    processing: Mapping[str, Any] | None
    changed: list[str]  # Files that are no longer as they were written
    missing: list[str]  # Regions
    further: list[RunRecord]  # Other strategies, under which it has another reason
    denoising: Table | None
    slices: list[panels.BrainSlice]
    timeline: panels.Timeline | None = None
    motion: panels.MotionPanel | None = None
    regions: tuple[str, ...] = ()
    axis: panels.RegionAxis | None = None
    coverage: panels.CoveragePanel | None = None
    dvars: panels.DvarsPanel | None = None
    carpets: dict[str, str] = field(default_factory=dict)  # "before" and "after" denoising
    matrices: dict[str, panels.MatrixPanel] = field(default_factory=dict)  # By measure
    strongest: dict[str, Table] = field(default_factory=dict)  # Likewise


@dataclass(frozen=True)
class ScoreSection:
    """A saved model's score of the subject."""

    about: dict[str, Any]  # The sidecar of sub-X_prediction.tsv
    score: float
    predicted: str | None
    warnings: list[str]
    connections: Table


def write_subject_page(output_dir: Path, subject: str, around: Neighbours | None = None) -> None:
    """Write `sub-X.html`: what became of each run, and pictures to judge it by."""
    output_dir = Path(output_dir)
    around = around or of_subjects(subject_folders(output_dir, ()))[subject]
    status = read_status(output_dir, subject)
    records = status.runs
    pixels = PIXELS // max(len([record for record in records if record.outputs]), 1)
    runs = [
        _run(output_dir, record, status.further, n, pixels) for n, record in enumerate(records, 1)
    ]
    if len({record.atlas for record in records} - {""}) > 1:
        for run, record in zip(runs, records, strict=True):
            run.label += f"_atlas-{record.atlas}"
    text = render(
        "subject.html",
        title=subject,
        simulated=any(record.simulated for record in records),
        status=status,
        runs=runs,
        standing=standing(output_dir, subject, status),
        place=place_in_cohort(latest_check(output_dir), subject),
        # Runs nearly always share their regions, whose names the page then holds once.
        regions=list(dict.fromkeys(run.regions for run in runs)),
        links=links(around, group_pages(output_dir), index_path(output_dir).name),
        prediction=_score_section(output_dir, subject),
        overview=_overview(runs, records),
    )
    save_page(output_dir, subject, text)


def _run(
    output_dir: Path, record: RunRecord, further: list[RunRecord], number: int, pixels: int
) -> RunSection:
    further = [each for each in further if (each.name, each.atlas) == (record.name, record.atlas)]
    files, changed = _files(output_dir, record)
    quality = record.quality
    arrays = read_quality(files["quality"]) if "quality" in files else {}
    series, names = read_series(files["series"]) if "series" in files else (None, None)
    if quality.input_matrix and "pearson" in files:
        names = record.read_data(output_dir)[1]
    atlas = _atlas(output_dir, record, names, arrays)
    named = dict(zip(names or atlas.columns, atlas.names, strict=True)) if atlas else {}
    run = RunSection(
        id=f"run-{number}",
        label=record.name.partition("_")[2] or record.name,
        status=record.status,
        reason=record.reason,
        facts=quality.facts(),
        settings=record.settings,
        processing=record.processing,
        changed=changed,
        missing=[named.get(column, column) for column in quality.missing_regions or ()],
        further=[each for each in further if each.reason not in ("", record.reason)],
        denoising=_denoising_table(output_dir, arrays, [record, *further]),
        slices=panels.slices(arrays, pixels),
    )
    kept = arrays.get("kept")
    if kept is not None:
        run.timeline = panels.timeline(kept, quality.dummy_volumes or 0, quality.repetition_time)
        if "framewise_displacement" in arrays:
            threshold = record.settings.get("fd_threshold", 0)
            run.motion = panels.motion(arrays["framewise_displacement"], threshold)
    if atlas is None:
        return run
    layout = Layout.of(atlas.regions)
    run.regions = tuple(layout.names)
    run.axis = panels.region_axis(layout)
    if "coverage" in arrays:
        run.coverage = panels.coverage(arrays["coverage"], layout, run.missing)
    as_read = record.settings.get("denoise") == "none" and series is not None
    raw = None if as_read else arrays.get("raw")
    for stage, values in {"before": raw, "after": series}.items():
        if values is not None and kept is not None:
            run.carpets[stage] = panels.carpet(values, kept, layout, pixels)
    if raw is not None and series is not None:
        # The raw trace has the censored volumes too, which are those that show what motion does.
        before = dvars(raw, _steady(arrays, record))
        run.dvars = panels.dvars(before, dvars(series, arrays["kept"]))
    for measure, limit in MATRICES.items():
        if measure in files:
            weights = read_matrix(files[measure]).to_numpy(float)
            run.matrices[measure] = panels.matrix(weights, layout, limit, pixels)
            run.strongest[measure] = _strongest(weights, atlas, MEASURES[measure].directed)
    return run


def _strongest(weights: Array, atlas: Atlas, directed: bool) -> Table:
    """The connections of a (source, target) matrix with the largest sizes."""
    edges = Edges(len(weights), directed)
    values = edges.vectorize(weights)
    sizes = np.nan_to_num(np.abs(values))
    top = largest(sizes[None], STRONGEST)[0]
    top = top[sizes[top] > 0]
    rows = Block("", values[None], atlas, edges).ends(top).assign(value=values[top])
    columns = [
        Column("source", "Source" if directed else "Region", style="name"),
        Column("target", "Target" if directed else "With", style="name"),
        Column("value", "Weight" if directed else "r", lambda value: formats.fixed(value, 3)),
    ]
    return table(formats.with_short_regions(rows), columns)


def _files(output_dir: Path, record: RunRecord) -> tuple[dict[str, Path], list[str]]:
    """The outputs to show that are as they were written, and the names of those that are not."""
    endings = {"quality": QUALITY, "series": SERIES}
    endings |= {measure: f"meas-{measure}_relmat.tsv" for measure in MATRICES}
    paths = {key: record.output(output_dir, ending) for key, ending in endings.items()}
    intact = {key: path for key, path in paths.items() if path and record.is_intact(path)}
    return intact, [path.name for key, path in paths.items() if path and key not in intact]


def _atlas(
    output_dir: Path, record: RunRecord, names: list[str] | None, arrays: dict[str, Array]
) -> Atlas | None:
    """The run's regions, with what the atlas's table says of them if it is about the same ones."""
    if names is None and "coverage" not in arrays:
        return None
    listed = (listed_atlas if record.parcellated else image_atlas)(output_dir, record.atlas)
    if names is not None:
        names = names if record.parcellated else migrate.region_names(record.atlas, names)
        return (listed and listed.in_order(names)) or Atlas.of(record.atlas, names)
    count = len(arrays["coverage"])
    if listed and len(listed.regions) == count:
        return listed
    return Atlas.of(record.atlas, [f"region {n}" for n in range(1, count + 1)])


def _overview(runs: list[RunSection], records: list[RunRecord]) -> Table:
    rows = []
    for run, record in zip(runs, records, strict=True):
        row = run.facts | {"label": run.label, "status": run.status}
        quality = record.quality
        if quality.kept_volumes is not None and quality.repetition_time:
            row["minutes"] = quality.kept_volumes * quality.repetition_time / 60
        if quality.missing_regions is not None:
            row["missing"] = len(quality.missing_regions)
        rows.append(row)
    columns = [
        Column("label", "Run", links={run.label: f"#{run.id}" for run in runs}),
        Column("status", "Status", style="status"),
        Column("Volumes", "Volumes", formats.count),
        Column("KeptVolumes", "Kept", formats.count),
        Column("minutes", "Minutes kept", lambda value: formats.fixed(value, 1)),
        Column("MeanFramewiseDisplacement", "Mean FD (mm)", lambda mm: formats.fixed(mm, 3)),
        Column("DegreesOfFreedom", "Degrees of freedom", formats.count),
        Column("missing", "Missing regions", formats.count),
    ]
    return table(pd.DataFrame(rows), columns)


def _denoising_table(
    output_dir: Path, arrays: Mapping[str, Array], records: Sequence[RunRecord]
) -> Table | None:
    """`records` has one run and atlas under each strategy, and `arrays` is the first one's QC."""
    denoised = [each for each in records if each.denoising and not each.denoising.raw]
    if "raw" not in arrays or not denoised:
        return None
    moved = arrays.get("framewise_displacement", np.full(len(arrays["raw"]), np.nan))
    before = signal_measures(arrays["raw"], _steady(arrays, denoised[0]), moved)
    rows = [{"stage": "Before denoising", **before}]
    for record in denoised:
        quality = record.quality
        path = record.data_path(output_dir)
        assert record.denoising is not None
        state = "" if record.status is Status.DONE else f" ({record.status})"
        row: dict[str, Any] = {"stage": f"After {record.denoising.name}{state}"}
        row["freedom"] = quality.degrees_of_freedom
        row["regressors"] = len(quality.confound_columns or ()) or None
        if path and record.is_intact(path):
            series = record.read_data(output_dir)[0]
            row |= signal_measures(series, np.any(np.isfinite(series), axis=1), moved)
        rows.append(row)
    return table(pd.DataFrame(rows), _DENOISING_COLUMNS)


def _steady(arrays: Mapping[str, Array], record: RunRecord) -> Array:
    """True for each volume after the dummy volumes."""
    return np.arange(len(arrays["raw"])) >= (record.quality.dummy_volumes or 0)


def _score_section(output_dir: Path, subject: str) -> ScoreSection | None:
    """None unless the subject was scored with `--model`."""
    path = output_dir / subject / f"{subject}_prediction.tsv"
    if not (path.is_file() and path.with_suffix(".json").is_file()):
        return None
    row = read_table(path, text=["flags", "predicted"]).iloc[0]
    about = read_json(path.with_suffix(".json"))
    flags = [] if pd.isna(row["flags"]) else row["flags"].split()
    edges = pd.DataFrame()
    relevance = path.with_name(f"{subject}_relevance.tsv")
    if relevance.is_file():
        edges = formats.with_short_regions(read_table(relevance, text=["source", "target"]))
        edges = edges.sort_values("contribution", key=abs, ascending=False, kind="stable")
    return ScoreSection(
        about=about,
        score=row["score"],
        predicted=row.get("predicted"),
        warnings=[about["Flags"][flag] for flag in flags],
        connections=table(edges, _RELEVANCE_COLUMNS),
    )
