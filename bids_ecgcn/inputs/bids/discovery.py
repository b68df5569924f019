"""Find the data set in INPUT_DIR, and each subject's runs in it.

A `Dataset` has `Subject`s, and each of them has `Acquisition`s: all the files of one scan. Only
names are read here. `runs.Chooser` then decides which of an acquisition's files are used.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.names import (
    BidsFile,
    Selection,
    acquisition,
    label,
    parse,
    subject_folders,
)
from bids_ecgcn.inputs.bids.pattern import FilePattern
from bids_ecgcn.inputs.sources import read_object

VOLUMES = (".nii.gz", ".nii")
CIFTI = ".dtseries.nii"
GIFTI = ".func.gii"
# A file with one of these suffixes shows that a run was acquired, even if its data are missing.
_RUN_SUFFIXES = ("bold", "boldref", "preproc", "confounds", "regressors", "timeseries")
MATRICES = ("relmat", "conmat")


@dataclass(frozen=True)
class Dataset:
    root: Path
    generator: str  # The pipeline that made it, in lower case; empty when unknown
    version: str
    simulated: bool
    pattern: FilePattern | None = None  # For files outside BIDS

    def subjects(self, labels: Collection[str] = ()) -> list[str]:
        """Each `sub-X` that is asked for; everyone, without labels."""
        if self.pattern is None:
            return subject_folders(self.root, labels)
        if not self.pattern.subjects:
            return []  # The pattern is at fault, and not the labels.
        names = sorted({f"sub-{label(each)}" for each in labels} or self.pattern.subjects)
        absent = [name for name in names if not self.has(name)]
        if absent:
            raise InputError(
                f"--pattern finds no {listing(absent)} in {self.root}; check --participant-label."
            )
        return names

    def has(self, subject: str) -> bool:
        return subject in self.pattern.subjects if self.pattern else (self.root / subject).is_dir()

    @property
    def derivatives(self) -> list[str]:
        return sorted({path.parent.name for path in self.root.glob("derivatives/*/sub-*")})

    @property
    def remedy(self) -> str:
        """What to give in place of a folder that holds nothing preprocessed."""
        folders = [f"derivatives/{name}" for name in self.derivatives]
        if folders:
            return f"give a derivative as INPUT_DIR: {listing(folders)}."
        return "run fMRIPrep first, and give its output folder."


@dataclass(frozen=True)
class Acquisition:
    """One run with all its files, in whatever spaces, resolutions and echoes."""

    files: tuple[BidsFile, ...]
    sidecars: tuple[BidsFile, ...]  # All the subject's JSON files: a run can inherit from them

    @property
    def entities(self) -> dict[str, str]:
        return (self.images or self.series or self.files)[0].source

    @property
    def images(self) -> list[BidsFile]:
        return [file for file in self.files if _is_image(file)]

    @property
    def series(self) -> list[BidsFile]:
        """Its regional series or, if it has none, its precomputed correlation matrices."""
        series = [file for file in self.files if _is_series(file)]
        return series or [file for file in self.files if _is_matrix(file)]


@dataclass(frozen=True)
class Subject:
    name: str  # sub-X
    found: tuple[Acquisition, ...]
    selected: tuple[Acquisition, ...]
    reason: str = ""  # Why none is selected
    ambiguous: bool = False  # The user has to choose

    @property
    def parcellated(self) -> bool:
        return any(run.series for run in self.found) and not any(run.images for run in self.found)


def find_dataset(input_dir: Path, pattern: str | None = None) -> Dataset:
    """Accept a derivative, the parent of a legacy `fmriprep`, or a raw set with derivatives."""
    if not input_dir.is_dir():
        raise InputError(f"INPUT_DIR {input_dir} is not a folder; give fMRIPrep's output folder.")
    root = input_dir.absolute()
    outer = _description(root)
    derived = outer.get("DatasetType") == "derivative" or "PipelineDescription" in outer
    if not derived and pattern is None:
        found = [root / "fmriprep", *root.glob("derivatives/[fF][mM][rR][iI][pP]rep*")]
        found = [path for path in found if path.is_dir()]
        if len(found) > 1:
            names = listing(sorted(path.relative_to(root) for path in found))
            raise InputError(f"{input_dir} holds several fMRIPrep folders ({names}); give one.")
        if found:
            root = found[0] / "fmriprep" if (found[0] / "fmriprep").is_dir() else found[0]
    description = _description(root)
    made_by = description.get("GeneratedBy") or description.get("PipelineDescription")
    first = made_by[0] if isinstance(made_by, list) else made_by
    tool = first if isinstance(first, dict) else {}
    simulated = any(each.get("Simulated") is True for each in (outer, description))
    name = str(tool.get("Name", "")).lower()
    version = str(tool.get("Version", ""))
    file_pattern = None if pattern is None else FilePattern(root, pattern)
    return Dataset(root, name, version, simulated, file_pattern)


def find_subject(dataset: Dataset, name: str, selection: Selection) -> Subject:
    """List one subject's runs. No other subject's folder is opened."""
    try:
        files = dataset.pattern.files(name) if dataset.pattern else _bids_files(dataset.root / name)
    except OSError as error:
        return Subject(name, (), (), f"Cannot list {name}: {error.strerror}.", ambiguous=True)
    found = _acquisitions(files)
    if not found:
        return Subject(name, (), (), _why_empty(dataset, name))
    passing = [run for run in found if selection.takes(run.entities)]
    try:
        tasks = selection.tasks([run.entities.get("task", "") for run in passing])
    except InputError as error:
        return Subject(name, found, (), str(error), ambiguous=True)
    selected = tuple(run for run in passing if run.entities.get("task", "") in tasks)
    reason = "" if selected else f"No run of {name} matches the sessions, tasks and filter given."
    return Subject(name, found, selected, reason)


def _why_empty(dataset: Dataset, name: str) -> str:
    files = sorted((dataset.root / name).glob("**/func/sub-*"))
    strays = [path.name for path in files if not path.name.startswith(f"{name}_")]
    if strays:
        return (
            f"The folder {name} holds files of another name, such as {strays[0]}; "
            "give the folder and its files the same label."
        )
    reason = f"{name} has no preprocessed BOLD and no *_timeseries.tsv in a func folder"
    if (dataset.root / "derivatives").is_dir():
        return f"{reason}; {dataset.remedy}"
    return f"{reason}."


def _bids_files(folder: Path) -> list[BidsFile]:
    files = _files(folder, folder.name, {})
    for session in sorted(path for path in folder.glob("ses-*") if path.is_dir()):
        files += _files(session, folder.name, {"ses": session.name.removeprefix("ses-")})
    return files


def _acquisitions(files: list[BidsFile]) -> tuple[Acquisition, ...]:
    sidecars = tuple(file for file in files if file.extension.endswith(".json"))
    runs = defaultdict(list)
    for file in files:
        magnitude = file.entities.get("part", "mag") == "mag"
        if magnitude and not file.extension.endswith(".json"):
            runs[acquisition(file.entities)].append(file)
    return tuple(
        Acquisition(tuple(group), sidecars)
        for _, group in sorted(runs.items())
        if any(map(_shows_a_run, group))
    )


def _files(level: Path, subject: str, implied: dict[str, str]) -> list[BidsFile]:
    """The files of a subject's or session's folder and its `func`. Names may omit the session."""
    folders = [level, level / "func"] if (level / "func").is_dir() else [level]
    folders += filter(Path.is_dir, sorted(level.glob("func/task-*")))  # As HALFpipe files them
    paths = [path for each in folders for path in sorted(each.iterdir())]
    files = [parse(path) for path in paths if path.name.startswith(f"{subject}_")]
    return [replace(file, entities={**implied, **file.entities}) for file in files]


def _shows_a_run(file: BidsFile) -> bool:
    return file.matched or file.suffix in _RUN_SUFFIXES or _is_image(file) or _is_matrix(file)


def _is_image(file: BidsFile) -> bool:
    if file.matched:
        return False
    if file.extension in VOLUMES:
        return file.suffix == "bold" and file.desc == "preproc"
    # Until 20.0, GIFTI names had no suffix; in 1.5, CIFTI names had no space.
    return file.extension in (CIFTI, GIFTI) and file.desc in (None, "preproc")


def _is_series(file: BidsFile) -> bool:
    nuisance = (file.desc or "").lower() in ("confounds", "aroma", "melodic", "physio")
    return file.matched or (
        file.suffix == "timeseries" and file.extension == ".tsv" and not nuisance
    )


def _is_matrix(file: BidsFile) -> bool:
    """Pearson correlations, and no other measure."""
    stated = "".join(file.named.get(key, "") for key in ("meas", "measure", "stat")).lower()
    pearson = stated in ("", "correlation") or stated.startswith("pearson")
    return file.suffix in MATRICES and file.extension == ".tsv" and pearson


def _description(root: Path) -> dict:
    path = root / "dataset_description.json"
    return read_object(path) if path.exists() else {}
