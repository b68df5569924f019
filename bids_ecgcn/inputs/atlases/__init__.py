"""Atlases: their regions, and their labels on a run's grid or surface."""

from collections.abc import Sequence
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.builtin import Schaefer, Tian, Yeo17, Yeo114
from bids_ecgcn.inputs.atlases.files import AtlasFile, atlas_folder
from bids_ecgcn.inputs.atlases.names import NAMES, parts, standard_name
from bids_ecgcn.inputs.atlases.parcellation import Joined, Labels, Parcellation

__all__ = ["NAMES", "Labels", "Parcellation", "fetch_atlases", "load_atlas", "standard_name"]


def load_atlas(spec: str) -> Parcellation:
    """The atlas of that name or path, or `A+B` joined. Missing files are downloaded."""
    pieces = parts(str(spec))
    if len(pieces) > 1:
        return Joined([load_atlas(piece) for piece in pieces])
    name = standard_name(str(spec))
    if name == "Yeo114":
        return Yeo114()
    if name == "Yeo17":
        return Yeo17()
    if name and name.startswith("Tian"):
        return Tian(int(name.removeprefix("TianS")))
    if name:
        return Schaefer(int(name.removeprefix("Schaefer")))
    path = Path(spec).expanduser()
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a file that is not here; run datalad get on it.")
    if not path.is_file():
        raise InputError(
            f"--atlas {spec} is neither a file nor one of {', '.join(NAMES)}. For any other atlas,"
            " give the path of its label image."
        )
    from bids_ecgcn.inputs.atlases.tables import Custom

    return Custom(path)


def fetch_atlases(names: Sequence[str] = ()) -> Path:
    """Put every file of the named atlases (default: all) in the atlas folder, and return it."""
    wanted = [part for name in names for part in parts(name)] or NAMES
    files = dict.fromkeys(file for name in wanted for file in _files(name))
    for file in files:
        file.keep()
    return atlas_folder()


def _files(spec: str) -> list[AtlasFile]:
    name = standard_name(spec)
    if name is None:
        raise InputError(f"{spec} is not an atlas to download; choose from {', '.join(NAMES)}.")
    if name.startswith("Schaefer"):
        return Schaefer.files(int(name.removeprefix("Schaefer")))
    if name.startswith("Tian"):
        return Tian.files(int(name.removeprefix("TianS")))
    return Yeo17.files() if name == "Yeo17" else Yeo114.files()
