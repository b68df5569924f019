"""Read other tools' regional data: series either way round, or precomputed matrices.

`read_regional` gives one file as (volume, region) or (region, region), without its index and time
columns. `read_parcellated` adds what the run's other files say: the TR, the motion, and which
volumes XCP-D or giga_connectome censored. Censored volumes and missing regions are NaN. A matrix of
Fisher's z is turned into Pearson's r.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import looks_transposed
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import from_text
from bids_ecgcn.inputs.bids.discovery import MATRICES
from bids_ecgcn.inputs.bids.names import BidsFile
from bids_ecgcn.inputs.bids.runs import Run, atlas_of
from bids_ecgcn.inputs.readers import conn, plausibility
from bids_ecgcn.inputs.readers.arrays import (
    MOST_LABELS,
    Kind,
    Numbers,
    is_matrix,
    is_symmetric,
    read_array,
    read_numbers,
)
from bids_ecgcn.inputs.readers.matrices import correlations, refusal
from bids_ecgcn.inputs.sources import (
    MAX_REGIONS,
    check_length,
    read_sidecars,
    sidecar_repetition_time,
)
from bids_ecgcn.settings.participant import SeriesFormat

FEWEST_SYMMETRIC = 5  # Rows. A smaller block can be symmetric by chance.
LONGEST_RISE = 50  # Volumes
_COUNTERS = ("", "unnamed: 0", "index", "time", "t", "tr", "volume", "frame", "timepoint", "onset")
_HASH = re.compile(r"_hash-[0-9a-f+]+$")  # Of XCP-D's multiverse layout

# A region that lacks more of the volumes is dropped; otherwise those volumes are.
MAX_MISSING_SHARE = 0.1
_SCRUBBED = "NumberOfVolumesDiscardedByMotionScrubbing"
_FD = "framewise_displacement"
# Of giga_connectome's atlases whose names state none. The longer name comes first.
_SIZES = {
    "HarvardOxfordCorticalSymmetricSplit": 96,
    "HarvardOxfordCortical": 48,
    "HarvardOxfordSubcortical": 21,
    "MISTROI": 210,
}


class Transposed(InputError):
    """Time seems to run along the other axis."""

    @classmethod
    def of(cls, sign: str, time_axis: str) -> "Transposed":
        other = "columns" if time_axis == "rows" else "rows"
        return cls(f"{sign}. If its {other} are the volumes, give --time-axis {other}.")


@dataclass(frozen=True, eq=False)
class Regional:
    names: list[str]  # Numbers from 1, where the file has none
    table: Numbers
    is_matrix: bool

    @property
    def values(self) -> Array:
        """(volume, region), or (region, region)."""
        return self.table.values


def read_regional(
    path: Path, time_axis: str = "rows", entities: Mapping[str, str] | None = None
) -> Regional:
    """This alone decides whether a file holds a series or a matrix: by its format, if that says.

    `entities` choose the atlas and the run, in a file that has several.
    """
    table = conn.read_part(path, entities or {}) if conn.is_conn(path) else read_array(path)
    if table.kind is None:
        table = _without_labels(_without_index(table))
    if table.kind is not Kind.SERIES and (table.kind or is_matrix(table.values)):
        names = _names(path, table.columns or table.rows, table.values.shape[1])
        return Regional(names, table, is_matrix=True)
    if table.kind is None:
        _refuse_other_shapes_of_matrix(path, table.values)
        if time_axis == "columns":
            table = Numbers(table.values.T, table.columns, table.rows)
        table = _without_counters(table)
    volumes, regions = table.values.shape
    check_length(path.name, volumes)
    if regions > MAX_REGIONS:
        too_many = f"{path.name} has {regions:,} regions; the limit is {MAX_REGIONS:,}"
        raise Transposed.of(too_many, time_axis)
    sign = "" if table.kind else _sign_of_transposing(table)
    if sign:
        raise Transposed.of(f"{path.name} looks transposed: {sign}", time_axis)
    return Regional(_names(path, table.columns, regions), table, is_matrix=False)


@dataclass(frozen=True, eq=False)
class Parcellated:
    names: list[str]
    series: Array  # (volume, region), with NaN for dropped volumes and missing regions
    repetition_time: float | None
    displacement: Array | None
    mean_fd: float | None
    gaps_known: bool
    regions_known: bool
    matrix: str | None = None  # What the file held, if `series` is a precomputed correlation matrix
    regions: pd.DataFrame | None = None  # Their coordinates or networks, if the file has them


def read_parcellated(run: Run, generator: str, given: SeriesFormat) -> Parcellated:
    """Read a run, and put back the volumes that were censored where their places are known."""
    file = run.data[0]
    metadata = read_sidecars(run.sidecars)
    read = read_regional(file.path, given.time_axis, file.entities)
    table = read.table
    names = read.names
    values = table.values
    displacement = _displacement(run.companions.get("motion"))
    giga = "giga" in generator or ("ConfoundRegressors" in metadata and "seg" in file.entities)
    by_position = giga and names == [str(n) for n in range(len(names))]
    # Columns that are numbered by position are known regions only if none is absent.
    known = _stated_size(file) == len(names) if by_position else metadata.get("RegionsKnown", True)
    seconds = sidecar_repetition_time(metadata, file.path.name) or table.repetition_time or given.tr
    mean_fd = _mean_fd(displacement, metadata)
    if read.is_matrix and file.suffix == "timeseries":
        raise InputError(f"{file.path.name} holds a matrix and no series; name it *_relmat.tsv.")
    if read.is_matrix or file.suffix in MATRICES:
        values, held = correlations(values, file.path.name, table.kind)
        return Parcellated(
            names, values, seconds, None, mean_fd, False, known, str(held), table.regions
        )
    if "outliers" in run.companions:
        values = _uncensored(values, file.path, run.companions["outliers"])
        gaps_known = True
    elif _SCRUBBED in metadata:
        gaps_known = metadata[_SCRUBBED] == 0
    elif giga:
        gaps_known = "scrubbing" not in (file.desc or "scrubbing").lower()
    elif "xcp" in generator or "motion" in run.companions:
        # XCP-D writes no outliers when it censors nothing, but the motion of every volume.
        gaps_known = displacement is not None and len(displacement) == len(values)
    else:
        gaps_known = table.gaps_known and metadata.get("CensoringKnown") is not False
    trace = displacement if displacement is not None and len(displacement) == len(values) else None
    series = _tidied(values)
    plausibility.check_series(file.path.name, series)
    return Parcellated(
        names, series, seconds, trace, mean_fd, gaps_known, known, regions=table.regions
    )


def _without_labels(table: Numbers) -> Numbers:
    """Take the rows of whole numbers above a matrix, or the columns before it, for its labels."""
    rows, columns = table.values.shape
    values = table.values if rows > columns else table.values.T
    extra = abs(rows - columns)
    if not 0 < extra <= MOST_LABELS:
        return table
    labels = values[extra - 1]
    are_labels = (labels == labels.round()).all() and len(set(labels)) == len(labels)
    if not (are_labels and is_matrix(values[extra:])):
        return table
    names = table.columns if rows > columns else table.columns and table.columns[extra:]
    return Numbers(values[extra:], columns=names or [f"{label:.0f}" for label in labels])


def _refuse_other_shapes_of_matrix(path: Path, values: Array) -> None:
    """Refuse connectivity that is not square, since it would pass for a series."""
    rows, columns = values.shape
    size = min(rows, columns)
    filled = np.where(np.isfinite(values), values, 0)
    for block in (filled[:size, :size], filled[-size:, -size:]):
        symmetric = size >= FEWEST_SYMMETRIC and is_symmetric(block)
        if symmetric and len(np.unique(block)) > size + 1:  # More than a diagonal
            fault = f"is symmetric, but lies among {rows} rows and {columns} columns"
            raise refusal(path.name, fault)
    whole = (filled == filled.round()).all(axis=0)
    if whole.tolist() == [True, True, False]:
        raise refusal(path.name, "is a list of connections, with a row for each pair of regions")


def _sign_of_transposing(table: Numbers) -> str:
    if _are_words(table.columns):
        return ""
    if _are_words(table.rows):
        return "what would be its volumes have names"
    volumes, regions = table.values.shape
    if looks_transposed(table.values):
        return f"what would be its {volumes} volumes of {regions} regions behave as regions"
    return ""


def _are_words(names: list[str] | None) -> bool:
    """Whether they are real names, and not the positions that pandas, R or MATLAB put there."""
    positions = r"(V|X|Var|t|tr|time|vol|volume)?_?[\d.]*"
    return not all(re.fullmatch(positions, name, re.IGNORECASE) for name in names or ())


def _without_index(table: Numbers) -> Numbers:
    """Turn a first column that numbers the rows into their names."""
    first = table.values[:, 0]
    name = table.columns[0] if table.columns else ""
    if table.rows or not (_counts_up(name, first) and (first == first.round()).all()):
        return table
    rows = [f"{number:.0f}" for number in first]
    columns = table.columns and table.columns[1:]
    return replace(table, values=table.values[:, 1:], rows=rows, columns=columns)


def _without_counters(table: Numbers) -> Numbers:
    """Drop the columns that hold an index or a time, and a spreadsheet's empty ones."""
    names = table.columns or [""] * table.values.shape[1]
    falls = table.values[1:] <= table.values[:-1]
    kept = np.asarray(falls.any(axis=0))  # As nearly every column does somewhere
    for number in np.flatnonzero(~kept):
        kept[number] = not _counts_up(names[number], table.values[:, number])
    if table.columns:  # A spreadsheet's empty columns
        kept &= np.array([bool(name) for name in names]) | np.isfinite(table.values).any(axis=0)
    columns = table.columns and list(compress(names, kept))
    return replace(table, values=table.values[:, kept], columns=columns)


