"""Several atlases as one, such as a cortical and a subcortical one."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases.parcellation import Labels, Parcellation


class Joined(Parcellation):
    """The regions of each part in turn. Where parts overlap, the earlier keeps its voxels."""

    def __init__(self, parts: Sequence[Parcellation]) -> None:
        self.parts, self.space = parts, parts[0].space
        regions = pd.concat([part.atlas.regions for part in parts], ignore_index=True)
        name = "+".join(part.atlas.name for part in parts)
        twice = regions["name"][regions["name"].duplicated()]
        if len(twice):
            raise InputError(
                f"The parts of --atlas {name} both have {listing(twice, 3)}. To use each on its "
                "own, put a space between them."
            )
        self.atlas = Atlas(name, regions.assign(index=range(1, len(regions) + 1)))
        self.fingerprint = "+".join(part.fingerprint for part in parts)
        credits = [part.description for part in parts]
        self.description = {
            key: "; ".join(str(each[key]) for each in credits if key in each)
            for key in ("Name", "License", "Description")
        }
        links = [link for each in credits for link in each.get("ReferencesAndLinks", ())]
        self.description["ReferencesAndLinks"] = links

    def on_grid(self, space: str | None, shape: Sequence[int], affine: Array) -> Labels:
        return self._labels([part.on_grid(space, shape, affine) for part in self.parts])

    def on_surface(self, space: str, hemisphere: str, n_vertices: int) -> Labels:
        return self._labels([part.on_surface(space, hemisphere, n_vertices) for part in self.parts])

    def below_cortex(self, shape: Sequence[int], affine: Array) -> Array:
        return self._stacked([part.below_cortex(shape, affine) for part in self.parts])

    def _labels(self, parts: Sequence[Labels]) -> Labels:
        rows = self._stacked([part.rows for part in parts])
        alone = [
            np.bincount(part.rows[part.rows >= 0], minlength=len(part.expected)) for part in parts
        ]
        ceded = np.concatenate(alone) - self._sizes(rows)
        expected = np.concatenate([part.expected for part in parts]) - ceded
        quality = {
            key: "; ".join(dict.fromkeys(part.quality[key] for part in parts))
            for key in parts[0].quality
        }
        return Labels(rows, expected, quality)

    def _stacked(self, rows: Sequence[Array]) -> Array:
        result, start = np.full(rows[0].shape, -1, np.int32), 0
        for part, own in zip(self.parts, rows, strict=True):
            result = np.where((result < 0) & (own >= 0), own + start, result)
            start += len(part.atlas.regions)
        return result
