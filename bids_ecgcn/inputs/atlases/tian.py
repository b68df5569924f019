"""The subcortical regions of Tian et al. (2020), at their two coarsest scales."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import Archive, AtlasFile
from bids_ecgcn.inputs.atlases.parcellation import Parcellation, digest, with_centroids
from bids_ecgcn.inputs.atlases.spaces import NLIN6, NLIN2009
from bids_ecgcn.inputs.atlases.volume import LabelVolume

# By scale: the names, the MNI152NLin6Asym volume and the MNI152NLin2009cAsym one
_ENDINGS = ("_label.txt", ".nii", "_2009cAsym.nii.gz")
_SHA256 = {
    1: (
        "f8dc7acae3483952d41d49b9145b4d13c5bc28da1c410114a561a5efda55db8c",
        "a6f2e6ac166d1c2a960d193e9d91ca7d5de8b8382db7702c304ac89e3760e212",
        "8dfc445aebd2177c30e4f116dba4aee6be0dd96a0dfc522a95037e5ab09cf36a",
    ),
    2: (
        "f1c498182107b1a3ceae737f3c140e8053e045d0e9ec0a71bfa05ae8a17d2be5",
        "e79ee80b0a9c698e3c7257785f288cff6a68cfee8802830cb2a1b7141d10740f",
        "8ba4adc6b50fc68f9ccc70c16e627486e6bb44306997af578cc3682f8103fa58",
    ),
}


class Tian(Parcellation):
    def __init__(self, scale: int) -> None:
        table, nlin6, self._nlin2009_file = self.files(scale)
        names = table.fetch().read_text().split()  # As HIP-rh, in the order of the labels
        regions = pd.DataFrame({"index": range(1, len(names) + 1), "name": names})
        regions["network"] = "Subcortex"
        regions["hemisphere"] = [name[-2].upper() for name in names]
        self.volume = LabelVolume.read(nlin6.fetch())
        self.atlas = Atlas(f"TianS{scale}", with_centroids(regions, self.volume))
        self.space = NLIN6
        self.description = {
            "Name": f"Melbourne subcortex atlas, scale {scale} at 3 T",
            "License": "Free to use; any publication must cite Tian et al. (2020)",
            "Description": "Tian et al. (2020), Nat Neurosci 23:1421-1432.",
            "ReferencesAndLinks": ["https://doi.org/10.1038/s41593-020-00711-6"],
        }
        self.fingerprint = digest(regions, self.volume)

    @staticmethod
    def files(scale: int) -> list[AtlasFile]:
        return [
            AtlasFile(f"Tian_Subcortex_S{scale}_3T{ending}", sha256, Archive.TIAN)
            for ending, sha256 in zip(_ENDINGS, _SHA256[scale], strict=True)
        ]

    def below_cortex(self, shape: Sequence[int], affine: Array) -> Array:
        # This gives the labels of the authors' own CIFTI file.
        return self.on_grid(NLIN6, shape, affine).rows

    def _volume(self, space: str | None) -> tuple[LabelVolume, str]:
        if (space or "").startswith("MNI152NLin2009"):
            return self._nlin2009, NLIN2009
        return self.volume, NLIN6

    @cached_property
    def _nlin2009(self) -> LabelVolume:
        return LabelVolume.read(self._nlin2009_file.fetch())

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        if space != "fsLR":
            raise InputError(f"{space} surfaces have no subcortex; give CIFTI files or volumes.")
        return np.zeros(n_vertices, int), "The MNI152NLin6Asym volume, at the subcortical voxels"
