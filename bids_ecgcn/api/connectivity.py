"""The connectivity measures as scikit-learn transformers over lists of (volume, region) arrays."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.connectivity.connectomes import Connectomes
from bids_ecgcn.connectivity.correlation import Correlations
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.connectivity.series import Columns, blank_missing, check_series, mean_of_present
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE


class _Measure(TransformerMixin, BaseEstimator):
    vectorize: bool
    n_jobs: int | None
    edges_: Edges
    columns_: Columns

    def _connectomes(self, series: Sequence[Array]) -> Connectomes:
        check_is_fitted(self)
        check_series(series, self.columns_)
        if (regions := np.shape(series[0])[1]) != self.edges_.regions:
            raise InputError(f"Fitted on {self.edges_.regions} regions, but given {regions}.")
        return Connectomes(series, compute=Compute.local(self.n_jobs))

    def _shaped(self, matrices: Array) -> Array:
        return self.edges_.vectorize(matrices) if self.vectorize else matrices


class GroupSparseEC(_Measure):
    """Group-constrained sparse SEM connectivity (Jun et al. 2020, Eq. 1).

    Each region is regressed on the others, and an edge is kept or dropped for all subjects
    together. Rows of NaN are skipped; a NaN or constant region gets zero weights. A weight's
    direction is not causal evidence: see `orientation`.

    Parameters
    ----------
    alpha : float
        The penalty, as a share of each target's lambda_max on z-scored series.
    tol : float
        The duality gap to reach, relative to the objective at zero.
    vectorize : bool
        Give each subject's off-diagonal weights as a row, in place of a (source, target) matrix.
    max_iter : int
        The most iterations for one target.
    n_jobs : int or None
        Cores to use; None takes all. The result does not depend on it.
    device : {"cpu", "cuda"}

    Attributes
    ----------
    duality_gap_ : float
        The worst target's relative gap.
    support_ : (source, target) array of bool
        The edges kept.
    n_iter_ : int
    edges_ : Edges
        `edges_.cells` gives the source and target of each vectorized feature.
    """

    def __init__(
        self,
        alpha: float = EC_ALPHA,
        tol: float = EC_TOLERANCE,
        vectorize: bool = False,
        max_iter: int = group_sem.MAX_ITERATIONS,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.alpha = alpha
        self.tol = tol
        self.vectorize = vectorize
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Sequence[Array], y: Any = None) -> Self:
        """Solve Eq. 1 for a list of (volume, region) arrays. `y` is ignored."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Sequence[Array], y: Any = None, **fit_params: Any) -> Array:
        """Solve Eq. 1, and return the (subject, source, target) weights."""
        gram = Correlations.of(X).matrices
        compute = Compute.local(self.n_jobs, self.device)
        solution = group_sem.solve(gram, self.alpha, self.tol, compute, self.max_iter)
        self.template_, self.columns_ = solution.template, check_series(X)
        self.support_ = solution.template.norms > 0
        self.duality_gap_, self.n_iter_ = solution.duality_gap, solution.iterations
        self.edges_ = Edges(gram.shape[1], directed=True)
        return self._shaped(solution.weights)

    def transform(self, X: Sequence[Array]) -> Array:
        """Any subjects' weights under the fitted group's constraint, each on their own."""
        gram = self._connectomes(X).correlations.matrices
        return self._shaped(self.template_.weights(gram, Compute.local(self.n_jobs)))


class Connectivity(_Measure):
    """Pearson, partial, tangent or Granger connectivity of z-scored series.

    Rows of NaN are skipped. The edges of a NaN or constant region get the mean of the fitted
    subjects who have that region.

    Parameters
    ----------
    kind : {"pearson", "partial", "tangent", "granger"}
    vectorize : bool
        Give each subject's edges as a row, in place of a (source, target) matrix.
    n_jobs : int or None
        Cores to use; None takes all.
    """

    def __init__(
        self, kind: str = "pearson", vectorize: bool = False, n_jobs: int | None = None
    ) -> None:
        self.kind = kind
        self.vectorize = vectorize
        self.n_jobs = n_jobs

    def fit(self, X: Sequence[Array], y: Any = None) -> Self:
        """Learn the mean and, for `tangent`, the reference. `y` is ignored."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Sequence[Array], y: Any = None, **fit_params: Any) -> Array:
        kinds = [name for name, each in MEASURES.items() if each.modelled and not each.transductive]
        if self.kind not in kinds:
            raise InputError(f"kind must be one of {', '.join(kinds)}, not {self.kind!r}.")
        self.columns_, measure = check_series(X), MEASURES[self.kind]
        self.edges_ = Edges(np.shape(X[0])[1], measure.directed)
        people = self._connectomes(X)
        matrices, self.reference_ = measure.fit(people, np.arange(len(X)))
        matrices = blank_missing(matrices, people.correlations.present)
        self.mean_ = mean_of_present(matrices)
        return self._shaped(np.where(np.isnan(matrices), self.mean_, matrices))

    def transform(self, X: Sequence[Array]) -> Array:
        people = self._connectomes(X)
        matrices = MEASURES[self.kind].matrices(people, self.reference_)
        matrices = blank_missing(matrices, people.correlations.present)
        return self._shaped(np.where(np.isnan(matrices), self.mean_, matrices))
