"""Simulate a small fMRIPrep data set whose true connections are known.

Regional signals follow a linear structural equation model, in which three connections differ
between patients and controls. They are mixed with motion and tissue confounds, painted into the
regions of an atlas, and written under fMRIPrep's names.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import nibabel as nb
import numpy as np
import pandas as pd
from isal import igzip
from scipy.ndimage import binary_closing, binary_fill_holes

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_bytes, write_json, write_table, write_text
from bids_ecgcn.inputs.atlases import load_atlas
from bids_ecgcn.inputs.atlases.parcellation import NLIN2009

REPETITION_TIME = 2.0
DUMMY_VOLUMES = 2
MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
HEAD_RADIUS = 50  # mm, which turns radians into displacement
# The mean weight of each planted connection in controls, then in patients
PLANTED_WEIGHTS = ((0.1, 0.8), (0.1, 0.8), (0.8, 0.1))

# Region centres in the right hemisphere (mm), near where the real networks lie
CENTRES = {
    "Visual": {"Pole": (18, -95, 0), "Lateral": (45, -72, -5)},
    "Motor": {"Dorsal": (22, -25, 68), "Ventral": (58, -12, 28)},
    "Attention": {"Parietal": (26, -62, 56), "Frontal": (32, 4, 58)},
    "Limbic": {"Temporal": (45, 0, -22), "Orbital": (20, 42, -14)},
    "Control": {"Parietal": (52, -48, 40), "Frontal": (46, 32, 22)},
    "Default": {"Temporal": (62, -35, -6), "Frontal": (12, 54, 28)},
}
MIDDLE = np.array([0, -18, 8])
RADII = np.array([68, 86, 66])
CORNER = np.array([-76, -112, -48])
EXTENT = np.array([152, 188, 132])

MARKER = ".bids_ecgcn_demo"


@dataclass(frozen=True, eq=False)
class SimulatedNetwork:
    """Mean weights, as (group, source, target) with controls first, and the cells that differ."""

    weights: Array
    planted: list[tuple[int, int]]

    @classmethod
    def draw(cls, networks: Array, rng: np.random.Generator) -> Self:
        """Plant connections between networks, and chain each network's other regions.

        A planted connection shares no region with another connection. If it did, it would change
        that one's partial correlation too, and the list of true differences would be incomplete.
        """
        size = len(networks)
        weights = np.zeros((2, size, size))
        free = rng.permutation(size).tolist()
        planted = []
        for means in PLANTED_WEIGHTS[: size // 2]:
            source = free.pop(0)
            target = next((r for r in free if networks[r] != networks[source]), free[0])
            free.remove(target)
            weights[:, source, target] = means
            planted.append((source, target))
        for name in np.unique(networks):
            chain = [region for region in free if networks[region] == name]
            weights[:, chain[:-1], chain[1:]] = 0.5
        return cls(weights, planted)

    def series(self, patient: bool, volumes: int, rng: np.random.Generator) -> Array:
        """(volume, region): each region's own activity, plus its weighted sources."""
        means = self.weights[int(patient)]
        weights = means + (means != 0) * rng.normal(0, 0.15, means.shape)
        # Rare bursts make the activity positively skewed, which is what reveals direction.
        seconds = np.arange(0, 20, REPETITION_TIME)
        response = seconds**4 * np.exp(-seconds)
        bursts = rng.gamma(0.1, size=(len(means), volumes + len(response) - 1))
        own = standardised(np.array([np.convolve(row, response, "valid") for row in bursts]).T)
        return standardised(own @ np.linalg.inv(np.eye(len(means)) - weights))

    def symptoms(self, series: Array, rng: np.random.Generator) -> int:
        """A noisy rating, which is higher the more the planted connections are like a patient's."""
        towards_patients = np.sign(self.weights[1] - self.weights[0])
        likeness = (towards_patients * np.corrcoef(series.T)).sum()
        return max(0, round(15 + 10 * likeness + rng.normal(0, 4)))


