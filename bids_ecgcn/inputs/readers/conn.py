"""Read the CONN toolbox's ROI files, as its conn_process.m writes them.

- `results/preprocessing/ROI_Subject*_Condition000.mat` has every denoised volume. `data` is a cell
  with each ROI's series, and `data_sessions` numbers the runs.
- `Condition001` and on have no `data_sessions`. Their `conditionweights` are zero outside the
  condition, and the first-level covariates follow the ROIs, with NaN for coordinates.
- `data/ROI_Subject*_Session*.mat` has the same layout, but is not denoised.
- `results/firstlevel/*/resultsROI_Subject*_Condition*.mat` has Fisher's `Z`, as (source, target).
  The sources are also the first targets.

One file can hold several atlases and runs. `parts` lists them, and `read_part` reads one.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.names import label
from bids_ecgcn.inputs.readers import matlab
from bids_ecgcn.inputs.readers.arrays import Kind, Numbers
from bids_ecgcn.inputs.sources import reading

# The files to propose, the best first
FILE_NAMES = (r"ROI_Subject(\d+)_Condition000\.mat", r"resultsROI_Subject(\d+)_Condition\d+\.mat")
TISSUES = ("grey matter", "gray matter", "white matter", "csf")
SINGLE_ROIS = "rois"  # The atlas of those that belong to none

_LAYOUTS = ({"data", "names", "xyz"}, {"Z", "names", "names2"})
_DESCRIPTION = ("names", "xyz", "data_sessions", "conditionsnames", "conditionsweights")
_NETWORK = r"^networks\.(\w+)\."
_SIDE = r"\((L|R)\)|(?<= )([lrLR])\b"  # As in `LP (L)`, and in `FP r (Frontal Pole Right)`

Variables = Mapping[str, Any]


def is_conn(path: Path) -> bool:
    if path.suffix.lower() != ".mat":
        return False
    with reading(path):
        held = matlab.variable_names(path)
    return any(layout <= held for layout in _LAYOUTS)


def parts(path: Path) -> list[dict[str, str]]:
    """The entities of each atlas and run in a file. Empty unless it is a readable one of CONN's."""
    with suppress(InputError), reading(path):  # Its run will fail when it is read.
        if is_conn(path):
            variables = matlab.read_variables(path, _DESCRIPTION)
            atlases = dict.fromkeys(filter(None, _atlases(variables)))
            return [{"atlas": atlas, **run} for atlas in atlases for run in _runs(variables)]
    return []


def read_part(path: Path, entities: Mapping[str, str]) -> Numbers:
    """One atlas's (volume, region) series in one run, or its (region, region) matrix."""
    with reading(path):
        variables = matlab.read_variables(path, (*_DESCRIPTION, "data", "conditionweights", "Z"))
        atlases = _atlases(variables)
        known = list(dict.fromkeys(filter(None, atlases)))
        if not known:
            raise InputError(f"{path.name} has no ROI but the tissues; add an atlas in CONN.")
        atlas = entities.get("atlas", known[0])
        if atlas not in known:
            raise InputError(f"{path.name} has no atlas {atlas}, only {listing(known)}.")
        chosen = [position for position, own in enumerate(atlases) if own == atlas]
        names = [variables["names"][position] for position in chosen]
        regions = _regions(names, _coordinates(variables)[chosen])
        if "Z" in variables:
            values = _sources(path, variables)[np.ix_(chosen, chosen)]
            return Numbers(values, columns=names, kind=Kind.FISHER_Z, regions=regions)
        series = _series(path, variables, chosen, entities)
        marked = "data_sessions" in variables  # Else runs are joined at unknown places.
        return Numbers(series, columns=names, kind=Kind.SERIES, regions=regions, gaps_known=marked)


