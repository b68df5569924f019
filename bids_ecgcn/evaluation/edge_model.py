"""A linear model of each connection, with cluster-robust tests.

Each column of (subject, column) values is regressed on the tested columns and the covariates, over
the subjects who have it. The p-value assumes neither equal variances nor unrelated subjects. It
takes the sandwich variance over families, with the leverage correction of Bell and McCaffrey (2002;
CR2), and Satterthwaite's degrees of freedom in the form that Pustejovsky and Tipton (2018) give for
several tested columns. For two plain groups that is Welch's statistic; for two rows of each person,
the paired t.

A number can lie so far from the others that one person decides a slope. The sandwich then rests on
that person's residual, and has less than one degree of freedom. So such values of the design are
winsorised (Dixon 1960). No connection has a say in that, so the tests stay valid, and a slope keeps
its units.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.linalg import orth

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import column_pieces

EXTREME_SDS = 4  # From the mean of the others, in their SD
EXTREME_SHARE = 0.05  # Of the sum of squares. In a large cohort, 4 SDs decide nothing.
FEWEST_OTHERS = 8  # To take an SD from

SAMPLED_COLUMNS = 500
PRIOR_COLUMNS = 3  # Draws each subject's variance to the others' when there are few columns
ROUNDING = 1e-9
TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Design:
    """The regressors, which are the same for every connection."""

    tested: Array  # (subject, column)
    nuisance: Array  # (subject, column): orthonormal. It spans the constant, unless that is tested
    families: Array  # (subject,): numbers from 0, shared by relatives and by one person's rows
    # The same without some covariates, if an effect counts only where both designs agree on it
    unadjusted: "Design | None" = None

    @classmethod
    def of(
        cls, tested: Array, covariates: pd.DataFrame | None = None, families: Array | None = None
    ) -> Self:
        """`tested` is a number or 0/1 for each subject, or the `indicators` of several groups.

        Covariates that are not numbers are categories. They may repeat each other, and have gaps.
        """
        tested = np.apply_along_axis(winsorised, 0, np.asarray(tested, float))
        subjects = len(tested)
        columns = [] if covariates is None else [_coded(each) for _, each in covariates.items()]
        return cls(
            tested.reshape(subjects, -1),
            orth(np.column_stack([np.ones(subjects), *columns]), rcond=1e-6),
            np.arange(subjects) if families is None else pd.factorize(np.asarray(families))[0],
        )

    @classmethod
    def of_mean(cls, covariates: pd.DataFrame, families: Array) -> Self:
        """A test of the constant: the mean of a subject whose numeric covariates are all 0."""
        values = covariates.to_numpy(float)
        nuisance = _orthonormal(values / (np.linalg.norm(values, axis=0) + TINY))
        return cls(np.ones((len(values), 1)), nuisance, pd.factorize(families)[0])


@dataclass(frozen=True, eq=False)
class Noise:
    """The working covariance of the errors, estimated from the residuals of many columns.

    It changes no effect and no t. A few noisy subjects leave fewer degrees of freedom than the
    design alone suggests (Imbens and Kolesár 2016), and one column is too little to tell.
    """

    scales: Array  # (subject,): SDs, with the smallest at 1
    correlation: float  # Between the errors of relatives

    @staticmethod
    def sample(values: Array) -> Array:
        """An evenly spaced sample of the columns that vary."""
        varies = []
        for some in column_pieces(values.shape[1], len(values)):
            piece = values[:, some]
            varies.append(np.fmax.reduce(piece) > np.fmin.reduce(piece))
        varying = np.flatnonzero(np.concat(varies))
        return values[:, varying[:: 1 + len(varying) // SAMPLED_COLUMNS]]

    @classmethod
    def of(cls, values: Array, design: Design) -> Self:
        sample = cls.sample(values).astype(float)
        missing = np.isnan(sample)
        basis = _orthonormal(np.column_stack([design.nuisance, _centred_unit(design.tested)]))
        residuals = residualise(basis, np.where(missing, mean_of_present(sample), sample))
        residuals /= np.linalg.norm(residuals, axis=0) + TINY
        residuals[missing] = 0
        lengths = np.linalg.norm(residuals, axis=1) + TINY
        # Each subject's residual degrees of freedom, summed over the columns that they have
        free = np.maximum(1 - np.vecdot(basis, basis), 0) * np.sum(~missing, axis=1)
        typical = lengths @ lengths / max(free.sum(), 1)
        scales = np.sqrt((lengths**2 + PRIOR_COLUMNS * typical) / (free + PRIOR_COLUMNS))
        totals = _family_sums(design.families) @ (residuals / lengths[:, None])
        sizes = np.bincount(design.families)
        correlation = (np.vdot(totals, totals) - len(values)) / max(sizes @ (sizes - 1), 1)
        return cls(scales / scales.min(), float(np.clip(correlation, 0, 0.99)))


@dataclass(frozen=True, eq=False)
class EdgeFit:
    """A row for each column of values; NaN where it cannot be tested."""

    coefficients: Array  # (column, tested)
    t: Array  # Of ordinary least squares; the root of F for several tested columns
    robust_t: Array
    p: Array


@dataclass(frozen=True, eq=False)
class ScoreContributions:
    """Each family's term of the score statistic, whitened so that their squares sum to 1."""

    by_family: Array  # (tested, family, column)
    observed: Array  # (column,): the squared length of their sum
    residuals: Array  # (subject, column), of the null model; NaN where missing or not tested


