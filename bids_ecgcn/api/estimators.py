"""Any model of the group level as a scikit-learn classifier or regressor of series."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from bids_ecgcn.analyses.options import check_models, name_unused
from bids_ecgcn.analyses.prediction.study import checked_models
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.api.parameters import RENAMED, SETTING_OF, combined, model_of, with_flat_parameters
from bids_ecgcn.api.people import People, compute_of, sample_of
from bids_ecgcn.api.series import taking_series
from bids_ecgcn.api.trained import Needs, train
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Number, SeveralGroups, Target, TwoGroups
from bids_ecgcn.inputs.phenotypes.cells import MISSING_CODES
from bids_ecgcn.models.base import Fitted, Model
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import DEFAULT, models_named
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TrainingSettings

at_the_edge = partial(python_messages, renamed=RENAMED)
log = logging.getLogger(__name__)


class ConnectomeEstimator(BaseEstimator):
    """What the classifier and the regressor share."""

    # With metadata routing on, scikit-learn passes these without being asked.
    __metadata_request__fit: ClassVar = {"phenotypes": True, "groups": True}
    __metadata_request__predict: ClassVar = {"phenotypes": True}
    __metadata_request__score: ClassVar = {"phenotypes": True}

    @with_flat_parameters
    def __init__(
        self,
        model: str | BaseEstimator = DEFAULT[0],
        settings: GroupSettings | None = None,
        *,
        measure: str | None = None,
        lasso: bool = False,
        **parameters: Any,
    ) -> None:
        if unknown := [name for name in parameters if name not in SETTING_OF]:
            raise TypeError(f"{type(self).__name__} has no parameter {listing(unknown)}.")
        self.model = model
        self.settings = settings
        self.measure = measure
        self.lasso = lasso
        for name in SETTING_OF:
            setattr(self, name, parameters.get(name))

    def __sklearn_tags__(self) -> Tags:
        return taking_series(super().__sklearn_tags__())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

    @at_the_edge
    def fit(
        self, X: Any, y: Any, phenotypes: pd.DataFrame | None = None, groups: Any = None
    ) -> Self:
        """Learn `y` from the series.

        Parameters
        ----------
        X : list of (volume, region) arrays, or data frame
            With several atlases, each person is a dict from the atlas's name to the series. A data
            frame has a row per person, with a column of series beside the phenotypes.
        y : (subject,) array
        phenotypes : data frame, optional
            A row per subject. Its columns are read as a participants table's are.
        groups : (subject,) array, optional
            Families or people. Those with one value stay together in the model's own tuning.
        """
        self.__dict__.pop("fitted_", None)  # A fit that fails must not leave the last model
        settings, people = self._settings(), People.of(X, phenotypes)
        name, model = self._model(settings)
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        labels = people.one_each(y, "labels")
        if labels.isna().any():
            raise InputError(f"y is missing in rows {listing(labels.index[labels.isna()])}.")
        target = self._target(labels, people.column_of(labels))
        with threadpool_limits(1):
            sample = sample_of(people.candidates(target, groups, settings.features), settings)
            checked_models({name: model}, sample)
            self.fitted_ = train(model, sample, settings)
        self.needs_, self.settings_ = Needs.of(sample), settings
        self._had_phenotypes = len(people.table.columns) > 0
        return self

    @classmethod
    def _from_fitted(
        cls,
        fitted: Fitted,
        classes: Sequence[Any] | None,
        needs: Needs,
        **parameters: Any,
    ) -> "ConnectomeClassifier | ConnectomeRegressor":
        """An estimator around a model that was trained elsewhere, such as a saved one.

        Parameters
        ----------
        fitted : Fitted
        classes : list or None
            The labels in the order of the scores, so controls first. None gives a regressor.
        needs : Needs
            The regions, phenotypes and own measures that it reads.
        **parameters
            The estimator's own, such as `model` and `ec_alpha`.
        """
        estimator = (ConnectomeRegressor if classes is None else ConnectomeClassifier)(**parameters)
        if classes is not None:
            # scikit-learn's scorers take it that the classes are sorted.
            estimator._class_order = np.argsort(classes)
            estimator.classes_ = np.sort(classes)
        estimator.fitted_, estimator.settings_ = fitted, estimator._settings()
        estimator.needs_ = needs
        estimator._had_phenotypes = True
        return estimator

    def _settings(self) -> GroupSettings:
        return combined(self.settings, {name: getattr(self, name) for name in SETTING_OF})

    def _model(self, settings: GroupSettings) -> tuple[str, Model]:
        name, model = model_of(self.model, self.measure, self.lasso)
        if settings.models and model not in models_named(settings.models).values():
            log.warning("The model is %s; settings.models does not choose it.", name)
        # One object of settings may serve several estimators; a parameter is meant for this one.
        unused = check_models({name: model}, settings)
        name_unused([each for each in unused if getattr(self, each) is not None])
        return name, model

    def _target(self, labels: pd.Series, column: str) -> Target:
        raise NotImplementedError

    def _scores(self, X: Any, phenotypes: pd.DataFrame | None) -> Array:
        check_is_fitted(self)
        people = People.of(X, phenotypes)
        if len(people.table.columns) and not self._had_phenotypes:
            raise InputError("Give phenotypes to both fit and predict, or to neither.")
        training, compute = self.settings_.only(TrainingSettings), compute_of(self._settings())
        with threadpool_limits(1):
            scores = self.fitted_.predict(Inputs(self.needs_.cohort(people), training, compute))
        if not np.isfinite(scores).all():
            raise InputError("Training diverged. Lower --learning-rate.")
        return scores.astype(float)


class ConnectomeClassifier(ClassifierMixin, ConnectomeEstimator):
    """Tell two or more classes apart from people's series.

    `fit` learns and keeps no series, and a person's score does not depend on who else is scored.
    A transductive model (`ecgcn`, and names with `ec+` or `+gcn`) is the exception: it keeps the
    training set and trains in each call to `predict`, so give it all new people at once.

    Parameters
    ----------
    model : str or scikit-learn classifier
        A name of `--models`, such as "ecgcn" or "tangent+ridge". An estimator is given each
        person's edges, centred on the training set.
    settings : GroupSettings, optional
        Of these, only what bears on training counts.
    measure : {"tangent", "pearson", "partial", "granger", "ec"}, optional
        The connectivity that a scikit-learn estimator is given; by default "tangent".
    lasso : bool
        Whether LASSO selects a scikit-learn estimator's edges first.
    n_jobs : int, optional
        Cores to use; by default all. The result does not depend on it.
    random_state : int, optional
        The seed; by default that of `settings`, so that two fits agree.
    **parameters
        Any setting of training, such as `ec_alpha`, `harmonize`, `covariates`, `features` or
        `phenotypes` (the graph's terms). None leaves it to `settings`, or to its default.

    Attributes
    ----------
    classes_ : (class,) array
    settings_ : GroupSettings
        What `settings` and the parameters came to.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> series = np.random.default_rng(0).normal(size=(24, 100, 6))
    >>> series[::2, :, 1] += series[::2, :, 0]
    >>> labels = ["patient", "control"] * 12
    >>> classifier = ConnectomeClassifier(LogisticRegression(), measure="pearson")
    >>> classifier.fit(series[:22], labels[:22]).predict(series[22:]).tolist()
    ['patient', 'control']
    """

    __metadata_request__predict_proba: ClassVar = {"phenotypes": True}

    def _target(self, labels: pd.Series, column: str) -> Target:
        codes, classes = pd.factorize(labels, sort=True)
        if len(classes) < 2:
            raise InputError(f"Expected two or more classes, but y has one class: {classes[0]}.")
        if len(classes) > 2 and pd.api.types.is_float_dtype(labels) and (labels % 1).any():
            raise InputError("y is continuous, not classes. For a number, use ConnectomeRegressor.")
        self.classes_: Array = np.array(classes.tolist())
        self._class_order: Array = np.arange(len(classes))  # Each one's column in the scores
        kind = TwoGroups if len(classes) == 2 else SeveralGroups
        return kind(codes, column, tuple(map(str, classes)))

    @at_the_edge
    def predict_proba(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Give each subject's probability of each class, in the order of `classes_`."""
        return self._probabilities(X, phenotypes)

    @at_the_edge
    def predict(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Each subject's likeliest class."""
        likeliest = self._probabilities(X, phenotypes).argmax(axis=1)
        return self.classes_[likeliest]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, phenotypes: pd.DataFrame | None = None
    ) -> float:
        """Give the share of subjects whose class is predicted rightly."""
        return accuracy_score(y, self.predict(X, phenotypes), sample_weight=sample_weight)

    def _probabilities(self, X: Any, phenotypes: pd.DataFrame | None) -> Array:
        scores = self._scores(X, phenotypes)
        probabilities = np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores
        return probabilities[:, self._class_order]


class ConnectomeRegressor(RegressorMixin, ConnectomeEstimator):
    """Predict a number, such as age or a symptom score, from people's series.

    Parameters
    ----------
    model : str or scikit-learn regressor
        A name of `--models` that can predict a number, such as "tangent+ridge" or "cpm".
    **parameters
        All the others are as for `ConnectomeClassifier`, which also says what `fit` keeps.

    Attributes
    ----------
    settings_ : GroupSettings
        What `settings` and the parameters came to.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> series, severity = rng.normal(size=(40, 200, 6)), rng.uniform(0, 10, 40)
    >>> series[:, :, 1] += severity[:, None] / 10 * series[:, :, 0]
    >>> regressor = ConnectomeRegressor("pearson+ridge").fit(series[:30], severity[:30])
    >>> regressor.score(series[30:], severity[30:]) > 0.5
    True
    """

    def _target(self, labels: pd.Series, column: str) -> Target:
        if not pd.api.types.is_numeric_dtype(labels):
            raise InputError("y must hold numbers. For classes, use ConnectomeClassifier.")
        target = Number(labels.to_numpy(float), column)
        if codes := [each for each in (*MISSING_CODES, np.inf, -np.inf) if each in target.values]:
            raise InputError(f"y holds {listing(codes)}, which is no measurement. Drop those rows.")
        if not target.learnable:
            raise InputError(f"y must vary, but is {labels[0]} in all of {len(labels)} samples.")
        return target

    @at_the_edge
    def predict(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Each subject's number, in the units of `y`."""
        return self._scores(X, phenotypes)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, phenotypes: pd.DataFrame | None = None
    ) -> float:
        """Give R squared, which is 0 for always predicting the mean."""
        return r2_score(y, self.predict(X, phenotypes), sample_weight=sample_weight)
