"""The connectivity measures as scikit-learn transformers over lists of (volume, region) arrays."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import optimize
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from bids_ecgcn.api.inputs import Series, by_atlas, taking_series
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.connectivity import group_sem, tangent
from bids_ecgcn.connectivity.measures import MEASURES, Connectomes
from bids_ecgcn.connectivity.series import blank_missing, mean_of_present
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE


def _one_atlas(X: Any) -> Series:
    atlases = by_atlas(X)[0]
    if len(atlases) > 1:
        raise InputError(f"Expected series in one atlas, but got {listing(atlases)}. Choose one.")
    return next(iter(atlases.values()))


def _gives_rows(measure: "_Measure") -> bool:
    if not measure.vectorize:
        raise AttributeError("Only with vectorize=True is the output a table with named columns.")
    return True


class _Measure(TransformerMixin, BaseEstimator):
    """A subclass gives `_fit` and `_transform`, which return (subject, source, target) matrices."""

    vectorize: bool
    n_jobs: int | None
    edges_: Edges
    regions_: tuple[str, ...]

    def __sklearn_tags__(self) -> Tags:
        tags = taking_series(super().__sklearn_tags__())
        tags.transformer_tags.preserves_dtype = []  # Each measure has a precision of its own
        return tags

    def _fit(self, series: Series) -> Array:
        raise NotImplementedError

    def _transform(self, people: Connectomes) -> Array:
        raise NotImplementedError

    @python_messages
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from a list of (volume, region) series. `y` is ignored."""
        self._fit(_one_atlas(X))
        return self

    @python_messages
    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Array:
        """`fit`, and return the same people's connectivity."""
        return self._shaped(self._fit(_one_atlas(X)))

    @python_messages
    def transform(self, X: Any) -> Array:
        """Give each person's (source, target) matrix or, with `vectorize`, their row of edges."""
        check_is_fitted(self)
        series = _one_atlas(X)
        series.check_against(self.regions_)
        people = Connectomes(series.values, compute=Compute.local(self.n_jobs))
        return self._shaped(self._transform(people))

    @available_if(_gives_rows)
    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """Each edge's name: `A -> B` if it has a direction, else `A -- B`.

        Parameters
        ----------
        input_features : list of str, optional
            The regions' names; by default the series' columns, or their positions from 0.
        """
        check_is_fitted(self)
        names = list(self.regions_)
        # A ColumnTransformer passes the name of the one column that held the series.
        if input_features is not None and len(input_features) > 1:
            Series([], tuple(map(str, input_features))).check_against(names)
            names = list(input_features)
        link = "->" if self.edges_.directed else "--"
        ends = zip(*self.edges_.cells, strict=True)
        return np.array([f"{names[one]} {link} {names[other]}" for one, other in ends], object)

    def inverse_transform(self, X: Any) -> Array:
        """From the output of `transform` to (subject, source, target) matrices."""
        check_is_fitted(self)
        values = np.array(X, dtype=float)
        regions = self.edges_.regions
        wanted = (self.edges_.count,) if self.vectorize else (regions, regions)
        if values.shape[-len(wanted) :] != wanted:
            raise InputError(f"Expected the shape {wanted} for each subject, not {values.shape}.")
        return self.edges_.matrices(values) if self.vectorize else values

    def _shaped(self, matrices: Array) -> Array:
        return self.edges_.vectorize(matrices) if self.vectorize else matrices