def fit_columns(values: Array, design: Design, noise: Noise) -> tuple[EdgeFit, ScoreContributions]:
    """Test (subject, column) values. Columns that lack the same subjects share one model."""
    columns = values.shape[1]
    tested = design.tested.shape[1]
    fit = EdgeFit(np.full((columns, tested), np.nan), *np.full((3, columns), np.nan))
    by_family = np.zeros((tested, design.families.max() + 1, columns), np.float32)
    scores = ScoreContributions(by_family, np.full(columns, np.nan), np.full(values.shape, np.nan))
    for alike in by_missing_subjects(values):
        rows = np.flatnonzero(~np.isnan(values[:, alike[0]]))
        model = _LinearModel.of(design, noise, rows)
        if model is None:
            continue
        own = values[np.ix_(rows, alike)].astype(float)
        residuals = residualise(model.nuisance, own)
        varies = np.linalg.norm(residuals, axis=0) > ROUNDING * np.linalg.norm(own, axis=0)
        kept = alike[varies]
        residuals = residuals[:, varies]
        fit.coefficients[kept], fit.t[kept], fit.robust_t[kept], fit.p[kept] = model.test(residuals)
        by_family[..., kept], scores.observed[kept] = model.scores(residuals)
        scores.residuals[np.ix_(rows, kept)] = residuals
    return fit, scores


def by_missing_subjects(values: Array) -> list[Array]:
    """The sets of columns that lack the same subjects."""
    alike: dict[bytes, list[int]] = {}
    for some in column_pieces(values.shape[1], len(values)):
        patterns = np.packbits(np.isnan(values[:, some]), axis=0).T
        for column, pattern in enumerate(patterns, some.start):
            alike.setdefault(pattern.tobytes(), []).append(column)
    return [np.array(columns) for columns in alike.values()]


def residualise(basis: Array, values: Array) -> Array:
    """(subject, column) values less their projection on the orthonormal columns of `basis`."""
    return values - basis @ (basis.T @ values)


def indicators(groups: Array) -> Array:
    """A 0/1 column for each group but the first in sorted order, which is the reference."""
    return np.equal.outer(groups, np.unique(groups)[1:]).astype(float)


def winsorised(values: Array) -> Array:
    """(subject,) values, each extreme one set to the nearest that is not. NaN stays NaN.

    The furthest value is set aside for as long as it is extreme among the rest. Others who are all
    alike give no scale, so a column of 0 and 1 never changes.
    """
    rest = np.sort(values[~np.isnan(values)])
    while len(rest) > FEWEST_OTHERS:
        squares = (rest - rest.mean()) ** 2
        furthest = 0 if squares[0] > squares[-1] else len(rest) - 1
        others = np.delete(rest, furthest)
        far = abs(rest[furthest] - others.mean()) > EXTREME_SDS * others.std(ddof=1)
        if not (np.ptp(others) and far and squares[furthest] > EXTREME_SHARE * squares.sum()):
            break
        rest = others
    return values.clip(rest[0], rest[-1]) if len(rest) else values


