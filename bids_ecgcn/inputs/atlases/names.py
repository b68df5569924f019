"""What `--atlas` means, as far as its words say. No file is read or downloaded."""

import re
from pathlib import Path

from bids_ecgcn.inputs.atlases.parcellation import NLIN6, NLIN2009

SCHAEFER_SIZES = tuple(range(100, 1001, 100))
TEMPLATEFLOW_SIZES = (100, 200, 300, 400, 500, 600, 800, 1000)
NAMES = ("Yeo114", "Yeo17", *(f"Schaefer{size}" for size in SCHAEFER_SIZES), "TianS1", "TianS2")
# The atlases that have labels for each kind of surface file
FOR_GIFTI = tuple(name for name in NAMES if not name.startswith("Tian"))
FOR_CIFTI = NAMES


def standard_name(spec: str) -> str | None:
    """Which of `NAMES` was typed, whatever its case or hyphens."""
    key = re.sub(r"[-_ ]", "", spec).lower()
    return next((name for name in NAMES if name.lower() == key), None)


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
    first = atlas_name(parts(spec)[0])
    return NLIN2009 if first in [f"Schaefer{size}" for size in TEMPLATEFLOW_SIZES] else NLIN6


def atlas_name(spec: str) -> str:
    """The atlas's name in the outputs."""
    return "+".join(standard_name(part) or _custom_name(Path(part)) for part in parts(spec))


def image_stem(path: Path) -> str:
    return re.sub(r"\.(nii|mgz|mgh|img|hdr)(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def image_entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9+]+)", image_stem(path)))


def _custom_name(path: Path) -> str:
    entities = image_entities(path)
    name = "".join(entities.get(key, "") for key in ("atlas", "seg", "scale", "desc"))
    return re.sub(r"_dseg$|[^A-Za-z0-9]", "", name or image_stem(path))[:60] or "custom"
