"""The 17 networks of Yeo et al. (2011), whole or as their 114 connected components."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import Archive, AtlasFile
from bids_ecgcn.inputs.atlases.parcellation import (
    Parcellation,
    cbig_regions,
    digest,
    with_centroids,
)
from bids_ecgcn.inputs.atlases.spaces import NLIN6
from bids_ecgcn.inputs.atlases.surfaces import DENSITIES, fsaverage_labels, fslr_labels, is_fslr
from bids_ecgcn.inputs.atlases.volume import LabelVolume

TABLE = AtlasFile(
    "MNI152/17Networks_ColorLUT_freeview.txt",
    "f08232b307f76f952a52af1f73ae0bae9d35968700243eed90ba885915a28bac",
)
VOLUME = AtlasFile(
    "MNI152/Yeo2011_17Networks_N1000.split_components.FSL_MNI152_1mm.nii.gz",
    "2b158476ff5192722fe34315d35f6da4b71bb965bc781ccf3d100bd001ccb9d8",
)
FSLR = AtlasFile(
    "fs_LR32k/Yeo2011_17Networks.split_components.dlabel.nii",
    "c569264945976cf2dffd868b73dbf91965b665cac357c8987ac12cb6c9f72488",
)
FSAVERAGE5 = {
    "L": AtlasFile(
        "fsaverage5/label/lh.Yeo2011_17Networks_N1000.split_components.annot",
        "b8f9290ef4dddd0592fdb7e1dc0c530f9a8fe45d0d6030065ea1c7531dcf2b95",
    ),
    "R": AtlasFile(
        "fsaverage5/label/rh.Yeo2011_17Networks_N1000.split_components.annot",
        "0bfd96a829d835d0ae44270165c43217f995e80ec7cbb7088f75b5ca23896676",
    ),
}
# CBIG's copy of the labels that TemplateFlow has at 10k. Used if it is here, never downloaded.
WHOLE_NETWORKS = {
    "L": AtlasFile(
        "lh.Yeo2011_17Networks_N1000.annot",
        "db616fec4dd1123595e60c0c239e476c20ad38a9c0191f9706f0dfaf9012b6e4",
    ),
    "R": AtlasFile(
        "rh.Yeo2011_17Networks_N1000.annot",
        "f54456bd85a4e1ed8daecb2b201ebfb2e4c2e1210f3cce3faf0898e87528537d",
    ),
}
# In the order of the paper's network numbers, 1 to 17
NETWORKS = (
    *("VisCent", "VisPeri", "SomMotA", "SomMotB", "DorsAttnA", "DorsAttnB", "SalVentAttnA"),
    *("SalVentAttnB", "LimbicA", "LimbicB", "ContC", "ContA", "ContB", "TempPar", "DefaultC"),
    *("DefaultA", "DefaultB"),
)


class Yeo114(Parcellation):
    """The regions of Jun et al. (2020), in the order of their Table A1."""

    def __init__(self) -> None:
        self.volume = LabelVolume.read(VOLUME.fetch())
        self.atlas = Atlas("Yeo114", with_centroids(cbig_regions(TABLE), self.volume))
        self.space = NLIN6
        self.description = _description("Yeo 2011, 17 networks split into 114 regions")
        self.fingerprint = digest(self.atlas.regions, self.volume)

    @staticmethod
    def files() -> list[AtlasFile]:
        return [TABLE, VOLUME, FSLR, *FSAVERAGE5.values()]

    def _volume(self, space: str | None) -> tuple[LabelVolume, str]:
        return self.volume, NLIN6

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        if is_fslr("Yeo114", space, n_vertices):
            return fslr_labels(FSLR, self.atlas, hemisphere), FSLR.name
        labels, note = fsaverage_labels(FSAVERAGE5[hemisphere], self.atlas, n_vertices)
        return labels, f"{note}; it leaves out the regions' borders, a third of the cortex"


class Yeo17(Parcellation):
    """Each network as one region, across both hemispheres."""

    def __init__(self) -> None:
        regions = pd.DataFrame({"index": range(1, 18), "name": NETWORKS, "network": NETWORKS})
        self.atlas = Atlas("Yeo17", regions)
        self.space = NLIN6
        self.description = _description("Yeo 2011, 17 networks")
        self.fingerprint = digest(regions)

    @staticmethod
    def files() -> list[AtlasFile]:
        surfaces = [_templateflow(side, size) for side in "LR" for size in DENSITIES]
        return [TABLE, VOLUME, FSLR, *surfaces]

    def _volume(self, space: str | None) -> tuple[LabelVolume, str]:
        return self.volume, NLIN6

    @cached_property
    def volume(self) -> LabelVolume:
        parts = LabelVolume.read(VOLUME.fetch())
        return LabelVolume(np.asfortranarray(_merged(parts.labels)), parts.affine)

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        if is_fslr("Yeo17", space, n_vertices):
            parts = fslr_labels(FSLR, Atlas("Yeo114", cbig_regions(TABLE)), hemisphere)
            return _merged(parts), f"{FSLR.name}, merged by network"
        import nibabel as nb

        file = _templateflow(hemisphere, n_vertices)
        copy = WHOLE_NETWORKS[hemisphere].find() if DENSITIES[n_vertices] == "10k" else None
        if copy and not file.find():
            return nb.freesurfer.read_annot(copy)[0], copy.name
        path = file.fetch()
        image = nb.GiftiImage.from_bytes(path.read_bytes())
        codes, labels = image.darrays[0].data.ravel(), np.zeros(n_vertices, int)
        # The keys may be packed colours, so networks are known by their names.
        for key, name in image.labeltable.get_labels_as_dict().items():
            match = re.fullmatch(r"17Networks_(\d+)", name or "")
            if match and len(codes) == n_vertices:
                labels[codes == key] = int(match[1])
        if set(labels) - {0} != set(range(1, 18)):
            raise InputError(
                f"{path} does not label 17 networks on {n_vertices} vertices; delete it."
            )
        return labels, file.name


def _merged(components: Array) -> Array:
    numbers = [NETWORKS.index(network) + 1 for network in cbig_regions(TABLE)["network"]]
    return np.array([0, *numbers], np.uint8)[components]


def _templateflow(hemisphere: str, n_vertices: int) -> AtlasFile:
    mesh = f"hemi-{hemisphere}_den-{DENSITIES[n_vertices]}"
    name = f"tpl-fsaverage_{mesh}_atlas-Yeo2011_seg-17n_dseg.label.gii"
    return AtlasFile.pinned(f"tpl-fsaverage/{name}", Archive.TEMPLATEFLOW)


def _description(name: str) -> dict[str, Any]:
    return {
        "Name": name,
        "License": "MIT",
        "Description": "Yeo et al. (2011), J Neurophysiol 106:1125-1165; distributed by CBIG.",
        "ReferencesAndLinks": ["https://doi.org/10.1152/jn.00338.2011"],
    }