def extreme_outcomes(values: Array, ids: list[str]) -> pd.DataFrame:
    """extreme_outcomes.tsv: whose value is extreme, and what the tests took in its place."""
    tested = winsorised(values.astype(float))
    table = pd.DataFrame({"participant_id": ids, "value": values, "tested_as": tested})
    return table[values != tested].reset_index(drop=True)


def _coded(covariate: pd.Series) -> Array:
    """(subject, column): a category's indicators, or a number's z-scores and who lacks it.

    Those who lack a value thus get a mean of their own, and nobody is lost to a covariate. What
    winsorising takes from a number becomes one more column before it. So all of the number is
    allowed for, but its extreme values do not set everyone else's slope.
    """
    if not pd.api.types.is_numeric_dtype(covariate):
        return pd.get_dummies(covariate).to_numpy(float)
    values = covariate.to_numpy(float, na_value=np.nan)
    kept = winsorised(values)
    excess = np.nan_to_num(values - kept)
    columns = []
    for each in map(pd.Series, [excess, kept] if excess.any() else [kept]):
        scaled = (each - each.mean()) / (each.std() or 1)
        columns += [scaled.fillna(0), each.isna()]
    return np.column_stack(columns)


@dataclass(frozen=True, eq=False)
class _LinearModel:
    """The design of the subjects who have some columns, ready for any number of those columns."""

    nuisance: Array  # (row, column), orthonormal
    tested: Array  # (row, column), orthonormal, and at right angles to the nuisance
    to_coefficients: Array  # (tested, tested): back from that basis to the columns as given
    sums: list[sparse.csc_array]  # (family, row) for each tested column: residuals to CR2 scores
    scales: Array  # (row, 1): each row's noise
    weighted: Array  # The nuisance over the scales, orthonormal
    null_sums: list[sparse.csc_array]  # Like `sums`, from the residuals of that weighted null model
    freedom: float  # Of the denominator of F

    @classmethod
    def of(cls, design: Design, noise: Noise, rows: Array) -> Self | None:
        """None if these rows cannot tell the tested columns from the nuisance, or from noise."""
        nuisance = _orthonormal(design.nuisance[rows])
        raw = design.tested[rows]
        count = raw.shape[1]
        if len(rows) <= nuisance.shape[1] + count:
            return None
        tested = _orthonormal(residualise(nuisance, _centred_unit(raw)))
        if tested.shape[1] < count:
            return None
        families = design.families[rows]
        size = design.families.max() + 1
        corrected = _cr2_weights(tested, np.column_stack([nuisance, tested]), families)
        scales = noise.scales[rows, None]
        freedom = (
            _satterthwaite(tested, corrected, tested * scales, noise.correlation, families)
            - count
            + 1
        )
        if freedom < 1:
            return None
        weighted = np.linalg.qr(nuisance / scales).Q
        null_corrected = _cr2_weights(tested * scales, weighted, families)
        sums = [_family_sums(families, column, size) for column in corrected.T]
        null_sums = [_family_sums(families, column, size) for column in null_corrected.T]
        to_coefficients = np.linalg.inv(tested.T @ raw)
        return cls(nuisance, tested, to_coefficients, sums, scales, weighted, null_sums, freedom)

    def test(self, null_residuals: Array) -> tuple[Array, Array, Array, Array]:
        """The fields of `EdgeFit`, from the (row, column) residuals given the nuisance.

        The robust statistic is Wald's, which is referred to F as Hotelling's T-squared is.
        """
        rows, count = self.tested.shape
        along = self.tested.T @ null_residuals
        residuals = null_residuals - self.tested @ along
        variance = np.sum(residuals**2, axis=0) / (rows - self.nuisance.shape[1] - count)
        ordinary = np.sum(along**2, axis=0) / count / (variance + TINY)
        whitening = _whitening(np.array([each @ residuals for each in self.sums]))
        robust = np.sum(np.einsum("cst,tc->sc", whitening, along) ** 2, axis=0) / count
        p = special.fdtrc(count, self.freedom, robust * self.freedom / (self.freedom + count - 1))
        coefficients = (self.to_coefficients @ along).T
        sign = np.sign(coefficients[:, 0]) if count == 1 else 1
        return coefficients, sign * np.sqrt(ordinary), sign * np.sqrt(robust), p

    def scores(self, null_residuals: Array) -> tuple[Array, Array]:
        """The first two fields of `ScoreContributions`.

        Unweighted, the null model would follow a small noisy group, shrink its residuals just when
        it stands out by chance, and so make the data look more extreme than their permutations.
        """
        residuals = residualise(self.weighted, null_residuals / self.scales)
        by_family = np.array([each @ residuals for each in self.null_sums])
        whitening = _whitening(by_family)
        total = np.einsum("cst,tc->sc", whitening, self.tested.T @ null_residuals)
        return np.einsum("cst,tfc->sfc", whitening, by_family), np.sum(total**2, axis=0)


