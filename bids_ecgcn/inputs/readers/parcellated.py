"""Regional series that another tool has denoised, with what that tool says of the run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.discovery import MATRICES
from bids_ecgcn.inputs.bids.names import BidsFile
from bids_ecgcn.inputs.bids.runs import Run, atlas_of
from bids_ecgcn.inputs.readers.matrices import correlations
from bids_ecgcn.inputs.readers.regional import read_regional, without_hash
from bids_ecgcn.inputs.sources import read_numbers, read_sidecars, sidecar_repetition_time
from bids_ecgcn.settings.participant import SeriesFormat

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


@dataclass(frozen=True, eq=False)
class Parcellated:
    names: list[str]
    series: Array  # (volume, region), with NaN for dropped volumes and missing regions
    repetition_time: float | None
    displacement: Array | None
    mean_fd: float | None
    gaps_known: bool
    regions_known: bool
    matrix: str | None = None  # What the file held, if `series` is a ready-made correlation matrix


def read_parcellated(run: Run, generator: str, given: SeriesFormat) -> Parcellated:
    """Read a run, and put back the volumes that were censored where their places are known."""
    file, metadata = run.data[0], read_sidecars(run.sidecars)
    table = read_regional(file.path, given.time_axis)
    names, values = table.names, table.values
    displacement = _displacement(run.companions.get("motion"))
    giga = "giga" in generator or ("ConfoundRegressors" in metadata and "seg" in file.entities)
    by_position = giga and names == [str(n) for n in range(len(names))]
    known = _stated_size(file) == len(names) if by_position else metadata.get("RegionsKnown", True)
    seconds = sidecar_repetition_time(metadata, file.path.name) or table.repetition_time or given.tr
    mean_fd = _mean_fd(displacement, metadata)
    if table.is_matrix and file.suffix == "timeseries":
        raise InputError(f"{file.path.name} holds a matrix and no series; name it *_relmat.tsv.")
    if table.is_matrix or file.suffix in MATRICES:
        values, held = correlations(values, file.path.name)
        return Parcellated(names, values, seconds, None, mean_fd, False, known, held)
    if outliers := run.companions.get("outliers"):
        values, gaps_known = _uncensored(values, file.path, outliers), True
    elif _SCRUBBED in metadata:
        gaps_known = metadata[_SCRUBBED] == 0
    elif giga:
        gaps_known = "scrubbing" not in (file.desc or "scrubbing").lower()
    elif "xcp" in generator or "motion" in run.companions:
        # XCP-D writes no outliers when it censors nothing, but the motion of every volume.
        gaps_known = displacement is not None and len(displacement) == len(values)
    else:
        gaps_known = metadata.get("CensoringKnown") is not False
    trace = displacement if displacement is not None and len(displacement) == len(values) else None
    return Parcellated(names, _tidied(values), seconds, trace, mean_fd, gaps_known, known)


def _uncensored(values: Array, path: Path, outliers: Path) -> Array:
    """XCP-D either leaves outliers out or interpolates them. Both become rows of NaN."""
    header, flags = read_numbers(outliers)
    header = list(map(without_hash, header))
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


def _displacement(motion: Path | None) -> Array | None:
    if motion is None:
        return None
    header, values = read_numbers(motion)
    header = list(map(without_hash, header))
    # XCP-D censors on the filtered trace where it has made one.
    names = [n for n in (f"{_FD}_filtered", _FD) if n in header]
    return values[:, header.index(names[0])] if names else None


def _mean_fd(displacement: Array | None, metadata: Mapping[str, Any]) -> float | None:
    if displacement is not None and np.isfinite(displacement).any():
        return float(displacement[np.isfinite(displacement)].mean())
    stated = metadata.get("MeanFramewiseDisplacement", metadata.get("FDMean"))
    return float(stated) if isinstance(stated, int | float) and np.isfinite(stated) else None


def _stated_size(file: BidsFile) -> int | None:
    """Columns numbered by position are known regions only when none of the atlas's is absent."""
    name = (atlas_of(file) + (file.desc or "")).replace("Schaefer2018", "Schaefer")
    size = re.search(r"(\d+)Parcels", name) or re.search(r"(?:Schaefer|DiFuMo|MIST)(\d+)", name)
    if size:
        return int(size[1])
    return next((size for start, size in _SIZES.items() if name.startswith(start)), None)
