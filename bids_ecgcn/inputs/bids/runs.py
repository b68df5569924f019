"""Choose which of a run's data files to read, and find the files that belong with it.

fMRIPrep writes one scan in several spaces, resolutions and echoes, and XCP-D under several atlases.
`Chooser.runs` ranks them, and gives a `Run` for each acquisition and atlas. A run that cannot be
read has a `problem` in place of data, so that the subject's other runs go on.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import (
    CIFTI,
    GIFTI,
    MATRICES,
    VOLUMES,
    Acquisition,
    Dataset,
    Subject,
)
from bids_ecgcn.inputs.bids.names import BidsFile, Selection, label, stem
from bids_ecgcn.settings.participant import DEFAULT_ATLAS, FileChoice

_SPACE_ORDER = (
    "MNI152NLin2009cAsym",
    "MNI152NLin6Asym",
    "MNI152",
    "fsLR",
    "fsaverage5",
    "fsaverage",
)
# The rank of any other space: it is usable only if the user asked for a space.
_ASKED_FOR = 98
_UNFIT = 99
_WRONG_CIFTI = re.compile(r"20\.0\.[012](?!\d)")  # With the release candidates
UNNAMED = "Unnamed"


@dataclass(frozen=True)
class Run:
    """The files to read for one run under one atlas, or why there are none."""

    entities: Mapping[str, str]
    atlas: str  # Its name in the outputs; empty where the input does not say
    data: tuple[BidsFile, ...] = ()  # One file, or a GIFTI for each hemisphere
    sidecars: tuple[Path, ...] = ()  # The most specific last
    companions: Mapping[str, Path] = field(default_factory=dict)  # mask, confounds, outliers, ...
    problem: str = ""
    repeats_others: bool = False  # It only joins runs that are also there one by one
    alternatives: tuple[Path, ...] = ()  # The data files that there were to choose from

    @property
    def name(self) -> str:
        return stem(self.entities)

    @property
    def parcellated(self) -> bool:
        return bool(self.data) and (self.data[0].matched or self.data[0].extension == ".tsv")

    @property
    def space(self) -> str:
        return _with_cohort(self.data[0])

    @property
    def paths(self) -> list[Path]:
        return [*(file.path for file in self.data), *self.sidecars, *self.companions.values()]


@dataclass(frozen=True)
class AtlasChoice:
    """What must be known of an atlas to choose an image for it."""

    name: str
    space: str | None
    surfaces: tuple[str, ...] = ()  # The extensions of those that it has labels for


@dataclass(frozen=True)
class Chooser:
    dataset: Dataset
    settings: FileChoice
    selection: Selection
    atlases: Sequence[AtlasChoice]  # For images

    def runs(self, subject: Subject) -> list[Run]:
        """Each selected run under each atlas. No atlas affects the choice of another's file."""
        images = {atlas.name: atlas for atlas in self.atlases}
        if subject.parcellated:
            names = [""] if self.settings.atlas == (DEFAULT_ATLAS,) else list(self.settings.atlas)
        else:
            names = list(images) or [""]
        runs = []
        for run, name in product(subject.selected, names):
            try:
                if subject.parcellated:
                    runs.append(self._series(run, subject, name))
                else:
                    runs.append(self._image(run, images.get(name, AtlasChoice("", None))))
            except InputError as error:
                series = tuple(file.path for file in run.series)
                known = name if run.series or run.images else ""
                runs.append(Run(run.entities, known, problem=str(error), alternatives=series))
        return runs

    def _image(self, run: Acquisition, atlas: AtlasChoice) -> Run:
        rank = partial(self._rank, atlas_space=atlas.space)
        usable = [file for file in self._allowed(run.images) if rank(file)[0] < _UNFIT]
        if not usable:
            raise InputError(self._why_no_image(run))
        best = min(usable, key=rank)
        alike = [f for f in usable if (f.entities, f.extension) == (best.entities, best.extension)]
        if len(alike) > 1:
            raise InputError(
                f"{listing((file.path.name for file in alike), 3)} differ in no BIDS entity; "
                "give each run its own, such as run-1 and run-2."
            )
        cohorts = {_with_cohort(f) for f in usable if rank(f)[:2] == rank(best)[:2]}
        if len(cohorts) > 1:
            raise InputError(
                f"{stem(run.entities)} is in {listing(sorted(cohorts))}; name one with --space."
            )
        if best.extension == CIFTI and _WRONG_CIFTI.match(self.dataset.version):
            raise InputError(f"fMRIPrep {self.dataset.version} wrote wrong CIFTI files; rerun it.")
        data = _hemispheres(best, run.images) if best.extension == GIFTI else (best,)
        if best.extension not in (*VOLUMES, *atlas.surfaces):
            raise InputError(
                f"The atlas {atlas.name} has no labels for {space_of(best)} surfaces. Use --atlas "
                "with a Yeo or Schaefer atlas (on CIFTI also Tian's), or give MNI152 volumes."
            )
        companions = {"confounds": _confounds(best, run), "mask": _mask(best, run)}
        table = companions["confounds"]
        if table:
            described = [file.path for file in run.sidecars if file.path.stem == table.stem]
            companions["confounds sidecar"] = next(iter(described), None)
        sidecars = self._sidecars(best, run)
        others = tuple(file.path for file in run.images)
        present = {role: path for role, path in companions.items() if path}
        return Run(best.source, atlas.name, data, sidecars, present, alternatives=others)

    def _series(self, run: Acquisition, subject: Subject, wanted: str) -> Run:
        files = [
            file
            for file in self._allowed(run.series)
            if file.matched
            or file.suffix in MATRICES
            or file.entities.get("stat", "mean") == "mean"
        ]
        if not files:
            raise InputError(
                f"{stem(run.entities)} has no *_timeseries.tsv of regional means that matches "
                "--space and the filter."
            )
        atlases = {atlas_of(file) for file in files}
        if self.dataset.pattern and atlases == {UNNAMED} and len(self.settings.atlas) == 1:
            atlas = _given_name(wanted)
        else:
            atlas = _input_atlas(atlases, wanted, run)
            files = [file for file in files if atlas_of(file) == atlas]
        best = min(files, key=self._rank)
        rivals = [file for file in files if self._rank(file)[:-1] == self._rank(best)[:-1]]
        if len(rivals) > 1:
            raise InputError(self._why_several(rivals))
        own = [f for f in run.files if f.source == best.source and f.extension == ".tsv"]
        own = [f for f in own if f.entities.get("hash") == best.entities.get("hash")]
        companions = {f.suffix: f.path for f in own if f.suffix in ("outliers", "motion")}
        sidecars = (*_denoised_sidecar(best, run), *self._sidecars(best, run))
        others = tuple(file.path for file in run.series)
        return Run(
            best.source,
            atlas,
            (best,),
            sidecars,
            companions,
            repeats_others=_joins(run, subject),
            alternatives=others,
        )

    def _why_several(self, files: Sequence[BidsFile]) -> str:
        if self.dataset.pattern:
            paths = listing((file.path.relative_to(self.dataset.root) for file in files), 3)
            return (
                f"--pattern finds several files for one run ({paths}); narrow it, or mark what "
                "differs with {session}, {run} or {atlas}."
            )
        first = files[0].named
        keys = [key for key in first if any(f.named.get(key) != first[key] for f in files)]
        example = f', as in {{"bold": {{"{keys[0]}": "{first[keys[0]]}"}}}}' if keys else ""
        names = listing((file.path.name for file in files), 3)
        return f"One run has several series ({names}); choose with --bids-filter-file{example}."

    def _allowed(self, files: list[BidsFile]) -> list[BidsFile]:
        """The files that pass --space and the filter file."""
        space, *details = (self.settings.space or "").removeprefix("space-").split(":")
        space, _, cohort = space.partition("+")
        details += [f"cohort-{cohort}"] if cohort else []
        wanted = Selection(tuple((each.partition("-")[0], (each,)) for each in details))
        return [
            file
            for file in files
            if self.selection.allows({"space": space_of(file), **file.named})
            and wanted.allows(file.entities)
            and space in ("", space_of(file))
        ]

    def _rank(self, file: BidsFile, atlas_space: str | None = None) -> tuple:
        """A sort key, best first: by space, echo, resolution (2 mm) and density (91k)."""
        space = space_of(file)
        asked = self.settings.space or any(key == "space" for key, _ in self.selection.conditions)
        known = (n for n, start in enumerate(_SPACE_ORDER) if space.startswith(start))
        order = next(known, _ASKED_FOR if asked else _UNFIT)
        if atlas_space in (space, _with_cohort(file)):
            order = -1
        resolution = file.entities.get("res", "").lstrip("0")
        return (
            order,
            space,
            file.entities.get("echo", ""),
            (resolution != "2", resolution),
            (file.entities.get("den") != "91k", file.entities.get("den", "")),
            file.path.name,
        )

    def _sidecars(self, file: BidsFile, run: Acquisition) -> tuple[Path, ...]:
        """The JSON files that apply by BIDS inheritance."""
        if file.matched and not file.suffix:
            own = file.path.with_name(file.path.name.removesuffix(".nii")).with_suffix(".json")
            return (own,) if own.exists() else ()
        suffix = file.suffix if file.matched or file.extension == ".tsv" else "bold"
        # A matrix was made of a series, whose sidecar tells of the motion and the denoising.
        suffixes = (file.suffix, "timeseries") if file.suffix in MATRICES else (file.suffix,)
        names = (f"{suffix}.json", f"task-{file.entities.get('task')}_{suffix}.json")
        top = [self.dataset.root / name for name in names if (self.dataset.root / name).exists()]
        near = [
            other
            for other in run.sidecars
            if other.suffix in suffixes and other.named.items() <= file.named.items()
        ]
        if not near and file.extension in (CIFTI, GIFTI):
            near = [f for f in run.sidecars if f.suffix == "bold" and _same_scan(f, file)]
        elif file.extension in (CIFTI, GIFTI):
            # Early surface sidecars have no TR, but the same run's volumes do.
            top += [f.path for f in run.sidecars if f.desc == "preproc" and _same_scan(f, file)]
        return (*top, *(other.path for other in sorted(near, key=lambda f: len(f.named))))

    def _why_no_image(self, run: Acquisition) -> str:
        name = stem(run.entities)
        suffixes = {file.suffix for file in run.files}
        if suffixes & {"preproc", "confounds"}:
            return f"{name} is from fMRIPrep 1.0 or 1.1; rerun it with version 1.2 or later."
        if any(file.entities.get("space") or file.extension == CIFTI for file in run.images):
            spaces = {_space_option(file) for file in run.images}
            usable = any(self._rank(file)[0] < _ASKED_FOR for file in run.images)
            remedy = "give --space one of these, or rerun" if usable else "rerun"
            return (
                f"{name} has no BOLD in {self.settings.space or 'an MNI152 or surface template'} "
                f"that passes the filter, only in {listing(sorted(spaces))}; {remedy} fMRIPrep "
                f"with --output-spaces {self.settings.space or 'MNI152NLin6Asym'}."
            )
        if any(f.suffix == "bold" and not f.desc and f.extension in VOLUMES for f in run.files):
            return f"{name} is raw BOLD; {self.dataset.remedy}"
        return (
            f"{name} has no preprocessed BOLD in a template space. If it was deleted, restore it; "
            "after fMRIPrep's --level minimal or resampling, or a crash, rerun with --level full."
        )