def _cr2_weights(weights: Array, basis: Array, families: Array) -> Array:
    """(row, column) weights times (I - H)^-1/2 within each family, H being the hat matrix.

    That undoes what fitting the orthonormal `basis` takes from the variance of the residuals.
    """
    order = np.argsort(families, kind="stable")
    sizes = np.bincount(families)[families]
    corrected = weights / np.sqrt(np.maximum(1 - np.vecdot(basis, basis), ROUNDING))[:, None]
    for size in np.unique(sizes[sizes > 1]):
        members = order[sizes[order] == size].reshape(-1, size)  # (family, member)
        leverages, vectors = np.linalg.eigh(basis[members] @ basis[members].mT)
        gains = np.maximum(1 - leverages, ROUNDING)[..., None] ** -0.5
        corrected[members] = vectors @ (gains * (vectors.mT @ weights[members]))
    return corrected


def _satterthwaite(
    weights: Array, corrected: Array, scaled: Array, correlation: float, families: Array
) -> float:
    """The degrees of freedom of the Wishart that varies as much as the sandwich would.

    The (row, tested) `weights` are also given `corrected` by CR2, and `scaled` by each row's noise.
    """
    summing = _family_sums(families)
    count = weights.shape[1]
    totals = summing @ scaled
    own_products = summing @ np.einsum("ns,nt->nst", scaled, scaled).reshape(len(scaled), -1)
    # Each family's (tested, tested) part of the variance under the working covariance
    shares = (1 - correlation) * own_products.reshape(-1, count, count)
    shares += correlation * np.einsum("fs,ft->fst", totals, totals)
    shares = np.linalg.pinv(shares.sum(axis=0)) @ shares
    inflation = (
        summing @ np.vecdot(corrected, corrected) / (summing @ np.vecdot(weights, weights) + TINY)
    )
    variances = np.einsum("fss->f", shares) ** 2 + np.einsum("fst,fts->f", shares, shares)
    return float(count * (count + 1) / (inflation @ variances))


def _whitening(by_family: Array) -> Array:
    """For each column, the inverse root of the (tested, tested) sum of products over families."""
    spectrum, vectors = np.linalg.eigh(np.einsum("sfc,tfc->cst", by_family, by_family))
    return vectors.mT / np.sqrt(np.maximum(spectrum, ROUNDING * spectrum[:, -1:] + TINY))[..., None]


def _family_sums(
    families: Array, weights: Array | None = None, size: int | None = None
) -> sparse.csc_array:
    """The (family, row) matrix that takes a weighted sum within each family."""
    weights = np.ones(len(families)) if weights is None else weights
    shape = (size or families.max() + 1, len(families))
    return sparse.csc_array((weights, families, np.arange(len(families) + 1)), shape)


def _orthonormal(columns: Array) -> Array:
    """Orthonormal columns with the span of `columns`, whose lengths are 1 at most."""
    spectrum, vectors = np.linalg.eigh(columns.T @ columns)
    kept = spectrum > ROUNDING
    return columns @ (vectors[:, kept] / np.sqrt(spectrum[kept]))


def _centred_unit(columns: Array) -> Array:
    """Each column centred, and scaled to a length of 1. The constant is only scaled."""
    centred = columns - columns.mean(axis=0) * (np.ptp(columns, axis=0) > 0)
    return centred / (np.linalg.norm(centred, axis=0) + TINY)
