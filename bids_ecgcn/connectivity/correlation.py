"""Pearson and partial correlation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.connectivity.series import blank_missing, centred, check_series
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError

# Keeps the matrix invertible where Ledoit and Wolf's estimate is zero.
MIN_SHRINKAGE = 1e-6
# Their estimate needs the series. This is about what it comes to for a resting scan.
FIXED_SHRINKAGE = 0.05
LARGEST_CORRELATION = 1 - 1e-6
NOISE_RIDGE = 0.01  # Keeps the matrix of a short or band-passed scan invertible


def fisher_z(correlations: Array) -> Array:
    return np.arctanh(np.clip(correlations, -LARGEST_CORRELATION, LARGEST_CORRELATION))


@dataclass(frozen=True, eq=False)
class Correlations:
    """All that the instantaneous measures need to know of each subject.

    A missing region is taken as uncorrelated with every other, so `matrices` holds no NaN.
    """

    matrices: Array  # (subject, region, region), float64
    present: Array  # (subject, region)
    shrinkage: Array  # (subject,): Ledoit and Wolf's weight on the identity

    @classmethod
    def of(cls, series: Sequence[Array]) -> Self:
        check_series(series)
        subjects = len(series)
        regions = np.shape(series[0])[1]
        result = cls(
            np.empty((subjects, regions, regions)),
            np.empty((subjects, regions), bool),
            np.empty(subjects),
        )
        for subject, each in enumerate(series):
            values, _, present = centred(each)
            if present.sum() < 2:
                raise InputError("A series needs at least 2 regions that vary over time.")
            matrix = np.matmul(values.T, values, out=result.matrices[subject])
            weights = 1 / np.where(present, matrix.diagonal(), 1)
            scales = np.sqrt(weights)
            matrix *= np.einsum("i,j->ij", scales, scales)
            lengths = np.square(values, out=values) @ weights * len(values)
            result.shrinkage[subject] = _ledoit_wolf(lengths, matrix, present.sum())
            np.fill_diagonal(matrix, 1)
            result.present[subject] = present
        return result

    @classmethod
    def precomputed(cls, matrices: Sequence[Array]) -> Self:
        given = np.array(matrices, float)
        present = ~np.isnan(np.einsum("nii->ni", given))
        np.nan_to_num(given, copy=False)
        np.einsum("nii->ni", given)[:] = 1
        for matrix in given:  # Rounding leaves eigenvalues below zero, which have no logarithm.
            spectrum, vectors = np.linalg.eigh(matrix)
            if spectrum[0] < -MIN_SHRINKAGE:
                matrix[:] = vectors * np.maximum(spectrum, 0) @ vectors.T
                matrix /= np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        return cls(given, present, np.full(len(given), FIXED_SHRINKAGE))

    def __len__(self) -> int:
        return len(self.matrices)

    def __getitem__(self, subjects: Array | slice) -> Self:
        return type(self)(self.matrices[subjects], self.present[subjects], self.shrinkage[subjects])

    def shrunk(self) -> Array:
        """The matrices moved towards the identity by Ledoit and Wolf's weight."""
        result = (1 - self.shrinkage[:, None, None]) * self.matrices
        np.einsum("nii->ni", result)[:] += self.shrinkage[:, None]
        return result

    def pearson(self) -> Array:
        """No copy is made unless a region is missing."""
        return self.matrices if self.present.all() else blank_missing(self.matrices, self.present)

    def partial(self) -> Array:
        """From the shrunk matrices: band-passed series have fewer dimensions than regions."""
        precision = np.linalg.inv(self.shrunk())
        scale = np.einsum("nii->ni", precision) ** -0.5
        result = -precision * scale[:, :, None] * scale[:, None, :]
        np.einsum("nii->ni", result)[:] = 1
        return blank_missing(result, self.present)


def pearson(series: Array) -> Array:
    """Plain Pearson correlation of a (volume, region) series.

    Parameters
    ----------
    series : (volume, region) array
        A row of NaN is a censored volume.

    Returns
    -------
    (source, target) array

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import pearson
    >>> series = np.random.default_rng(0).normal(size=(200, 3))
    >>> series[:, 1] += series[:, 0]
    >>> bool(pearson(series)[0, 1] > 0.6)
    True
    """
    return Correlations.of([series]).pearson()[0]


def partial(series: Array) -> Array:
    """Partial correlation of a (volume, region) series, with Ledoit-Wolf shrinkage.

    Parameters
    ----------
    series : (volume, region) array
        A row of NaN is a censored volume.

    Returns
    -------
    (source, target) array

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import partial, pearson
    >>> series = np.random.default_rng(0).normal(size=(200, 3))
    >>> series[:, 1:] += series[:, :1]  # Regions 1 and 2 share only region 0
    >>> bool(abs(partial(series)[1, 2]) < 0.2 < pearson(series)[1, 2])
    True
    """
    return Correlations.of([series]).partial()[0]


def _ledoit_wolf(lengths: Array, matrix: Array, regions: int) -> float:
    """Ledoit and Wolf (2004) from the correlations, and each z-scored volume's squared length.

    scikit-learn has this too, but importing it takes longer than a participant job's own work.
    """
    squared_norm = float(np.vdot(matrix, matrix))
    distance = squared_norm - regions
    noise = (np.mean(lengths**2) - squared_norm) / len(lengths)
    return float(np.clip(noise / distance, MIN_SHRINKAGE, 1)) if distance > 0 else 1.0


def matrix_noise(matrix: Array) -> float:
    """The median absolute partial correlation of a (region, region) correlation matrix.

    Most pairs of regions have no direct link. So it follows the length of the scan, and hardly
    changes with an effect in some connections. A missing region is left out.
    """
    present = ~np.isnan(matrix.diagonal())
    values, vectors = np.linalg.eigh(matrix[np.ix_(present, present)].astype(float))
    precision = vectors / (np.maximum(values, 0) + NOISE_RIDGE) @ vectors.T
    scales = np.sqrt(precision.diagonal())
    partials = precision / scales / scales[:, None]
    return float(np.median(np.abs(partials[np.triu_indices_from(partials, 1)])))
