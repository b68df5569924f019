"""The atlases known by name: Yeo et al. (2011), Schaefer et al. (2018) and Tian et al. (2020)."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import Archive, AtlasFile
from bids_ecgcn.inputs.atlases.parcellation import (
    NLIN6,
    NLIN2009,
    LabelVolume,
    Parcellation,
    correction,
    digest,
    overlaps,
    with_centroids,
)

SCHAEFER_SIZES = tuple(range(100, 1001, 100))
TEMPLATEFLOW_SIZES = (100, 200, 300, 400, 500, 600, 800, 1000)
DENSITIES = {10242: "10k", 40962: "41k", 163842: "164k"}
FSLR_VERTICES = 32492

# The files of Yeo et al. (2011)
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

# Tian's, by scale: the names, the MNI152NLin6Asym volume and the MNI152NLin2009cAsym one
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


def standard_name(spec: str) -> str | None:
    """Which of `NAMES` was typed, whatever its case or hyphens."""
    key = re.sub(r"[-_ ]", "", spec).lower()
    return next((name for name in NAMES if name.lower() == key), None)


def cbig_regions(file: AtlasFile) -> pd.DataFrame:
    """The regions in a colour table of CBIG's, named like 17Networks_LH_VisCent_Striate."""
    rows = [line.split() for line in file.fetch().read_text().strip().splitlines()]
    indices, names = zip(*((int(row[0]), row[1]) for row in rows if int(row[0])), strict=True)
    parts = [name.split("_") for name in names]
    networks = [part[2] for part in parts]
    sides = [part[1][0] for part in parts]
    return pd.DataFrame({"index": indices, "name": names, "network": networks, "hemisphere": sides})


def is_fslr(atlas: str, space: str, n_vertices: int) -> bool:
    """Whether the mesh is fsLR or an fsaverage. Any other is refused."""
    if space == "fsLR" and n_vertices == FSLR_VERTICES:
        return True
    if re.fullmatch("fsaverage[567]?", space) and n_vertices in DENSITIES:
        return False
    raise InputError(
        f"The atlas {atlas} has no labels for {space} with {n_vertices} vertices a hemisphere. Use"
        " fsaverage, fsaverage5, fsaverage6, fsLR 32k (--cifti-output 91k) or an MNI152 volume."
    )


def fslr_labels(file: AtlasFile, atlas: Atlas, hemisphere: str) -> Array:
    """One hemisphere's labels in a dlabel file.

    nibabel refuses CBIG's header, so the values are read from the file's end: left, then right.
    """
    path = file.fetch()
    both = np.frombuffer(path.read_bytes()[-8 * FSLR_VERTICES :], "<f4").reshape(2, FSLR_VERTICES)
    labels = both["LR".index(hemisphere)]
    own = atlas.regions["index"][atlas.regions["hemisphere"] == hemisphere]
    if not np.isin(labels, [0, *own]).all():
        raise InputError(f"{path} does not hold the labels of {atlas.name}; use volumes instead.")
    return labels.astype(int)


def fsaverage_labels(file: AtlasFile, atlas: Atlas, n_vertices: int) -> tuple[Array, str]:
    """The labels in an fsaverage5 annotation, matched by name, and a note of their source."""
    from nibabel.freesurfer import read_annot

    codes, _, names = read_annot(file.fetch())
    index = dict(zip(atlas.names, atlas.regions["index"], strict=True))
    labels = np.array([*(index.get(name.decode(), 0) for name in names), 0])[codes]
    if n_vertices == len(labels):
        return labels, file.name
    # The finer fsaverage meshes begin with the vertices of fsaverage5.
    note = f"{file.name}, on the {len(labels)} vertices that the mesh shares with fsaverage5"
    return np.pad(labels, (0, n_vertices - len(labels))), note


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
        surfaces = [_yeo_templateflow(side, size) for side in "LR" for size in DENSITIES]
        return [TABLE, VOLUME, FSLR, *surfaces]

    @cached_property
    def volume(self) -> LabelVolume:  # type: ignore[override]
        parts = LabelVolume.read(VOLUME.fetch())
        return LabelVolume(np.asfortranarray(_merged(parts.labels)), parts.affine)

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        if is_fslr("Yeo17", space, n_vertices):
            parts = fslr_labels(FSLR, Atlas("Yeo114", cbig_regions(TABLE)), hemisphere)
            return _merged(parts), f"{FSLR.name}, merged by network"
        import nibabel as nb

        file = _yeo_templateflow(hemisphere, n_vertices)
        copy = WHOLE_NETWORKS[hemisphere].find() if DENSITIES[n_vertices] == "10k" else None
        if copy and not file.find():
            return nb.freesurfer.read_annot(copy)[0], copy.name
        path = file.fetch()
        image = nb.GiftiImage.from_bytes(path.read_bytes())
        codes = image.darrays[0].data.ravel()
        labels = np.zeros(n_vertices, int)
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
    """The network, from 1 to 17, of each of Yeo114's labels."""
    numbers = [NETWORKS.index(network) + 1 for network in cbig_regions(TABLE)["network"]]
    return np.array([0, *numbers], np.uint8)[components]


def _yeo_templateflow(hemisphere: str, n_vertices: int) -> AtlasFile:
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


