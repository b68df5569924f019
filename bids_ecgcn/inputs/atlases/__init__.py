"""Atlases: their regions, and their labels on a run's grid or surface."""

from collections.abc import Sequence
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.builtin import BUILT_IN, NAMES, TEMPLATEFLOW_SIZES, standard_name
from bids_ecgcn.inputs.atlases.files import AtlasFile, atlas_folder
from bids_ecgcn.inputs.atlases.parcellation import NLIN6, NLIN2009, Joined, Labels, Parcellation
from bids_ecgcn.inputs.atlases.tables import Custom, custom_name

__all__ = ["NAMES", "Labels", "Parcellation", "fetch_atlases", "load_atlas", "standard_name"]

# The atlases that have labels for each kind of surface file
FOR_GIFTI = tuple(name for name in NAMES if not name.startswith("Tian"))
FOR_CIFTI = NAMES


def load_atlas(spec: str) -> Parcellation:
    """The atlas of that name or path, or `A+B` joined. Missing files are downloaded."""
    pieces = parts(str(spec))
    if len(pieces) > 1:
        return Joined([load_atlas(piece) for piece in pieces])
    name = standard_name(str(spec))
    if name:
        kind, *arguments = BUILT_IN[name]
        return kind(*arguments)
    path = Path(spec).expanduser()
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a file that is not here; run datalad get on it.")
    if not path.is_file():
        raise InputError(
            f"--atlas {spec} is neither a file nor one of {', '.join(NAMES)}. For any other atlas,"
            " give the path of its label image."
        )
    return Custom(path)


def fetch_atlases(names: Sequence[str] = ()) -> Path:
    """Put every file of the named atlases (default: all) in the atlas folder, and return it."""
    wanted = [part for name in names for part in parts(name)] or NAMES
    files = dict.fromkeys(file for name in wanted for file in _files(name))
    for file in files:
        file.keep()
    return atlas_folder()


def parts(spec: str) -> list[str]:
    """The atlases that `A+B` joins. A file's own path may hold a plus."""
    pieces = spec.split("+")
    for end in range(1, len(pieces)):
        head = "+".join(pieces[:end])
        if standard_name(head) or Path(head).expanduser().is_file():
            return [head, *parts("+".join(pieces[end:]))]
    return [spec]


def is_built_in(spec: str) -> bool:
    return all(map(standard_name, parts(spec)))


def built_in_space(spec: str) -> str:
    """The space of a built-in atlas's own volume, which is known without its files."""
    first = atlas_name(parts(spec)[0])
    return NLIN2009 if first in [f"Schaefer{size}" for size in TEMPLATEFLOW_SIZES] else NLIN6


def atlas_name(spec: str) -> str:
    """The atlas's name in the outputs."""
    return "+".join(standard_name(part) or custom_name(Path(part)) for part in parts(spec))


def _files(spec: str) -> list[AtlasFile]:
    name = standard_name(spec)
    if name is None:
        raise InputError(f"{spec} is not an atlas to download; choose from {', '.join(NAMES)}.")
    kind, *arguments = BUILT_IN[name]
    return kind.files(*arguments)
