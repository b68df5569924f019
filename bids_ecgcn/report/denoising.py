"""How much of a run's signal follows its motion, before and after each strategy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.report import formats
from bids_ecgcn.report.tables import Column, Table, table
from bids_ecgcn.signal.motion import dvars
from bids_ecgcn.store.records import RunRecord, Status

COLUMNS = (
    Column("stage", "Signal"),
    Column("regressors", "Regressors", formats.count),
    Column("freedom", "Degrees of freedom", formats.count),
    Column("dvars", "Mean DVARS", formats.significant),
    Column("with_motion", "DVARS with FD (r)", formats.fixed),
    Column("connectivity", "Mean correlation", formats.fixed),
)


def raw_dvars(arrays: Mapping[str, Array], record: RunRecord) -> Array:
    """Over the censored volumes too, which are the ones that show what motion does."""
    return dvars(arrays["raw"], _steady(arrays, record))


def before_and_after(
    output_dir: Path, arrays: Mapping[str, Array], records: Sequence[RunRecord]
) -> Table | None:
    """`records` has one run and atlas under each strategy, and `arrays` is the first one's QC."""
    denoised = [each for each in records if each.denoising and not each.denoising.raw]
    if "raw" not in arrays or not denoised:
        return None
    moved = arrays.get("framewise_displacement", np.full(len(arrays["raw"]), np.nan))
    before = _figures(arrays["raw"], _steady(arrays, denoised[0]), moved)
    rows = [{"stage": "Before denoising", **before}]
    for record in denoised:
        quality, path = record.quality, record.data_path(output_dir)
        assert record.denoising is not None
        state = "" if record.status is Status.DONE else f" ({record.status})"
        row: dict[str, Any] = {"stage": f"After {record.denoising.name}{state}"}
        row["freedom"] = quality.degrees_of_freedom
        row["regressors"] = len(quality.confound_columns or ()) or None
        if path and record.is_intact(path):
            series = record.read_data(output_dir)[0]
            row |= _figures(series, np.any(np.isfinite(series), axis=1), moved)
        rows.append(row)
    return table(pd.DataFrame(rows), COLUMNS)


def _steady(arrays: Mapping[str, Array], record: RunRecord) -> Array:
    return np.arange(len(arrays["raw"])) >= (record.quality.dummy_volumes or 0)


def _figures(series: Array, used: Array, displacement: Array) -> dict[str, float]:
    changes = pd.DataFrame({"dvars": dvars(series, used), "moved": displacement})
    figures = {"dvars": changes["dvars"].mean(), "with_motion": changes.corr().iloc[0, 1]}
    values = series[used][:, np.isfinite(series[used]).all(axis=0)].astype(float)
    values = values[:, np.ptp(values, axis=0) > 0] if len(values) else values
    if (regions := values.shape[1]) > 1 and len(values):
        # The variance of the summed z-scores is the sum of all correlations.
        total = ((values - values.mean(axis=0)) / values.std(axis=0)).sum(axis=1).var()
        figures["connectivity"] = (total - regions) / (regions * (regions - 1))
    return figures