def confounds(volumes: int, rng: np.random.Generator) -> pd.DataFrame:
    """fMRIPrep's main columns: a drifting head that now and then jerks, and tissue signals."""
    steps = rng.normal(0, rng.uniform(0.01, 0.035), (volumes, 6))
    jerks = rng.integers(DUMMY_VOLUMES + 1, volumes, rng.poisson(volumes / 60))
    steps[jerks] += rng.normal(0, 0.2, (len(jerks), 6))
    motion = np.cumsum(steps, axis=0) / np.repeat([1, HEAD_RADIUS], 3)
    table = pd.DataFrame(motion, columns=MOTION)
    tissues = ["csf", "white_matter", "global_signal"]
    slow = standardised(rng.normal(size=(volumes, 2)).cumsum(axis=0))
    slow += 0.5 * rng.normal(size=slow.shape)
    table[tissues] = [1200, 900, 1000] + 4 * np.column_stack([slow, slow.mean(axis=1)])
    changes = table.diff().add_suffix("_derivative1")
    parts = [table, changes, (table**2).add_suffix("_power2"), (changes**2).add_suffix("_power2")]
    table = pd.concat(parts, axis=1)
    table["framewise_displacement"] = np.r_[np.nan, np.abs(steps[1:]).sum(axis=1)]
    for volume in range(DUMMY_VOLUMES):
        table[f"non_steady_state_outlier{volume:02d}"] = (np.arange(volumes) == volume).astype(int)
    return table


def nuisance(table: pd.DataFrame, regions: int, rng: np.random.Generator) -> Array:
    """(volume, region): a mix of the confounds, and spikes that only censoring removes."""
    sources = standardised(table[[*MOTION, "csf", "white_matter"]].to_numpy())
    mixed = standardised(sources @ rng.normal(0.5, 1, (sources.shape[1], regions)))
    jerked = (table["framewise_displacement"] > 0.5).to_numpy()
    return mixed + jerked[:, None] * rng.normal(-4, 2, mixed.shape)


def standardised(values: Array) -> Array:
    return (values - values.mean(axis=0)) / values.std(axis=0)