def space_of(file: BidsFile) -> str:
    return file.entities.get("space", "fsLR" if file.extension == CIFTI else "")


def _with_cohort(file: BidsFile) -> str:
    """Each cohort of a template is a space of its own, such as `MNIInfant+4`."""
    return "+".join(filter(None, (space_of(file), file.entities.get("cohort"))))


def _same_scan(one: BidsFile, other: BidsFile) -> bool:
    """Whether two files are of one scan. Surfaces' names lack the `part-mag` of the others."""
    return one.source | {"part": "mag"} == other.source | {"part": "mag"}


def _space_option(file: BidsFile) -> str:
    """The file's space, as --space takes it."""
    details = [f"{key}-{file.entities[key]}" for key in ("res", "den") if key in file.entities]
    return ":".join([_with_cohort(file) or "native", *details])


def atlas_of(file: BidsFile) -> str:
    """The name that a parcellated file gives its atlas."""
    return "".join(file.entities.get(key, "") for key in ("atlas", "seg", "scale")) or UNNAMED


def _given_name(wanted: str) -> str:
    """The name that --atlas gives to the atlas of files that name none."""
    if wanted != label(wanted, "atlas"):
        raise InputError(
            f"--atlas {wanted} cannot apply to parcellated series. With --pattern it only names "
            "their atlas, in letters and digits."
        )
    return wanted or UNNAMED