def _atlases(variables: Variables) -> list[str]:
    """Each ROI's atlas, which its name starts with. Empty for tissues and covariates."""
    names = variables["names"]
    starts = [label(name.partition(".")[0], "atlas") if "." in name else "" for name in names]
    sizes = Counter(starts)
    placed = [np.isfinite(centre).all() for centre in _coordinates(variables)]
    atlases = []
    for name, start, has_place in zip(names, starts, placed, strict=True):
        if start and sizes[start] > 1:
            atlases.append(start)
        elif name.lower().startswith(TISSUES) or ("xyz" in variables and not has_place):
            atlases.append("")
        else:
            atlases.append(SINGLE_ROIS)
    return atlases


def _coordinates(variables: Variables) -> Array:
    """(ROI, 3) in mm, with NaN where there are none."""
    found = np.full((len(variables["names"]), 3), np.nan)
    for row, place in zip(found, variables.get("xyz", ()), strict=False):
        if np.size(place) == 3:
            row[:] = np.ravel(place)
    return found


def _regions(names: list[str], coordinates: Array) -> pd.DataFrame:
    """What the file says of its regions, under the columns of `Atlas.regions`."""
    texts = pd.Series(names, dtype="str")
    sides = texts.str.extract(_SIDE)
    regions = pd.DataFrame(coordinates.round(2), columns=["x", "y", "z"])
    regions.insert(0, "hemisphere", sides[0].fillna(sides[1]).str.upper())
    regions.insert(0, "network", texts.str.extract(_NETWORK)[0])
    return regions.dropna(axis=1, how="all")


def _runs(variables: Variables) -> list[dict[str, str]]:
    """The entities of each run. CONN calls a run a session, and a visit a condition."""
    of_volume = np.ravel(variables.get("data_sessions", [1]))
    numbers = np.unique(of_volume)
    visits = [_visit(variables, of_volume == number) for number in numbers]
    runs = []
    for number, visit in zip(numbers, visits, strict=True):
        run = {"ses": visit} if all(visits) else {}
        if len(numbers) > 1:
            run["run"] = str(int(number))
        runs.append(run)
    return runs


def _visit(variables: Variables, in_run: Array) -> str:
    """The one condition of several that a run belongs to, such as `pre`; or else empty."""
    names = variables.get("conditionsnames", ())
    if len(names) < 2:
        return ""
    own = []
    for name, weights in zip(names, variables.get("conditionsweights", ()), strict=False):
        inside = np.ravel(weights[0]) > 0 if len(weights) else np.empty(0, bool)
        if len(inside) == len(in_run) and inside[in_run].any():
            own.append(name)
    if len(own) > 1:  # CONN's default condition spans all runs.
        own = [name for name in own if not re.fullmatch("rest", name, re.IGNORECASE)]
    return label(own[0], "ses") if len(own) == 1 else ""


def _series(
    path: Path, variables: Variables, chosen: list[int], entities: Mapping[str, str]
) -> Array:
    if not {"data_sessions", "conditionweights", "conditionsweights"} & variables.keys():
        raise InputError(
            f"{path.name} is from before CONN's denoising. Run that step, and give the files "
            "results/preprocessing/ROI_Subject{subject}_Condition000.mat."
        )
    cells = [variables["data"][position] for position in chosen]
    series = np.full((max(map(len, cells)), len(cells)), np.nan)
    for column, cell in zip(series.T, cells, strict=True):
        if cell.size:
            column[:] = cell[:, 0]  # The mean. Any further columns are principal components.
    if "conditionweights" in variables:
        inside = np.ravel(variables["conditionweights"][0]) > 0
        series[~inside] = np.nan
    of_volume = np.ravel(variables.get("data_sessions", [1]))
    if len(np.unique(of_volume)) == 1:
        return series
    return series[of_volume == int(entities.get("run", of_volume[0]))]


def _sources(path: Path, variables: Variables) -> Array:
    """The connections among the sources."""
    values = variables["Z"]
    count = len(variables["names"])
    if values.ndim != 2:
        raise InputError(
            f"{path.name} holds everyone's matrices; give CONN's files of single subjects, "
            "resultsROI_Subject{subject}_Condition001.mat."
        )
    return values[:count, :count]