class Schaefer(Parcellation):
    """CBIG's table names and numbers the regions. TemplateFlow adds a volume in fMRIPrep's space.

    That volume predates CBIG's correction of 2019, which renamed parcels and renumbered a few,
    but moved none. So the fingerprint is still that of TemplateFlow's files.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        name = f"Schaefer{size}"
        regions = cbig_regions(_cbig_table(size))
        self.volume = LabelVolume.read(_cbig_image(size).fetch())
        self.atlas = Atlas(name, with_centroids(regions, self.volume))
        self.space = NLIN2009 if size in TEMPLATEFLOW_SIZES else NLIN6
        self.description = {
            "Name": f"Schaefer 2018, {size} parcels in 17 networks",
            "License": "MIT",
            "Description": "Schaefer et al. (2018), Cereb Cortex 28:3095-3114; with CBIG's "
            "names of 2019.",
            "ReferencesAndLinks": ["https://doi.org/10.1093/cercor/bhx179"],
        }
        if size in TEMPLATEFLOW_SIZES:
            self._former = pd.read_csv(_former_table(size).fetch(), sep="\t")
            self._former_volume = LabelVolume.read(_former_image(size).fetch())
            self.fingerprint = digest(self._former, self._former_volume)
        else:
            self.fingerprint = digest(regions, self.volume)

    @staticmethod
    def files(size: int) -> list[AtlasFile]:
        former = [_former_table(size), _former_image(size)] if size in TEMPLATEFLOW_SIZES else []
        surfaces = [_dlabel(size), _annotation(size, "L"), _annotation(size, "R")]
        return [_cbig_table(size), _cbig_image(size), *former, *surfaces]

    def renamed(self) -> dict[str, str]:
        """Today's name of each of TemplateFlow's parcels."""
        names = np.array(self.atlas.names)[self._numbers[self._former["index"]] - 1]
        return dict(zip(self._former["name"], names.tolist(), strict=True))

    def _volume(self, space: str | None) -> tuple[LabelVolume, str]:
        if self.space == NLIN6 or (space or "").startswith("MNI152NLin6"):
            return self.volume, NLIN6
        labels = np.asfortranarray(self._numbers[self._former_volume.labels])
        return LabelVolume(labels, self._former_volume.affine), NLIN2009

    @cached_property
    def _numbers(self) -> Array:
        """CBIG's number for each of TemplateFlow's, by their overlap. 0 stays 0."""
        former = self._former_volume
        warp = correction(NLIN6, NLIN2009)[0]
        own, _ = self.volume.resample(former.labels.shape, former.affine, warp)
        shared = overlaps(former.labels, own, self.size)
        best = shared.argmax(axis=1)
        if len(set(best)) < self.size:
            from scipy.optimize import linear_sum_assignment

            best = linear_sum_assignment(shared, maximize=True)[1]
        if shared[np.arange(self.size), best].sum() < 0.6 * shared.sum():
            raise InputError(
                f"TemplateFlow's {self.atlas.name} has other parcels than CBIG's. Give the label "
                "image of either to --atlas."
            )
        return np.array([0, *(best + 1)], own.dtype)

    def _surface(self, space: str, hemisphere: str, n_vertices: int) -> tuple[Array, str]:
        if is_fslr(self.atlas.name, space, n_vertices):
            return fslr_labels(_dlabel(self.size), self.atlas, hemisphere), _dlabel(self.size).name
        return fsaverage_labels(_annotation(self.size, hemisphere), self.atlas, n_vertices)


def _cbig_table(size: int) -> AtlasFile:
    return _cbig(f"MNI/freeview_lut/{_stem(size)}.txt")


def _cbig_image(size: int) -> AtlasFile:
    return _cbig(f"MNI/{_stem(size)}_FSLMNI152_2mm.nii.gz")


def _dlabel(size: int) -> AtlasFile:
    return _cbig(f"HCP/fslr32k/cifti/{_stem(size)}.dlabel.nii")


def _annotation(size: int, hemisphere: str) -> AtlasFile:
    return _cbig(f"FreeSurfer5.3/fsaverage5/label/{hemisphere.lower()}h.{_stem(size)}.annot")


def _cbig(upstream: str) -> AtlasFile:
    return AtlasFile.pinned(upstream, Archive.SCHAEFER)


def _stem(size: int) -> str:
    return f"Schaefer2018_{size}Parcels_17Networks_order"


def _former_table(size: int) -> AtlasFile:
    return _schaefer_templateflow("", size, ".tsv")


def _former_image(size: int) -> AtlasFile:
    return _schaefer_templateflow("res-02_", size, ".nii.gz")


def _schaefer_templateflow(resolution: str, size: int, extension: str) -> AtlasFile:
    name = f"tpl-{NLIN2009}_{resolution}atlas-Schaefer2018_desc-{size}Parcels17Networks_dseg"
    return AtlasFile.pinned(f"tpl-{NLIN2009}/{name}{extension}", Archive.TEMPLATEFLOW)


class Tian(Parcellation):
    """The Melbourne subcortex atlas, which has a volume in each generation of MNI152."""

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


# Each atlas's class, and the arguments of its constructor and of its `files`
BUILT_IN: dict[str, tuple[Any, ...]] = {
    "Yeo114": (Yeo114,),
    "Yeo17": (Yeo17,),
    **{f"Schaefer{size}": (Schaefer, size) for size in SCHAEFER_SIZES},
    "TianS1": (Tian, 1),
    "TianS2": (Tian, 2),
}
NAMES = tuple(BUILT_IN)