def _counts_up(name: str, column: Array) -> bool:
    """Whether a column is an index or a time. No signal is a straight line, or rises for long."""
    steps = np.diff(column[np.isfinite(column)])
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return (
        name.lower() in _COUNTERS or len(steps) > LONGEST_RISE or np.allclose(steps, steps[0], 0.01)
    )


def _names(path: Path, header: list[str] | None, count: int) -> list[str]:
    if header is None:
        return [str(number) for number in range(1, count + 1)]
    names = [_HASH.sub("", from_text(name)) for name in header]
    if "" in names:
        raise InputError(f"The header of {path.name} has an empty cell; name every region.")
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise InputError(f"{path.name} names {listing(repeated)} twice; give each region one name.")
    return names


def _uncensored(values: Array, path: Path, outliers: Path) -> Array:
    """XCP-D either leaves outliers out or interpolates them. Both become rows of NaN."""
    header, flags = _read_xcpd_table(outliers)
    column = header.index(_FD) if _FD in header else 0
    kept = flags[:, column] == 0
    if len(values) not in (len(kept), kept.sum()):
        raise InputError(
            f"{path.name} has {len(values)} rows, but {outliers.name} has {len(kept)} volumes and "
            f"keeps {kept.sum()}; both must come from the same run."
        )
    result = np.full((len(kept), values.shape[1]), np.nan)
    result[kept] = values[kept] if len(values) == len(kept) else values
    return result