def _input_atlas(names: Collection[str], wanted: str, run: Acquisition) -> str:
    if (wanted or DEFAULT_ATLAS) in names:
        return wanted or DEFAULT_ATLAS
    if len(names) == 1 and not wanted:
        return next(iter(names))
    raise InputError(
        f"{stem(run.entities)} is already parcellated, with {listing(sorted(names), 20)}; "
        "name one of these with --atlas" + (f", not {wanted}." if wanted else ", or several.")
    )


def _denoised_sidecar(series: BidsFile, run: Acquisition) -> list[Path]:
    """XCP-D states the TR and the denoising only beside the image that the series came from."""
    own = [f for f in run.sidecars if f.suffix == "bold" and f.source == series.source]
    own.sort(
        key=lambda file: (
            file.desc != "denoised",
            file.entities.get("hash") != series.entities.get("hash"),
            file.entities.get("space") != series.entities.get("space"),
        )
    )
    # The sidecar of runs that were joined lacks what theirs state.
    parts = [f for f in run.sidecars if f.desc == "denoised" and _is_part(f.source, series.source)]
    return [file.path for file in (*parts[:1], *own[:1])]


def _confounds(image: BidsFile, run: Acquisition) -> Path | None:
    """The confounds table of the image's scan, for its echo or for none."""
    tables = [
        file
        for file in run.files
        if (file.desc, file.extension) == ("confounds", ".tsv")
        and _same_scan(file, image)
        and file.entities.get("echo") in (None, image.entities.get("echo"))
    ]
    tables.sort(
        key=lambda f: (f.source == image.source, "echo" in f.entities, f.suffix == "timeseries")
    )
    return tables[-1].path if tables else None


