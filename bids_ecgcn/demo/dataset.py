"""Write the simulated subjects as fMRIPrep would."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nb
import numpy as np
import pandas as pd
from isal import igzip
from scipy.ndimage import binary_closing, binary_fill_holes

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_bytes, write_json, write_table, write_text
from bids_ecgcn.demo import signals
from bids_ecgcn.demo.phantom import phantom
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.atlases.spaces import NLIN2009

MARKER = ".bids_ecgcn_demo"


@dataclass(frozen=True, eq=False)
class Simulation:
    root: Path  # INPUT_DIR
    atlas: str  # For --atlas
    planted: pd.DataFrame  # source, target, control, patient: the mean weights that differ
    series: dict[str, Array]  # Each subject's true (volume, region) signals


@dataclass(frozen=True, eq=False)
class Head:
    rows: Array  # Each voxel's region, or -1
    brain: Array
    affine: Array
    space: str


def claim(folder: Path) -> None:
    """Mark a new or empty folder as the demo's own, and refuse any other."""
    if folder.exists() and not (folder / MARKER).is_file() and any(folder.iterdir()):
        raise InputError(f"{folder} holds files that are not the demo's; name a new folder.")
    write_text(
        folder / MARKER, "Simulated data. bids-ecgcn-tools demo may overwrite this folder.\n"
    )


def simulate(
    root: Path,
    subjects: int = 40,
    volumes: int = 240,
    voxel: float = 8,
    atlas: str | None = None,
    seed: int = 0,
) -> Simulation:
    """Write a data set with `voxel` mm images; odd-numbered subjects are controls.

    `atlas` is anything that `--atlas` takes, and is painted in its own space. By default a phantom
    atlas of 24 regions is painted, and saved under sourcedata/ with the planted connections.
    """
    claim(root)
    spec = str(atlas or _write_phantom(root / "sourcedata", voxel))
    head, regions = _head(spec, voxel)
    rng = np.random.default_rng(seed)
    names = regions["name"].to_numpy()
    network = signals.Network.draw(regions.get("network", regions["name"]).to_numpy(str), rng)
    planted = pd.DataFrame(
        [(names[s], names[t], *network.weights[:, s, t]) for s, t in network.planted],
        columns=["source", "target", "control", "patient"],
    )
    people = _participants(subjects, rng)
    series, symptoms = {}, []
    for number, (person, group) in enumerate(people[["participant_id", "group"]].to_numpy()):
        rng = np.random.default_rng([seed, number + 1])
        series[person] = network.series(group == "patient", volumes, rng)
        _write_run(root / person / "func" / f"{person}_task-rest", head, series[person], rng)
        symptoms.append(network.symptoms(series[person], rng))
    _write_descriptions(root, people.assign(symptoms=symptoms), planted)
    return Simulation(root, spec, planted, series)


def _write_phantom(folder: Path, voxel: float) -> Path:
    labels, affine, regions = phantom(voxel)
    stem = f"tpl-{NLIN2009}_atlas-Phantom_dseg"
    _write_image(folder / f"{stem}.nii.gz", labels, affine)
    credit = {"Name": "Phantom", "License": "MIT", "Description": "A simulated atlas."}
    write_table(folder / f"{stem}.tsv", regions, credit)
    return folder / f"{stem}.nii.gz"


def _head(spec: str, voxel: float) -> tuple[Head, pd.DataFrame]:
    parcellation = load_atlas(spec)
    space = parcellation.space or NLIN2009
    affine = np.diag([voxel, voxel, voxel, 1.0])
    affine[:3, 3] = (-76 - voxel, -112 - voxel, -48 - 3 * voxel)
    shape = [int(extent // voxel) + 5 for extent in (144, 180, 132)]
    rows = parcellation.on_grid(space, shape, affine).rows
    brain = binary_fill_holes(binary_closing(rows >= 0, iterations=2) | (rows >= 0))
    return Head(rows, brain, affine, space), parcellation.atlas.regions


def _participants(subjects: int, rng: np.random.Generator) -> pd.DataFrame:
    """Each site has both groups, and age and sex are drawn alike for both."""
    numbers = np.arange(subjects)
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{number + 1:02d}" for number in numbers],
            "group": np.where(numbers % 2, "patient", "control"),
            "age": rng.integers(20, 61, subjects),
            "sex": rng.choice(["F", "M"], subjects),
            "site": np.where(numbers // 2 % 2, "South", "North"),
        }
    )


def _write_descriptions(root: Path, people: pd.DataFrame, planted: pd.DataFrame) -> None:
    description = {
        "Name": "Simulated fMRIPrep output",
        "BIDSVersion": "1.11.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "bids_ecgcn", "Version": __version__}],
        "Simulated": True,
    }
    write_json(root / "dataset_description.json", description)
    write_table(root / "participants.tsv", people, {"age": {"Units": "year"}})
    meaning = (
        "The connections whose mean weight, from source to target, differs between the groups."
    )
    write_table(root / "sourcedata/planted.tsv", planted, {"Description": meaning})


def _write_run(stem: Path, head: Head, series: Array, rng: np.random.Generator) -> None:
    volumes, regions = series.shape
    table = signals.confounds(volumes, rng)
    write_table(Path(f"{stem}_desc-confounds_timeseries.tsv"), table, {})
    signal = 1000 + 10 * series + 10 * signals.nuisance(table, regions, rng)
    signal = np.column_stack([signal, table["white_matter"]])  # Row -1 takes the last column
    signal[: signals.DUMMY_VOLUMES] *= 1.2
    rows = head.rows[head.brain]
    bold = np.zeros((*head.rows.shape, volumes), np.int16, order="F")
    for volume, values in enumerate(signal):
        bold[..., volume][head.brain] = np.rint(values[rows] + rng.normal(0, 8, len(rows)))
    prefix = f"{stem}_space-{head.space}"
    _write_image(Path(f"{prefix}_desc-brain_mask.nii.gz"), head.brain.astype(np.uint8), head.affine)
    _write_image(Path(f"{prefix}_desc-preproc_bold.nii.gz"), bold, head.affine)
    sidecar = {"RepetitionTime": signals.REPETITION_TIME, "SliceTimingCorrected": True}
    write_json(Path(f"{prefix}_desc-preproc_bold.json"), {**sidecar, "TaskName": "rest"})


def _write_image(path: Path, values: Array, affine: Array) -> None:
    image = nb.Nifti1Image(values, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = signals.REPETITION_TIME
    write_bytes(path, igzip.compress(image.to_bytes(), 1, mtime=0))