def phantom(voxel: float) -> tuple[Array, Array, pd.DataFrame]:
    """Labels on a grid of `voxel` mm, the grid's affine, and the region table."""
    affine = np.diag([voxel, voxel, voxel, 1.0])
    affine[:3, 3] = CORNER
    shape = tuple((EXTENT // voxel + 1).astype(int))
    points = np.moveaxis(np.indices(shape), 0, -1) * voxel + CORNER
    x, y, z = np.moveaxis((points - MIDDLE) / RADII, -1, 0)
    # An egg: narrower at the front, and flatter below.
    depth = np.sqrt((x / (1 - 0.12 * y)) ** 2 + y**2 + np.where(z < 0, 1.4 * z, z) ** 2)
    cortex = (depth > 0.65) & (depth <= 1)

    rows: list[tuple[int, str, str, str]] = []
    centres = []
    for side, sign in (("L", -1), ("R", 1)):
        for network, parts in CENTRES.items():
            for part, (across, forward, up) in parts.items():
                rows.append((len(rows) + 1, f"{side}H_{network}_{part}", network, side))
                centres.append((sign * across, forward, up))
    labels = np.zeros(cortex.shape, np.int16)
    labels[cortex] = np.linalg.norm(points[cortex][:, None] - centres, axis=-1).argmin(axis=1) + 1
    return labels, affine, pd.DataFrame(rows, columns=["index", "name", "network", "hemisphere"])


@dataclass(frozen=True, eq=False)
class Simulation:
    """What `simulate` wrote, and the truth behind it."""

    root: Path  # INPUT_DIR
    atlas: str  # For --atlas
    planted: pd.DataFrame  # source, target, control, patient: the mean weights that differ
    series: dict[str, Array]  # Each subject's true (volume, region) signals


@dataclass(frozen=True, eq=False)
class PhantomHead:
    """The grid that every subject's image is painted on."""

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
    network = SimulatedNetwork.draw(regions.get("network", regions["name"]).to_numpy(str), rng)
    planted = pd.DataFrame(
        [(names[s], names[t], *network.weights[:, s, t]) for s, t in network.planted],
        columns=["source", "target", "control", "patient"],
    )
    people = _participants(subjects, rng)
    series = {}
    symptoms = []
    for number, (person, group) in enumerate(people[["participant_id", "group"]].to_numpy()):
        rng = np.random.default_rng([seed, number + 1])
        series[person] = network.series(group == "patient", volumes, rng)
        _write_run(root / person / "func" / f"{person}_task-rest", head, series[person], rng)
        symptoms.append(network.symptoms(series[person], rng))
    _write_descriptions(root, people.assign(symptoms=symptoms), planted)
    return Simulation(root, spec, planted, series)


def simulate_trial(
    root: Path, subjects: int = 40, volumes: int = 200, seed: int = 0
) -> pd.DataFrame:
    """Write the regional series of a trial with two visits, and return the planted connections.

    Everyone starts with the patients' weights, and the drug gives them the controls'. One person in
    nine misses the second visit.
    """
    claim(root)
    rng = np.random.default_rng(seed)
    names = np.array([f"{network}_{part}" for network in CENTRES for part in CENTRES[network]])
    network = SimulatedNetwork.draw(np.repeat(list(CENTRES), 2), rng)
    rows = []
    for number, person in enumerate(_participants(subjects, rng).to_dict("records")):
        name = person["participant_id"]
        arm = "drug" if number % 2 else "placebo"
        days = np.cumsum([rng.integers(300), rng.integers(50, 65)])
        sessions = ["pre"] if number % 9 == 8 else ["pre", "post"]
        for session, day in zip(sessions, days, strict=False):
            series = network.series(arm == "placebo" or session == "pre", volumes, rng)
            stem = f"{name}/ses-{session}/func/{name}_ses-{session}_task-rest_atlas-Phantom"
            sidecar = {"RepetitionTime": REPETITION_TIME}
            write_table(
                root / f"{stem}_timeseries.tsv", pd.DataFrame(series, columns=names), sidecar
            )
            visit = {"participant_id": name, "session_id": session, "arm": arm}
            visit |= {"age": person["age"], "scan_date": str(np.datetime64("2024-01-01") + day)}
            visit["mean_fd"] = round(rng.uniform(0.05, 0.2), 3)
            rows.append(visit | {"symptoms": network.symptoms(series, rng)})
    planted = pd.DataFrame(
        [(names[s], names[t], *network.weights[:, s, t]) for s, t in network.planted],
        columns=["source", "target", "after_drug", "otherwise"],
    )
    _write_descriptions(root, pd.DataFrame(rows), planted)
    return planted


def _write_phantom(folder: Path, voxel: float) -> Path:
    labels, affine, regions = phantom(voxel)
    stem = f"tpl-{NLIN2009}_atlas-Phantom_dseg"
    _write_image(folder / f"{stem}.nii.gz", labels, affine)
    credit = {"Name": "Phantom", "License": "MIT", "Description": "A simulated atlas."}
    write_table(folder / f"{stem}.tsv", regions, credit)
    return folder / f"{stem}.nii.gz"


def _head(spec: str, voxel: float) -> tuple[PhantomHead, pd.DataFrame]:
    parcellation = load_atlas(spec)
    space = parcellation.space or NLIN2009
    affine = np.diag([voxel, voxel, voxel, 1.0])
    affine[:3, 3] = (-76 - voxel, -112 - voxel, -48 - 3 * voxel)
    shape = [int(extent // voxel) + 5 for extent in (144, 180, 132)]
    rows = parcellation.on_grid(space, shape, affine).rows
    brain = binary_fill_holes(binary_closing(rows >= 0, iterations=2) | (rows >= 0))
    return PhantomHead(rows, brain, affine, space), parcellation.atlas.regions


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


def _write_run(stem: Path, head: PhantomHead, series: Array, rng: np.random.Generator) -> None:
    volumes, regions = series.shape
    table = confounds(volumes, rng)
    write_table(Path(f"{stem}_desc-confounds_timeseries.tsv"), table, {})
    signal = 1000 + 10 * series + 10 * nuisance(table, regions, rng)
    signal = np.column_stack([signal, table["white_matter"]])  # Row -1 takes the last column
    signal[:DUMMY_VOLUMES] *= 1.2
    rows = head.rows[head.brain]
    bold = np.zeros((*head.rows.shape, volumes), np.int16, order="F")
    for volume, values in enumerate(signal):
        bold[..., volume][head.brain] = np.rint(values[rows] + rng.normal(0, 8, len(rows)))
    prefix = f"{stem}_space-{head.space}"
    _write_image(Path(f"{prefix}_desc-brain_mask.nii.gz"), head.brain.astype(np.uint8), head.affine)
    _write_image(Path(f"{prefix}_desc-preproc_bold.nii.gz"), bold, head.affine)
    sidecar = {"RepetitionTime": REPETITION_TIME, "SliceTimingCorrected": True}
    write_json(Path(f"{prefix}_desc-preproc_bold.json"), {**sidecar, "TaskName": "rest"})


def _write_image(path: Path, values: Array, affine: Array) -> None:
    image = nb.Nifti1Image(values, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = REPETITION_TIME
    write_bytes(path, igzip.compress(image.to_bytes(), 1, mtime=0))
