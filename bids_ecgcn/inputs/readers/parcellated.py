"""Regional series that another tool has denoised: XCP-D, giga_connectome or any BIDS-named TSV."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import from_text
from bids_ecgcn.inputs.bids.runs import Run, atlas_of
from bids_ecgcn.inputs.sources import read_numbers, read_sidecars, sidecar_repetition_time

MAX_REGIONS = 2000
# A region that lacks more of the volumes is dropped; otherwise those volumes are.
MAX_MISSING_SHARE = 0.1
LONGEST_RISE = 50  # Volumes
_COUNTERS = ("", "unnamed: 0", "index", "time", "t", "tr", "volume", "frame", "timepoint", "onset")
_SCRUBBED = "NumberOfVolumesDiscardedByMotionScrubbing"


@dataclass(frozen=True, eq=False)
class Parcellated:
    names: list[str]
    series: Array  # (volume, region), with NaN for dropped volumes and missing regions
    repetition_time: float | None
    displacement: Array | None
    mean_fd: float | None
    gaps_known: bool
    regions_known: bool


def read_parcellated(run: Run, generator: str) -> Parcellated:
    """Read a run, and put back the volumes that were censored where their places are known."""
    file, metadata = run.data[0], read_sidecars(run.sidecars)
    names, values = _read_regions(file.path)
    giga = "giga" in generator or ("ConfoundRegressors" in metadata and "seg" in file.entities)
    if outliers := run.companions.get("outliers"):
        values, gaps_known = _uncensored(values, file.path, outliers), True
    elif giga or _SCRUBBED in metadata:
        gaps_known = metadata.get(_SCRUBBED) == 0
    else:
        xcp = "xcp" in generator or "motion" in run.companions
        gaps_known = not xcp and metadata.get("CensoringKnown") is not False
    displacement = _displacement(run.companions.get("motion"))
    by_position = giga and names == [str(n) for n in range(len(names))]
    return Parcellated(
        names,
        _tidied(values),
        sidecar_repetition_time(metadata, file.path.name),
        displacement if displacement is not None and len(displacement) == len(values) else None,
        _mean_fd(displacement, metadata),
        gaps_known,
        _is_whole(atlas_of(file), names) if by_position else metadata.get("RegionsKnown", True),
    )


def _read_regions(path: Path) -> tuple[list[str], Array]:
    header, values = read_numbers(path)
    regions = np.array([bool(name) for name in header], bool) | np.isfinite(values).any(axis=0)
    regions &= [not _counts_up(*each) for each in zip(header, values.T, strict=True)]
    names = [from_text(name) for name, is_region in zip(header, regions, strict=True) if is_region]
    if len(names) > MAX_REGIONS:
        raise InputError(f"{path.name} has {len(names):,} regions; the limit is {MAX_REGIONS:,}.")
    numbers = all(re.fullmatch(r"[-+.\de]+|n/a|nan", name, re.IGNORECASE) for name in names)
    if "" in names or (numbers and not all(re.fullmatch(r"\d+(\.0)?", name) for name in names)):
        raise InputError(f"The first line of {path.name} must name every region; add a header.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path.name} names {listing(repeated)} twice; give each region one name.")
    return names, values[:, regions]


def _counts_up(name: str, column: Array) -> bool:
    """An index or a time, wherever it stands: no signal is a straight line, or rises for long."""
    steps = np.diff(column[np.isfinite(column)])
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return (
        name.lower() in _COUNTERS or len(steps) > LONGEST_RISE or np.allclose(steps, steps[0], 0.01)
    )


def _uncensored(values: Array, path: Path, outliers: Path) -> Array:
    """XCP-D either leaves outliers out or interpolates them. Both become rows of NaN."""
    header, flags = read_numbers(outliers)
    column = header.index("framewise_displacement") if "framewise_displacement" in header else 0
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
    header = [name.partition("_hash-")[0] for name in header]  # XCP-D's multiverse layout
    # XCP-D censors on the filtered trace where it has made one.
    names = [
        n for n in ("framewise_displacement_filtered", "framewise_displacement") if n in header
    ]
    return values[:, header.index(names[0])] if names else None


def _mean_fd(displacement: Array | None, metadata: Mapping[str, Any]) -> float | None:
    if displacement is not None and np.isfinite(displacement).any():
        return float(displacement[np.isfinite(displacement)].mean())
    stated = metadata.get("MeanFramewiseDisplacement")
    return float(stated) if isinstance(stated, int | float) and np.isfinite(stated) else None


def _is_whole(atlas: str, names: list[str]) -> bool:
    """Columns numbered by position are known regions only when none of the atlas's is absent."""
    size = re.search(r"(?:Schaefer(?:2018)?|DiFuMo|MIST)(\d+)|(\d+)Parcels", atlas, re.IGNORECASE)
    return size is not None and int(size[1] or size[2]) == len(names)
