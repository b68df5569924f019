"""Regions on the standard 2 mm grid of MNI152, which the maps of results are drawn from."""

import gzip
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

SHAPE = (91, 109, 91)
AFFINE = np.array([[2.0, 0, 0, -90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
SPHERE_RADIUS = 10  # mm


def spheres(regions: pd.DataFrame) -> Array:
    """Each voxel's row in `regions`, or -1: the nearest centre within `SPHERE_RADIUS`."""
    from scipy.spatial import KDTree

    centres = regions[["x", "y", "z"]].to_numpy(float)
    placed = np.flatnonzero(np.isfinite(centres).all(axis=1))
    points = np.indices(SHAPE).reshape(3, -1).T @ AFFINE[:3, :3] + AFFINE[:3, 3]
    _, nearest = KDTree(centres[placed]).query(points, distance_upper_bound=SPHERE_RADIUS)
    return np.append(placed, -1)[nearest].reshape(SHAPE)


def as_image(values: Array) -> Any:
    """A NIfTI image of whole numbers on the grid."""
    import nibabel as nb  # Slow to import

    image = nb.Nifti1Image(values.astype(np.int32), AFFINE)
    image.set_sform(AFFINE, "mni")
    image.set_qform(AFFINE, "mni")
    image.header.set_xyzt_units("mm")
    return image


def as_file(image: Any) -> bytes:
    """The content of a .nii.gz file, which is the same whenever it is written."""
    return gzip.compress(image.to_bytes(), 3, mtime=0)
