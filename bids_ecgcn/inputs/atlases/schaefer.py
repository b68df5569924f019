"""The parcels of Schaefer et al. (2018), in 17 networks, as TemplateFlow has them."""

import logging
from functools import cached_property

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import AtlasFile, Unavailable
from bids_ecgcn.inputs.atlases.parcellation import (
    Parcellation,
    cbig_regions,
    digest,
    with_centroids,
)
from bids_ecgcn.inputs.atlases.spaces import NLIN6, NLIN2009, correction
from bids_ecgcn.inputs.atlases.volume import LabelVolume, overlaps

log = logging.getLogger(__name__)


class Schaefer(Parcellation):
    """The MNI152NLin2009cAsym volume and its table define the regions in every space."""

    def __init__(self, size: int) -> None:
        self.size = size
        table = pd.read_csv(_table(size).fetch(), sep="\t")
        table = table[table["index"] > 0].sort_values("index")
        self.volume = LabelVolume.read(_image(size, NLIN2009).fetch())
        regions = cbig_regions(table["index"].tolist(), table["name"].tolist())
        self.atlas = Atlas(f"Schaefer{size}", with_centroids(regions, self.volume))
        self.space = NLIN2009
        self.description = {
            "AtlasName": f"Schaefer 2018, {size} parcels in 17 networks",
            "License": "MIT",
            "Description": "Schaefer et al. (2018), Cereb Cortex 28:3095-3114; from TemplateFlow.",
            "ReferencesAndLinks": ["https://doi.org/10.1093/cercor/bhx179"],
        }
        self.fingerprint = digest(regions, self.volume)

    @staticmethod
    def files(size: int) -> list[AtlasFile]:
        return [_table(size), _image(size, NLIN2009), _image(size, NLIN6)]

    def _volume(self, space: str | None) -> tuple[LabelVolume, str]:
        if not (space or "").startswith("MNI152NLin6"):
            return self.volume, NLIN2009
        return self._for_nlin6

    @cached_property
    def _for_nlin6(self) -> tuple[LabelVolume, str]:
        try:
            return self._renumbered(LabelVolume.read(_image(self.size, NLIN6).fetch())), NLIN6
        except Unavailable as error:
            log.warning("%s Until then, the %s volume is mapped to %s.", error, NLIN2009, NLIN6)
            return self.volume, NLIN2009

    def _renumbered(self, other: LabelVolume) -> LabelVolume:
        """Releases of the atlas number the same parcels differently, so match them by overlap."""
        own, _ = self.volume.resample(
            other.labels.shape, other.affine, correction(NLIN2009, NLIN6)[0]
        )
        shared = overlaps(other.labels, own, max(self.size, int(other.labels.max())))
        if np.array_equal(shared.argmax(axis=1), np.arange(self.size)):
            return other
        from scipy.optimize import linear_sum_assignment

        theirs, ours = linear_sum_assignment(shared, maximize=True)
        if len(ours) != self.size or shared[theirs, ours].sum() < 0.6 * shared.sum():
            raise InputError(
                f"{_image(self.size, NLIN6).fetch()} is not {self.atlas.name}; delete it."
            )
        numbers = np.array([0, *(ours + 1)], own.dtype)
        return LabelVolume(np.asfortranarray(numbers[other.labels]), other.affine)


def _table(size: int) -> AtlasFile:
    return AtlasFile(f"tpl-{NLIN2009}/tpl-{NLIN2009}_{_entities(size)}.tsv", rows=size)


def _image(size: int, space: str) -> AtlasFile:
    return AtlasFile(f"tpl-{space}/tpl-{space}_res-02_{_entities(size)}.nii.gz")


def _entities(size: int) -> str:
    return f"atlas-Schaefer2018_desc-{size}Parcels17Networks_dseg"