def _tidied(values: Array) -> Array:
    """Make every gap a whole row or a whole column. A constant region is missing.

    So is a volume of mostly zeros, which is how some tools mark a censored one.
    """
    finite = np.isfinite(values)
    signal = finite & (values != 0)
    zeros = (values == 0) & signal.any(axis=0)
    filled: Any = signal.sum(axis=1) > zeros.sum(axis=1)
    regions = (~finite[filled]).sum(axis=0) <= MAX_MISSING_SHARE * filled.sum()
    volumes = filled & finite[:, regions].all(axis=1)
    regions &= (values[volumes] != values[volumes][:1]).any(axis=0)
    return np.where(volumes[:, None] & regions, values, np.nan)


def _read_xcpd_table(path: Path) -> tuple[list[str], Array]:
    header, values = read_numbers(path)
    return [_HASH.sub("", name) for name in header], values


def _displacement(motion: Path | None) -> Array | None:
    if motion is None:
        return None
    header, values = _read_xcpd_table(motion)
    # XCP-D censors on the filtered trace where it has made one.
    names = [n for n in (f"{_FD}_filtered", _FD) if n in header]
    return values[:, header.index(names[0])] if names else None


def _mean_fd(displacement: Array | None, metadata: Mapping[str, Any]) -> float | None:
    if displacement is not None and np.isfinite(displacement).any():
        return float(displacement[np.isfinite(displacement)].mean())
    stated = metadata.get("MeanFramewiseDisplacement", metadata.get("FDMean"))
    return float(stated) if isinstance(stated, int | float) and np.isfinite(stated) else None


def _stated_size(file: BidsFile) -> int | None:
    """The number of regions that the atlas's name implies, if any."""
    name = (atlas_of(file) + (file.desc or "")).replace("Schaefer2018", "Schaefer")
    size = re.search(r"(\d+)Parcels", name) or re.search(r"(?:Schaefer|DiFuMo|MIST)(\d+)", name)
    if size:
        return int(size[1])
    return next((size for start, size in _SIZES.items() if name.startswith(start)), None)
