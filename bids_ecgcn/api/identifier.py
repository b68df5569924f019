"""Identification as a scikit-learn classifier over lists of (volume, region) arrays."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bids_ecgcn.api.inputs import by_atlas
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.connectivity.series import check_series
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers import METHODS, ClipTraining, Enrolment, method_names, methods
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings


class Identifier(ClassifierMixin, BaseEstimator):
    """Learns people from their scans, and tells whose another scan, or each clip of it, is.

    Every series is z-scored whole, so pass whole runs and let `predict_clips` cut them. Rows of NaN
    are gaps. Regions that any training series lacks are not used.

    Parameters
    ----------
    model : {"likelihood", "fingerprint", "cgcn", "cgcn-random", "convrnn"}
    settings : GroupSettings or None
        For the networks: `neighbours` (its first), `identify_epochs`, `random_seed` and so on.

    Attributes
    ----------
    classes_ : (person,) array
    regions_ : (region,) array of bool
        The regions in use.
    chosen_ : dict
        The mean weight of a person's own data, or the epoch, that the training series settled.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import Identifier
    >>> rng = np.random.default_rng(0)
    >>> mixing = rng.normal(size=(3, 6, 6))  # Each person's own
    >>> first, second = rng.normal(size=(2, 3, 200, 6)) @ mixing
    >>> Identifier().fit(first, ["Ann", "Bo", "Cy"]).predict(second).tolist()
    ['Ann', 'Bo', 'Cy']
    """

    def __init__(self, model: str = "likelihood", settings: GroupSettings | None = None) -> None:
        self.model = model
        self.settings = settings

    @python_messages
    def fit(self, X: Sequence[Array], y: Sequence[Any]) -> Self:
        """`y` names each series' person. A person may have several."""
        settings = GroupSettings.given(self.settings)
        names = method_names([self.model])
        by_atlas(X)  # Refuses series that look transposed
        self.columns_ = check_series(X)
        self.classes_, people = np.unique(y, return_inverse=True)
        if len(X) != len(people) or len(self.classes_) < 2:
            raise InputError(
                "Expected a name for each series, and at least 2 people, but got "
                f"{len(X)} series, {len(people)} names and {len(self.classes_)} people."
            )
        self.regions_: Array = np.asarray(Stretches.of(X).present.all(axis=0))
        regions = int(self.regions_.sum())
        if regions < 3:
            raise InputError(f"Expected 3 regions that every series has, not {regions}.")
        enrolment = Enrolment(Stretches.of([np.asarray(x)[:, self.regions_] for x in X]), people)
        method = methods(names, settings.neighbours, regions)[0]
        compute = Compute(device=settings.device)
        device = compute.with_device_resolved().device if method.is_network else "cpu"
        training = ClipTraining(settings, settings.identify_epochs, settings.random_seed, device)
        trained = method.enrol(enrolment, training)
        self.matcher_ = trained.matcher
        self.chosen_ = dict(trained.chosen)
        return self

    def decision_function(self, X: Sequence[Array]) -> Array:
        """(series, person) scores from all volumes; higher is more alike."""
        scans = [self._scan(series) for series in X]
        return np.array([self.matcher_.whole(scan) for scan in scans])

    def predict(self, X: Sequence[Array]) -> Array:
        """The person whom each whole series is most like."""
        best = self.decision_function(X).argmax(axis=1)
        return self.classes_[best]

    def predict_clips(self, series: Array, frames: int) -> Array:
        """The person named for each clip of one run. Clips neither overlap nor cross a gap."""
        scan = self._scan(series)
        least = METHODS[method_names([self.model])[0]].least_frames
        if frames < least:
            raise InputError(f"{self.model} needs clips of at least {least} frames, not {frames}.")
        return self.classes_[self.matcher_.clips(scan, [frames])[0].argmax(axis=1)]

    def _scan(self, series: Array) -> Stretches:
        check_is_fitted(self)
        check_series([series], self.columns_)
        present = Stretches.of([series]).present[0]
        if len(present) != len(self.regions_):
            raise InputError(f"Fitted on {len(self.regions_)} regions, but given {len(present)}.")
        lacking = np.flatnonzero(self.regions_ & ~present)
        if len(lacking):
            raise InputError(
                f"A series lacks columns {listing(lacking)}, which the model uses. Set them to NaN "
                "in a training series, and fit again."
            )
        return Stretches.of([np.asarray(series)[:, self.regions_]])
