"""Open a run's images, whatever their format, and settle its repetition time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import Parcellation
from bids_ecgcn.inputs.bids.discovery import CIFTI, GIFTI
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.confounds import Confounds
from bids_ecgcn.inputs.readers.images import VolumeSeries
from bids_ecgcn.inputs.readers.surfaces import CiftiSeries, GiftiSeries
from bids_ecgcn.inputs.sources import PLAUSIBLE_TR, read_sidecars, sidecar_repetition_time
from bids_ecgcn.signal.means import Means

Bold = VolumeSeries | GiftiSeries | CiftiSeries
# Writers that lose the TR leave this in the header, so it is no evidence.
_UNSET_TR = 1.0


def open_bold(run: Run) -> Bold:
    if run.data[0].extension == CIFTI:
        return CiftiSeries(run)
    return GiftiSeries(run) if run.data[0].extension == GIFTI else VolumeSeries(run)


class SharedImage:
    """A run's image under several atlases. One reading serves all that are yet to ask."""

    def __init__(self, run: Run, parcellations: Sequence[Parcellation]) -> None:
        self.run, self.parcellations = run, list(parcellations)
        self._read: dict[tuple[Parcellation, bytes], Means] = {}

    @cached_property
    def bold(self) -> Bold:
        return open_bold(self.run)

    @cached_property
    def confounds(self) -> Confounds | None:
        path, sidecar = map(self.run.companions.get, ("confounds", "confounds sidecar"))
        return Confounds.read(path, self.bold.volumes, sidecar) if path else None

    def means(self, parcellation: Parcellation, kept: Array) -> Means:
        if (parcellation, kept.tobytes()) not in self._read:
            waiting = self.parcellations[self.parcellations.index(parcellation) :]
            for each, means in zip(waiting, self.bold.means(waiting, kept), strict=True):
                self._read[each, kept.tobytes()] = means
        return self._read[parcellation, kept.tobytes()]


def timing(run: Run, bold: Bold, needed: bool) -> Mapping[str, Any]:
    """Fields of `Quality`: the TR (None if unknown and not `needed`), its source, slice timing."""
    name, metadata = run.data[0].path.name, read_sidecars(run.sidecars)
    seconds, source = sidecar_repetition_time(metadata, name), "sidecar"
    if seconds is None and "VolumeTiming" in metadata:
        raise InputError(f"{name} has VolumeTiming; only evenly spaced volumes can be used.")
    if seconds is None:
        header, source = bold.header_repetition_time(), "header"
        if header and header != _UNSET_TR and PLAUSIBLE_TR[0] <= header <= PLAUSIBLE_TR[1]:
            seconds = round(header, 6)
        elif needed:
            raise InputError(
                f"{name} has no RepetitionTime in a JSON sidecar, and its header's "
                f"({header or 'none'}) cannot be trusted; add the sidecar, with seconds."
            )
    return {
        "repetition_time": seconds,
        "repetition_time_source": source if seconds else None,
        "slice_timing_corrected": metadata.get("SliceTimingCorrected"),
    }