def _mask(image: BidsFile, run: Acquisition) -> Path | None:
    wanted = {**image.entities, "desc": "brain"}
    without_echo = {key: value for key, value in wanted.items() if key != "echo"}
    masks = [f for f in run.files if f.suffix == "mask" and f.extension in VOLUMES]
    for entities, mask in product((wanted, without_echo), masks):
        if mask.entities == entities:
            return mask.path
    return None


def _hemispheres(one: BidsFile, images: list[BidsFile]) -> tuple[BidsFile, ...]:
    sides = {
        side: [file for file in images if file.entities == {**one.entities, "hemi": side}]
        for side in "LR"
    }
    absent = [side for side, files in sides.items() if not files]
    if absent:
        raise InputError(f"{one.path.name} has no hemi-{absent[0]} file beside it; copy that too.")
    return sides["L"][0], sides["R"][0]


def _joins(run: Acquisition, subject: Subject) -> bool:
    """Whether XCP-D's --combine-runs made this run of others. It then lacks `run` or `dir`."""
    return any(other.series and _is_part(other.entities, run.entities) for other in subject.found)


def _is_part(part: Mapping[str, str], whole: Mapping[str, str]) -> bool:
    return whole.items() < part.items() and part.keys() - whole.keys() <= {"run", "dir"}