class GroupSparseEC(_Measure):
    """Effective connectivity, by the group-constrained sparse model of Jun et al. (2020).

    Each region is regressed on the others, and an edge is kept or dropped for all subjects
    together. Rows of NaN are skipped; a NaN or constant region gets zero weights. A weight's
    direction is not causal evidence: see `orientation`.

    Parameters
    ----------
    alpha : float
        How sparse the result is. Larger values keep fewer edges, and 1 keeps none.
    tol : float
        How exactly to solve: the duality gap to reach, relative to the objective at zero.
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
    regions_ : tuple of str

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import GroupSparseEC
    >>> series = np.random.default_rng(0).normal(size=(10, 100, 4))
    >>> series[:, :, 1] += series[:, :, 0]
    >>> ec = GroupSparseEC(alpha=0.5).fit(series)
    >>> bool(ec.support_[0, 1]), ec.transform(series[:2]).shape
    (True, (2, 4, 4))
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

    def _fit(self, series: Series) -> Array:
        gram = Connectomes(series.values).correlations.matrices
        compute = Compute.local(self.n_jobs, self.device)
        solution = group_sem.solve(gram, self.alpha, self.tol, compute, self.max_iter)
        self.template_ = solution.template
        self.support_ = solution.template.norms > 0
        self.duality_gap_ = solution.duality_gap
        self.n_iter_ = solution.iterations
        self.regions_ = series.regions
        self.edges_ = Edges(gram.shape[1], directed=True)
        return solution.weights

    def _transform(self, people: Connectomes) -> Array:
        return self.template_.weights(people.correlations.matrices, people.compute)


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

    Attributes
    ----------
    mean_ : (source, target) array
        The fitted subjects' mean.
    reference_ : (region, region) array or None
        For `tangent`, the geometric mean of the fitted subjects.
    edges_ : Edges
    regions_ : tuple of str

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import Connectivity
    >>> series = np.random.default_rng(0).normal(size=(10, 100, 3))
    >>> measure = Connectivity("pearson", vectorize=True)
    >>> rows = measure.fit_transform(series)
    >>> measure.get_feature_names_out(["A", "B", "C"]).tolist()
    ['A -- B', 'A -- C', 'B -- C']
    >>> measure.inverse_transform(rows).shape
    (10, 3, 3)
    """

    def __init__(
        self, kind: str = "pearson", vectorize: bool = False, n_jobs: int | None = None
    ) -> None:
        self.kind = kind
        self.vectorize = vectorize
        self.n_jobs = n_jobs

    def _fit(self, series: Series) -> Array:
        kinds = [name for name, each in MEASURES.items() if each.modelled and not each.transductive]
        if self.kind not in kinds:
            raise InputError(f"kind must be one of {', '.join(kinds)}, not {self.kind!r}.")
        people = Connectomes(series.values, compute=Compute.local(self.n_jobs))
        measure = MEASURES[self.kind]
        matrices, self.reference_ = measure.fit(people, np.arange(len(series.values)))
        matrices = blank_missing(matrices, people.correlations.present)
        self.regions_ = series.regions
        self.edges_ = Edges(len(series.regions), measure.directed)
        self.mean_ = mean_of_present(matrices)
        return self._filled(matrices)

    def _transform(self, people: Connectomes) -> Array:
        matrices = MEASURES[self.kind].matrices(people, self.reference_)
        return self._filled(blank_missing(matrices, people.correlations.present))

    def _filled(self, matrices: Array) -> Array:
        np.copyto(matrices, self.mean_, where=np.isnan(matrices))
        return matrices

    def inverse_transform(self, X: Any) -> Array:
        """From the output of `transform` to (subject, source, target) matrices.

        As in nilearn, `tangent` gives back the shrunk correlation matrices. To lay out a model's
        weights as a matrix, use `edges_.matrices(weights)`.
        """
        matrices = super().inverse_transform(X)
        if self.vectorize:
            np.einsum("...ii->...i", matrices)[:] = self.mean_.diagonal()
        if self.reference_ is None:
            return matrices
        restore = _with_unit_diagonal if self.vectorize else _from_tangent
        root = tangent.spectral(self.reference_, np.sqrt)
        stack = matrices.reshape(-1, *root.shape)
        return np.reshape([restore(each, root) for each in stack], matrices.shape)


def _from_tangent(matrix: Array, root: Array) -> Array:
    return root @ tangent.spectral(matrix, np.exp) @ root


def _with_unit_diagonal(matrix: Array, root: Array) -> Array:
    """`_from_tangent` of a matrix that lacks its diagonal: find the one that gives correlations."""
    step = np.linalg.inv(root**2)  # The inverse of the Jacobian at the reference

    def excess(diagonal: Array) -> Array:
        return step @ np.log(_from_tangent(matrix + np.diag(diagonal), root).diagonal())

    found = optimize.root(excess, np.zeros(len(root)), method="df-sane", options={"fatol": 1e-7})
    if not found.success:
        raise InputError("These are no tangent features. For weights, use `edges_.matrices`.")
    return _from_tangent(matrix + np.diag(found.x), root)
