"""Tiny fMRIPrep-style data sets whose right answers are known."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import nibabel as nb
import numpy as np
import pandas as pd

from bids_ecgcn.participant.level import run_participant
from bids_ecgcn.settings import CommonSettings, ParticipantSettings
from bids_ecgcn.store.runs import read_status
from bids_ecgcn.store.scans import load_outputs

SPACE = "space-MNI152NLin6Asym"
MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
BASIC = [*MOTION, "white_matter", "csf"]
AFFINE = np.diag([4.0, 4.0, 4.0, 1.0])
# Four slabs along x, between two of background
LABELS = np.repeat([0, 1, 1, 2, 2, 3, 3, 4, 4, 0], 16).reshape(10, 4, 4).astype("i2")


def save(path, data, affine=AFFINE, kind=nb.Nifti1Image, tr=2.0):
    image = kind(data, affine, dtype=data.dtype)
    if data.ndim == 4:
        image.header["pixdim"][4] = tr
    image.header.set_xyzt_units("mm", "sec")
    nb.save(image, path)


def confounds(volumes=100, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(volumes, 9)), columns=[*BASIC, "global_signal"])
    table["framewise_displacement"] = [np.nan, *[0.1] * (volumes - 1)]
    return table


def voxels(volumes=100, seed=0):
    rng = np.random.default_rng(seed + 1000)
    signal = 10 * rng.normal(size=(5, volumes))
    return (1000 + signal[LABELS] + rng.normal(size=(*LABELS.shape, volumes))).astype("f4")


def means(data, use=True):
    """The oracle: (volume, region) means, straight from the array."""
    return np.column_stack([data[(n == LABELS) & use].mean(0, dtype=float) for n in range(1, 5)])


@dataclass
class Written:
    data: np.ndarray
    bold: Path
    sidecar: Path
    mask: Path
    confounds: Path


@dataclass
class Tree:
    base: Path
    folder: str = "in"
    description: dict = field(default_factory=dict)

    def __post_init__(self):
        self.root, self.out = self.base / self.folder, self.base / "out"
        self.root.mkdir(parents=True)
        description = {"Name": "x", "DatasetType": "derivative", **self.description}
        (self.root / "dataset_description.json").write_text(json.dumps(description))
        self.atlas = self.base / f"atlas-Toy_{SPACE}_dseg.nii"
        save(self.atlas, LABELS)
        self.atlas.with_suffix(".tsv").write_text("index\tname\n1\ta\n2\tb\n3\tc\n4\td\n")

    def path(self, name):
        levels = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
        folder = self.root.joinpath(*levels, "func")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    def add_confounds(self, name, table):
        path = self.path(f"{name}_desc-confounds_timeseries.tsv")
        table.to_csv(path, sep="\t", index=False, na_rep="n/a")
        return path

    def add(self, name="sub-01_task-rest", data=None, table=None, space=SPACE, seed=0, **saving):
        data = voxels(seed=seed) if data is None else data
        table = confounds(data.shape[3], seed) if table is None else table
        ends = ("preproc_bold.nii.gz", "preproc_bold.json", "brain_mask.nii.gz")
        bold, sidecar, mask = (self.path(f"{name}_{space}_desc-{end}") for end in ends)
        save(bold, data, **saving)
        save(mask, np.ones(data.shape[:3], "u1"), saving.get("affine", AFFINE))
        sidecar.write_text('{"RepetitionTime": 2.0}')
        return Written(data, bold, sidecar, mask, self.add_confounds(name, table))

    def add_series(self, name, values, header="abcd", sidecar=None):
        path = self.path(f"{name}_timeseries.tsv")
        table = pd.DataFrame(values, columns=list(header))
        table.to_csv(path, sep="\t", index=False, na_rep="n/a")
        if sidecar is not None:
            path.with_suffix(".json").write_text(json.dumps(sidecar))
        return path

    def run(self, input_dir=None, **options):
        images = any(self.root.rglob("sub-*.nii*"))
        defaults = {"nprocs": 1, "no_reports": True} | ({"atlas": self.atlas} if images else {})
        settings = ParticipantSettings(**defaults | options)
        return run_participant(input_dir or self.root, self.out, settings)

    def load(self, **options):
        return load_outputs(self.out, CommonSettings(**options))

    def series(self, **options):
        """Run, and return the first scan's series."""
        summary = self.run(**options)
        assert not summary.failed and not summary.excluded, summary
        return self.load().scans["sub-01"][0].series

    def failure(self, **options):
        (reason,) = self.run(**options).failed.values()
        return reason

    def facts(self, subject="sub-01"):
        return read_status(self.out, subject).runs[0].quality.facts()


def contents(folder):
    """Every visible file's bytes, less the date of an analysis, by relative path."""
    files = [path for path in folder.rglob("[!.]*") if path.is_file() and ".work" not in path.parts]
    undated = partial(re.sub, rb'"Date": "[^"]*"', b"")
    return {str(path.relative_to(folder)): undated(path.read_bytes()) for path in files}
