"""The parcels of Schaefer et al. (2018), in 17 networks, under CBIG's corrected names."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import Archive, AtlasFile, Unavailable
from bids_ecgcn.inputs.atlases.names import TEMPLATEFLOW_SIZES, built_in_space
from bids_ecgcn.inputs.atlases.parcellation import (
    Parcellation,
    cbig_regions,
    digest,
    with_centroids,
)
from bids_ecgcn.inputs.atlases.spaces import NLIN6, NLIN2009, correction
from bids_ecgcn.inputs.atlases.surfaces import fsaverage_labels, fslr_labels, is_fslr
from bids_ecgcn.inputs.atlases.volume import LabelVolume, overlaps

log = logging.getLogger(__name__)


class Schaefer(Parcellation):
    """CBIG's table names and numbers the regions. TemplateFlow adds a volume in fMRIPrep's space.

    That volume predates CBIG's correction of 2019, which renamed parcels and renumbered a few,
    but moved none. So the fingerprint is still that of TemplateFlow's files.
    """

    def __init__(self, size: int) -> None:
        self.size, name = size, f"Schaefer{size}"
        regions = cbig_regions(_cbig_table(size))
        self.volume = LabelVolume.read(_cbig_image(size).fetch())
        self.atlas = Atlas(name, with_centroids(regions, self.volume))
        self.space = built_in_space(name)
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
        former, warp = self._former_volume, correction(NLIN6, NLIN2009)[0]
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


def current_names(atlas: str, names: Sequence[str]) -> list[str]:
    """The `names` of what version 0.1.0 stored under TemplateFlow's, as they are today.

    Some old names now mean another parcel, so only the whole old set is translated.
    """
    sizes = {f"Schaefer{size}": size for size in TEMPLATEFLOW_SIZES}
    if atlas not in sizes or not any("_Limbic_" in name for name in names):  # Now LimbicA and B
        return list(names)
    renamed = _renamed(sizes[atlas])
    return [renamed[name] for name in names] if renamed.keys() == set(names) else list(names)


@cache
def _renamed(size: int) -> dict[str, str]:
    try:
        return Schaefer(size).renamed()
    except Unavailable as error:
        log.warning("%s Until then, these outputs keep their uncorrected names.", error)
        return {}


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
    return _templateflow(f"{_entities(size)}.tsv")


def _former_image(size: int) -> AtlasFile:
    return _templateflow(f"res-02_{_entities(size)}.nii.gz")


def _templateflow(ending: str) -> AtlasFile:
    return AtlasFile.pinned(f"tpl-{NLIN2009}/tpl-{NLIN2009}_{ending}", Archive.TEMPLATEFLOW)


def _entities(size: int) -> str:
    return f"atlas-Schaefer2018_desc-{size}Parcels17Networks_dseg"
