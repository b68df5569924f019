"""Read fMRIPrep's confounds table: the motion of each volume, and a strategy's regressors.

The strategies are among those that Ciric et al. (2017) compare. `basic` has the 6 motion parameters
and the mean of white matter and of CSF. `24p` adds derivatives and squares to the motion parameters
alone, and `36p` to them, both tissues and the global signal. `acompcor` has 12 motion terms and the
first anatomical CompCor components of each tissue (Behzadi et al. 2007).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.readers.arrays import read_numbers
from bids_ecgcn.inputs.sources import read_object
from bids_ecgcn.signal.quality import framewise_displacement

MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
TISSUES = ("white_matter", "csf")
GLOBAL = "global_signal"
DERIVATIVE = "_derivative1"
SQUARE = "_power2"
COMPONENTS_PER_TISSUE = 5
EARLY_COMPONENTS = 6  # All that fMRIPrep 1.2 and 1.3 wrote, from the combined mask
COMPCOR_HIGH_PASS = 1 / 128


@dataclass(frozen=True, eq=False)
class ConfoundRegressors:
    name: str
    columns: Mapping[str, Array]
    sidecar: Path | None = None

    @classmethod
    def read(cls, path: Path, volumes: int, sidecar: Path | None = None) -> Self:
        header, values = read_numbers(path)
        if len(values) != volumes:
            raise InputError(
                f"{path.name} has {len(values)} rows, but the image has {volumes} volumes; "
                "both must come from the same fMRIPrep run."
            )
        return cls(path.name, dict(zip(header, values.T, strict=True)), sidecar)

    def displacement(self) -> Array | None:
        """Power's framewise displacement in mm; NaN where it is unknown, as for volume 0."""
        if self._has("framewise_displacement"):
            return self.columns["framewise_displacement"]
        parameters = self.motion()
        return None if parameters is None else framewise_displacement(parameters)

    def motion(self) -> Array | None:
        """(volume, 6): translations, then rotations."""
        if not all(map(self._has, MOTION)):
            return None
        return np.column_stack([self.columns[name] for name in MOTION])

    def unsteady(self) -> int:
        """How many volumes precede the steady state, by fMRIPrep's flags."""
        flags = [self.columns[name] == 1 for name in self._numbered("non_steady_state_outlier")]
        return int(np.flatnonzero(np.any(flags, axis=0)).max(initial=-1)) + 1

    def names(self, strategy: str, gsr: bool, high_pass: float) -> list[str]:
        """The columns that a strategy removes."""
        if strategy == "basic":
            names = [*MOTION, *TISSUES]
        elif strategy == "24p":
            names = _expanded(*MOTION)
        elif strategy == "36p":
            names = _expanded(*MOTION, *TISSUES, GLOBAL)
        else:
            names = [*MOTION, *(name + DERIVATIVE for name in MOTION), *self._components()]
            # The components come from high-passed data, so slower drift has to go as well.
            if high_pass < COMPCOR_HIGH_PASS:
                names += self._numbered("cosine")
        return [*names, GLOBAL] if gsr and GLOBAL not in names else names

    def matrix(self, names: list[str], kept: Array) -> Array:
        """(volume, column), finite in every kept volume."""
        bases = dict.fromkeys(n.removesuffix(SQUARE).removesuffix(DERIVATIVE) for n in names)
        absent = [name for name in bases if not self._has(name)]
        if absent:
            raise InputError(
                f"In {self.name}, {listing(absent)} is absent or all n/a; "
                "rerun fMRIPrep, or choose a --denoise that does not need it."
            )
        matrix = np.column_stack([self._column(name, kept) for name in names])
        gaps = np.argwhere(~np.isfinite(matrix) & kept[:, None])
        if len(gaps):
            row, column = gaps[0]
            raise InputError(
                f"In {self.name}, {names[column]} is n/a in line {row + 2}, a volume that is kept; "
                "rerun fMRIPrep, or choose a --denoise that does not need it."
            )
        return matrix

    def _column(self, name: str, kept: Array) -> Array:
        """A column of the table; an expansion that the table lacks is computed."""
        if self._has(name):
            values = np.where(kept, self.columns[name], np.nan)
            if DERIVATIVE in name and np.isnan(values[0]):
                values[0] = 0
            return values
        if name.endswith(SQUARE):
            return self._column(name.removesuffix(SQUARE), kept) ** 2
        steps = np.diff(self._column(name.removesuffix(DERIVATIVE), kept), prepend=np.nan)
        return np.nan_to_num(steps)  # No step is taken from a dropped volume.

    def _components(self) -> list[str]:
        """The first components of white matter and of CSF, under any version's names."""
        described = read_object(self.sidecar) if self.sidecar else {}
        shared = self._numbered("a_comp_cor")
        masks = {name: dict(described.get(name) or {}).get("Mask") for name in shared}
        tissues = {}
        for tissue, prefix in (("WM", "w_comp_cor"), ("CSF", "c_comp_cor")):
            by_mask = [name for name in shared if masks[name] == tissue]
            tissues[tissue] = self._numbered(prefix) or by_mask
        if all(tissues.values()):
            return [name for names in tissues.values() for name in names[:COMPONENTS_PER_TISSUE]]
        early = not any(masks.values()) and not any(tissues.values())
        if early and 0 < len(shared) <= EARLY_COMPONENTS:
            return shared
        if early and shared:
            raise InputError(
                f"Only the JSON beside {self.name} tells which a_comp_cor columns are white matter "
                "and CSF, and it is missing or does not say; copy it, or choose another --denoise."
            )
        absent = " or ".join(tissue for tissue, names in tissues.items() if not names)
        raise InputError(
            f"{self.name} has no CompCor column (a_comp_cor, w_comp_cor, c_comp_cor) for {absent}; "
            "choose another --denoise."
        )

    def _numbered(self, prefix: str) -> list[str]:
        matches = (re.fullmatch(rf"{prefix}_?(\d+)", name) for name in self.columns)
        return [match[0] for match in sorted(filter(None, matches), key=lambda m: int(m[1]))]

    def _has(self, name: str) -> bool:
        return name in self.columns and bool(np.isfinite(self.columns[name]).any())


def _expanded(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", DERIVATIVE, SQUARE, DERIVATIVE + SQUARE)]
