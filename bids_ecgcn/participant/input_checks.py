"""Refuse input that a call would misread, and say which option reads it."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import Dataset, Subject
from bids_ecgcn.inputs.bids.proposal import advice
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.readers.regional import Transposed, read_regional
from bids_ecgcn.settings.option import flag
from bids_ecgcn.settings.participant import OF_FILES, ParticipantSettings
from bids_ecgcn.store import status

FILES_TRIED = 8
FEW_REGIONS, FEW_FILES = 0.05, 0.2  # As shares
_FLAGGED = re.compile(r"20\.(1\.[0-3]|2\.[01])(?!\d)")
log = logging.getLogger(__name__)


def check_input(
    dataset: Dataset, subjects: Sequence[Subject], settings: ParticipantSettings, output_dir: Path
) -> None:
    found = [run for subject in subjects for run in subject.found]
    if any(run.images for run in found):
        _check_for_images(dataset, settings)
    elif dataset.pattern and not subjects:
        remedy = advice(dataset.root) or "check it against the files' paths within that folder."
        raise InputError(f"--pattern {settings.pattern} finds no file in {dataset.root}; {remedy}")
    elif not any(run.series for run in found):
        # Inputs may have been deleted once their runs were finished.
        finished = any(status.results(output_dir, subject.name) for subject in subjects)
        if not finished and not dataset.derivatives and (remedy := advice(dataset.root)):
            raise InputError(f"{dataset.root} is not laid out as a BIDS derivative; {remedy}")
    if not subjects:
        raise InputError(
            f"{dataset.root} has no sub-* folder to take, of fMRIPrep's output or of "
            f"*_timeseries.tsv files; {dataset.remedy}"
        )


def _check_for_images(dataset: Dataset, settings: ParticipantSettings) -> None:
    if given := [flag(name) for name in settings.chosen() if name in OF_FILES]:
        raise InputError(
            f"{listing(given)} cannot apply to images, whose sidecars give the TR; leave that out."
        )
    if dataset.generator == "fmriprep" and _FLAGGED.match(dataset.version):
        log.warning(
            "fMRIPrep's authors have flagged version %s: its BOLD in a standard space can be "
            "wrong. Check each subject's atlas alignment, or rerun with 20.2.2 or later.",
            dataset.version,
        )


def check_time_axis(runs: Sequence[Run], settings: ParticipantSettings) -> None:
    """Refuse the whole call if a few of its files show that they are transposed."""
    files = [run.data[0] for run in runs if run.atlas == runs[0].atlas and run.parcellated]
    paths = [file.path for file in files if file.matched]
    tried = paths[:: max(1, len(paths) // FILES_TRIED)]
    shapes, errors = {}, []
    for path in tried:
        with suppress(InputError, OSError):  # That run will fail on its own.
            try:
                shapes[path] = read_regional(path, settings.time_axis).values.shape
            except Transposed as error:
                errors.append(error)
    if len(errors) > len(tried) / 2:
        raise errors[0]
    if _vary_in_regions(list(shapes.values())):
        narrow, *_, wide = sorted(shapes, key=shapes.__getitem__)
        raise Transposed.of(
            f"{narrow.name} looks transposed: it would have {shapes[narrow][1]} regions and "
            f"{wide.name} {shapes[wide][1]}, both in {shapes[wide][0]} volumes",
            settings.time_axis,
        )


def _vary_in_regions(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Scans differ in length, and not in their regions, though a few files may lack a few."""
    if len({volumes for volumes, _ in shapes}) != 1:
        return False
    regions = np.array([count for _, count in shapes])
    return bool(np.mean(np.abs(regions / np.median(regions) - 1) > FEW_REGIONS) > FEW_FILES)
