"""Fit the map from MNI152NLin2009cAsym to MNI152NLin6Asym that the atlases use.

    python scripts/fit_template_shift.py SCHAEFER400_NLIN2009C.nii.gz SCHAEFER400_NLIN6.nii.gz

The first image is TemplateFlow's and the second CBIG's, both at 2 mm with 17 networks. The
displacement of the parcels' centroids is smoothed by a Gaussian process on a cosine basis. Its
smoothness is chosen by leave-one-out error, so that no other atlas takes part in the fit.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from bids_ecgcn.core.data import Array
from bids_ecgcn.inputs.atlases import parcellation
from bids_ecgcn.inputs.atlases.parcellation import LabelVolume, overlaps

PARCELS, TERMS = 400, 8


def matched_centroids(nlin2009: LabelVolume, nlin6: LabelVolume) -> tuple[Array, Array]:
    """The two releases number their parcels differently, so pair them by overlap."""
    moved, _ = nlin6.resample(nlin2009.labels.shape, nlin2009.affine, None)
    first, second = linear_sum_assignment(overlaps(nlin2009.labels, moved, PARCELS), maximize=True)
    labels = np.arange(1, PARCELS + 1)
    return nlin2009.centroids(labels)[first], nlin6.centroids(labels)[second]


def fit(points: Array, shifts: Array) -> tuple[float, Array]:
    """The leave-one-out error (mm) and the (direction, x, y, z) coefficients."""
    bases = [parcellation.cosines(points[:, axis], axis, TERMS) for axis in range(3)]
    design = np.einsum("pi,pj,pk->pijk", *bases).reshape(len(points), -1)
    frequency = (np.indices((TERMS,) * 3) ** 2).sum(axis=0).ravel()
    fits = []
    for power, noise in itertools.product((1, 2, 3, 4), np.logspace(-6, 1, 29)):
        prior = (1.0 + frequency) ** -power
        inverse = np.linalg.inv((design * prior) @ design.T + noise * np.eye(len(points)))
        weights = inverse @ shifts
        error = np.linalg.norm(weights / np.diag(inverse)[:, None], axis=1).mean()
        fits.append((error, (weights.T @ design * prior).reshape(3, TERMS, TERMS, TERMS)))
    return min(fits, key=lambda candidate: candidate[0])


def main(nlin2009: str, nlin6: str) -> None:
    start, end = matched_centroids(*(LabelVolume.read(Path(p)) for p in (nlin2009, nlin6)))
    error, coefficients = fit(start, end - start)
    content = {
        "Description": "Millimetres, on a cosine basis. Written by scripts/fit_template_shift.py.",
        "Coefficients": (coefficients.round(3) + 0.0).tolist(),
    }
    Path(parcellation.__file__).with_name("template_shift.json").write_text(
        json.dumps(content) + "\n"
    )
    before = np.linalg.norm(end - start, axis=1).mean()
    print(f"Mean centroid distance: {before:.2f} mm before, {error:.2f} mm after (leave-one-out)")


if __name__ == "__main__":
    main(*sys.argv[1:])
