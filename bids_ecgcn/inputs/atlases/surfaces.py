"""CBIG's labels on the fsaverage and fsLR meshes."""

import re

import numpy as np

from bids_ecgcn.core.data import Array, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import AtlasFile

DENSITIES = {10242: "10k", 40962: "41k", 163842: "164k"}
FSLR_VERTICES = 32492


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
    """nibabel refuses CBIG's header, so the values are read from the end: left, then right."""
    path = file.fetch()
    both = np.frombuffer(path.read_bytes()[-8 * FSLR_VERTICES :], "<f4").reshape(2, FSLR_VERTICES)
    labels = both["LR".index(hemisphere)]
    own = atlas.regions["index"][atlas.regions["hemisphere"] == hemisphere]
    if not np.isin(labels, [0, *own]).all():
        raise InputError(f"{path} does not hold the labels of {atlas.name}; use volumes instead.")
    return labels.astype(int)


def fsaverage_labels(file: AtlasFile, atlas: Atlas, n_vertices: int) -> tuple[Array, str]:
    """By the names in an fsaverage5 annotation, and a note of where they come from."""
    from nibabel.freesurfer import read_annot

    codes, _, names = read_annot(file.fetch())
    index = dict(zip(atlas.names, atlas.regions["index"], strict=True))
    labels = np.array([*(index.get(name.decode(), 0) for name in names), 0])[codes]
    if n_vertices == len(labels):
        return labels, file.name
    # The finer fsaverage meshes begin with the vertices of fsaverage5.
    note = f"{file.name}, on the {len(labels)} vertices that the mesh shares with fsaverage5"
    return np.pad(labels, (0, n_vertices - len(labels))), note
