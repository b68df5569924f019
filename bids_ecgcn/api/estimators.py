"""Any model of the group level, or a saved one, as a scikit-learn estimator of series.

`fit` prepares the cohort by the steps of `analyses.study`, and `predict` gives new people to the
model through `cohort.scoring`, as the command line does.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    RegressorMixin,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from bids_ecgcn.analyses.study import check_models_suit, model_inputs, prepare
from bids_ecgcn.api import saving
from bids_ecgcn.api.choice import model_of
from bids_ecgcn.api.inputs import GivenData, Series, compute_of, taking_series, warn_of_left_out
from bids_ecgcn.api.messages import python_errors, python_messages
from bids_ecgcn.cohort.confounds import DesignSettings
from bids_ecgcn.cohort.phenotypes import encoder_of
from bids_ecgcn.cohort.scoring import InputSchema, new_inputs
from bids_ecgcn.core.data import Array, Cohort, Edges
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Number, SeveralGroups, Target, TwoGroups
from bids_ecgcn.evaluation.explanation import activation_pattern
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.group import check_models, name_unused
from bids_ecgcn.inputs.phenotypes.columns import MISSING_CODES, has_column
from bids_ecgcn.inputs.phenotypes.encoder import series_facts
from bids_ecgcn.models.adjustment import MIN_MEMBERS
from bids_ecgcn.models.base import Fit, Fitted, Inputs, Model, Split
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.registry import DEFAULT, models_named
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TrainingSettings
from bids_ecgcn.store.saved_model import read_any_model

# scikit-learn's names for some of the settings.
RENAMED = {"nprocs": "n_jobs", "random_seed": "random_state", "models": "model"}
_FLAT = (
    *(setting.name for setting in fields(TrainingSettings)),
    *("phenotypes", "features", "keep_together", "nprocs", "mem_mb", "device", "random_seed"),
)
SETTING_OF = {RENAMED.get(name, name): name for name in _FLAT}  # By the estimators' parameter

_with_sklearn_names = partial(python_messages, renamed=RENAMED)

log = logging.getLogger(__name__)


def _with_flat_parameters(init: Any) -> Any:
    """Spell out `**parameters` in the signature, where scikit-learn and `help` look for them."""
    named = list(signature(init).parameters.values())[:-1]
    flat = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in SETTING_OF]
    init.__signature__ = Signature([*named, *flat])
    return init


def _combined(settings: GroupSettings | None, parameters: Mapping[str, Any]) -> GroupSettings:
    """`settings`, with the flat parameters that are not None. A conflict is refused."""
    settings = GroupSettings.given(settings)
    flat = {SETTING_OF[name]: value for name, value in parameters.items() if value is not None}
    if isinstance(flat.get("random_seed"), np.random.RandomState):
        flat["random_seed"] = flat["random_seed"].randint(2**31)
    if isinstance(flat.get("nprocs"), int | np.integer) and flat["nprocs"] < 0:
        flat["nprocs"] = effective_n_jobs(flat["nprocs"])
    result = GroupSettings(**vars(settings) | flat)
    for name in flat:
        stated = getattr(settings, name)
        asked = getattr(result, name)
        if stated not in (asked, getattr(GroupSettings, name)):
            raise InputError(
                f"{RENAMED.get(name, name)} is {asked!r}, but settings.{name} is {stated!r}. Give "
                "it in one place."
            )
    return result


def _in_models_atlases(schema: InputSchema, given: Mapping[str, Series]) -> dict[str, Series]:
    """The series under the model's names, in its order of atlases. A single atlas needs no name."""
    if len(given) == len(schema.regions) == 1:
        given = dict(zip(schema.regions, given.values(), strict=True))
    absent = [name for name in schema.regions if name not in given]
    if absent:
        raise InputError(
            f"There are no series in {listing(absent)}. Give each person as a dict with the "
            f"keys {listing(schema.regions)}."
        )
    for name, regions in schema.regions.items():
        given[name].check_against(regions)
    return {name: Series(given[name].values, tuple(own)) for name, own in schema.regions.items()}


def _stated(
    schema: InputSchema, table: pd.DataFrame, series: list[Array], strict: bool
) -> pd.DataFrame:
    """`schema.stated`. If `strict`, an absent phenotype is refused; otherwise it is unknown."""
    absent = [name for name in schema.features if not has_column(table, name)]
    if absent:
        raise InputError(f"phenotypes lacks {listing(absent)}, the model's own features.")
    stated = schema.read(table)
    given = {*stated, *series_facts(series[:1])}
    absent = [name for name in schema.encoder.kinds if name not in given]
    if absent and strict:
        raise InputError(
            f"phenotypes lacks {listing(absent)}, which fit had. Give them to both fit and "
            "predict, with NaN if unknown; in cross-validation, as columns beside the series."
        )
    if absent:
        log.warning("phenotypes lacks %s, so that counts as unknown.", listing(absent))
    return stated.reset_index(drop=True)


def _warn_of_new_categories(schema: InputSchema, phenotypes: pd.DataFrame) -> None:
    for name, levels in schema.encoder.levels.items():
        new = set(phenotypes[name].dropna()) - set(levels)
        if levels and new:
            log.warning(
                "The model was trained on nobody whose %s is %s.", name, listing(sorted(new))
            )


def _train(model: Model, inputs: Inputs, target: Target, settings: GroupSettings) -> Fitted:
    """Train on everyone."""
    split = Split(np.arange(len(inputs)), target, settings.random_seed, explain=False)
    if model.transductive:
        return DeferredFit(model, inputs.cohort, inputs.groups, inputs.terms, split, settings)
    return model.fit(_prepared(inputs, model, split, settings), split)


@dataclass(frozen=True, eq=False)
class DeferredFit:
    """A transductive model with its training set. It trains once the new people are there."""

    model: Model
    cohort: Cohort
    groups: Array
    terms: tuple[str, ...]
    split: Split
    settings: GroupSettings

    def predict(self, inputs: Inputs) -> Array:
        groups = np.concat([self.groups, self.groups.max() + 1 + np.arange(len(inputs))])
        cohort = _joined(self.cohort, inputs.cohort)
        everyone = Inputs(cohort, inputs.settings, inputs.compute, groups, self.terms)
        everyone = _prepared(everyone, self.model, self.split, self.settings)
        (fit,) = self.model.fit_many(everyone, [self.split])
        for note in fit.notes:
            log.warning("%s", note)
        return fit.scores[len(self.cohort) :]


def _prepared(inputs: Inputs, model: Model, split: Split, settings: GroupSettings) -> Inputs:
    """The inputs with their device, and with as many workers as fit in memory."""
    fold = Fold(1, 1, split.train, split.held_out(len(inputs)), split.seed)
    compute = within_memory(inputs, [model], [fold], settings)
    return replace(inputs, compute=compute.with_device_resolved())


def _joined(known: Cohort, new: Cohort) -> Cohort:
    """Two cohorts for the models, end to end."""
    atlases = tuple(
        replace(own, series=own.series + more.series)
        for own, more in zip(known.atlases, new.atlases, strict=True)
    )
    features = known.features
    if features and new.features:
        features = replace(features, values=np.vstack([features.values, new.features.values]))
    phenotypes = pd.concat([known.phenotypes, new.phenotypes], ignore_index=True)
    return replace(known, atlases=atlases, phenotypes=phenotypes, features=features)


class ConnectomeEstimator(BaseEstimator):
    """What the classifier and the regressor share."""

    # With metadata routing on, scikit-learn passes these without being asked.
    __metadata_request__fit: ClassVar = {"phenotypes": True, "groups": True}
    __metadata_request__predict: ClassVar = {"phenotypes": True}
    __metadata_request__score: ClassVar = {"phenotypes": True}

    @_with_flat_parameters
    def __init__(
        self,
        model: str | BaseEstimator = DEFAULT[0],
        settings: GroupSettings | None = None,
        *,
        measure: str | None = None,
        lasso: bool = False,
        **parameters: Any,
    ) -> None:
        unknown = [name for name in parameters if name not in SETTING_OF]
        if unknown:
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

    @_with_sklearn_names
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
        settings = self._settings()
        people = GivenData.of(X, phenotypes)
        name, model = self._model(settings, people)
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        labels = people.one_each(y, "labels")
        if labels.isna().any():
            raise InputError(f"y is missing in rows {listing(labels.index[labels.isna()])}.")
        target = self._target(labels, people.column_of(labels))
        cohort = people.cohort(groups, settings.features)
        compute = compute_of(settings)
        design = settings.only(DesignSettings)
        training = settings.only(TrainingSettings)
        with threadpool_limits(1):
            cohort, target = prepare(cohort, target, design, settings.random_seed, compute)
            inputs = model_inputs(cohort, target, design, training, compute)
            warn_of_left_out(cohort)
            check_models_suit({name: model}, cohort, target)
            fitted = _train(model, inputs, target, settings)
            self._activation = None
            if model.uses_imaging and not model.transductive:
                own = Fit(model.training_scores(inputs, fitted))
                self._activation = activation_pattern(inputs, [np.arange(len(inputs))], [own])
        self.schema_ = InputSchema(
            {each.atlas.name: each.atlas.names for each in cohort.atlases},
            encoder_of(cohort, design, target.column),
            cohort.features.columns if cohort.features else (),
        )
        self._files: saving.Files = {}
        if isinstance(fitted, FittedPlus) and cohort.headcount >= MIN_MEMBERS:
            about = inputs, target, self.schema_, self._activation
            self._files = saving.files_of(name, fitted, *about)
        self.fitted_ = fitted
        self._needs_phenotypes = True
        self._check_order: Callable[[Sequence[Array], bool], None] | None = None
        self.settings_ = settings
        self._had_phenotypes = len(people.table.columns) > 0
        return self

    @classmethod
    def _from_fitted(
        cls,
        fitted: Fitted,
        classes: Sequence[Any] | None,
        schema: InputSchema,
        check_order: Callable[[Sequence[Array], bool], None] | None = None,
        **parameters: Any,
    ) -> "ConnectomeClassifier | ConnectomeRegressor":
        """An estimator around a model that was trained elsewhere, such as a saved one.

        `classes` are in the order of the scores, so controls first; None gives a regressor.
        `check_order` refuses unnamed regions that seem to be in another order than in training.
        """
        estimator = (ConnectomeRegressor if classes is None else ConnectomeClassifier)(**parameters)
        if classes is not None:
            # scikit-learn's scorers take it that the classes are sorted.
            estimator._class_order = np.argsort(classes)
            estimator.classes_ = np.sort(classes)
        estimator.fitted_ = fitted
        estimator.settings_ = estimator._settings()
        estimator.schema_ = schema
        estimator._activation = None
        estimator._files = {}
        estimator._needs_phenotypes = False
        estimator._check_order = check_order
        estimator._had_phenotypes = True
        return estimator

    @property
    def pattern_(self) -> pd.DataFrame:
        """How each connection's Pearson r correlates with the scores (Haufe et al. 2014).

        It is (region, region), in the first atlas, and positive where a connection goes with
        `classes_[1]` or with a higher number. With more classes, the rows are (class, region). It
        allows for no confound and is no test; `cross_validate` gives those.
        """
        check_is_fitted(self)
        if self._activation is None:
            raise AttributeError(
                "pattern_ is not known of a transductive, combined or demographic model, nor of "
                "one that was saved before version 0.3.0."
            )
        names = pd.Index(next(iter(self.schema_.regions.values())))
        matrices = Edges(len(names), directed=False).matrices(self._activation)
        tables = [pd.DataFrame(each, names, names) for each in matrices]
        if len(tables) > 1:
            return pd.concat([tables[n] for n in self._class_order], keys=self.classes_)
        reversed_classes = hasattr(self, "classes_") and self._class_order[0] == 1
        return -tables[0] if reversed_classes else tables[0]

    @python_errors
    def save(self, folder: Path | str, overwrite: bool = False) -> None:
        """Write the model for `load_model`, with no pickle. Share it only as personal data."""
        check_is_fitted(self)
        if not self._files:
            raise InputError(
                f"Only ecgcn-plus and multiview+ridge can be saved, if they were fitted on at "
                f"least {MIN_MEMBERS} people. Keep any other estimator with joblib.dump."
            )
        saving.save(self._files, Path(folder).expanduser(), overwrite)

    def _settings(self) -> GroupSettings:
        return _combined(self.settings, {name: getattr(self, name) for name in SETTING_OF})

    def _model(self, settings: GroupSettings, people: GivenData) -> tuple[str, Model]:
        name, model = model_of(self.model, self.measure, self.lasso, people)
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
        schema = self.schema_
        people = GivenData.of(X, phenotypes, schema.precomputed)
        if len(people.table.columns) and not self._had_phenotypes:
            raise InputError("Give phenotypes to both fit and predict, or to neither.")
        training = self.settings_.only(TrainingSettings)
        compute = compute_of(self._settings())
        with threadpool_limits(1):
            cohort = replace(people, atlases=_in_models_atlases(schema, people.atlases)).cohort()
            if self._check_order and any(each.unnamed for each in people.atlases.values()):
                self._check_order(cohort.series, cohort.precomputed)
            stated = _stated(schema, people.table, cohort.series, self._needs_phenotypes)
            series = [each.series for each in cohort.atlases]
            inputs = new_inputs(schema, series, stated, cohort.scans, training, compute)
            inputs = replace(inputs, cohort=replace(inputs.cohort, atlases=cohort.atlases))
            _warn_of_new_categories(schema, inputs.cohort.phenotypes)
            scores = self.fitted_.predict(inputs)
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
        person's edges, centred on the training set; or the series, if it starts from those.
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
    >>> import numpy as np
    >>> from bids_ecgcn import ConnectomeClassifier
    >>> from sklearn.linear_model import LogisticRegression
    >>> series = np.random.default_rng(0).normal(size=(24, 100, 6))
    >>> series[::2, :, 1] += series[::2, :, 0]
    >>> labels = ["patient", "control"] * 12
    >>> classifier = ConnectomeClassifier(LogisticRegression(), measure="pearson")
    >>> classifier.fit(series[:22], labels[:22]).predict(series[22:]).tolist()
    ['patient', 'control']
    """

    __metadata_request__predict_proba: ClassVar = {"phenotypes": True}
    __metadata_request__decision_function: ClassVar = {"phenotypes": True}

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

    @_with_sklearn_names
    def predict_proba(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Give each subject's probability of each class, in the order of `classes_`."""
        return self._probabilities(X, phenotypes)

    @_with_sklearn_names
    def decision_function(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Give the log odds of `classes_[1]`; with more classes, each one's log probability."""
        logs = np.log(self._probabilities(X, phenotypes).clip(np.finfo(float).eps))
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    @_with_sklearn_names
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
    >>> import numpy as np
    >>> from bids_ecgcn import ConnectomeRegressor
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
        codes = [each for each in (*MISSING_CODES, np.inf, -np.inf) if each in target.values]
        if codes:
            raise InputError(f"y holds {listing(codes)}, which is no measurement. Drop those rows.")
        if not target.learnable:
            raise InputError(f"y must vary, but is {labels[0]} in all of {len(labels)} samples.")
        return target

    @_with_sklearn_names
    def predict(self, X: Any, phenotypes: pd.DataFrame | None = None) -> Array:
        """Each subject's number, in the units of `y`."""
        return self._scores(X, phenotypes)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, phenotypes: pd.DataFrame | None = None
    ) -> float:
        """Give R squared, which is 0 for always predicting the mean."""
        return r2_score(y, self.predict(X, phenotypes), sample_weight=sample_weight)


def load_model(
    path: Path | str, same_sites: bool = False
) -> ConnectomeClassifier | ConnectomeRegressor:
    """Open a saved model, to score series that are in memory.

    The series must have been denoised as the model's were. `participant --model` checks that, and
    flags people who are unlike the training cohort; this cannot. A model that was trained on
    correlation matrices takes a (region, region) matrix for each person, and refuses series.

    Parameters
    ----------
    path : path-like
        A folder such as ``out/group/main/model``, or one that `save` wrote.
    same_sites : bool
        Whether codes for sites, such as 1 or B, mean the same sites as in training. By default
        they count as new sites, since any study may use them.

    Returns
    -------
    ConnectomeClassifier or ConnectomeRegressor
        Fitted. ``classes_`` is sorted, as after ``fit``, so the cases may come first.

    Examples
    --------
    >>> from bids_ecgcn import GroupSettings, ParticipantSettings, load_model, load_study, run_group
    >>> from bids_ecgcn import run_participant
    >>> from pathlib import Path
    >>> from bids_ecgcn.demo import simulate
    >>> data = simulate(Path("simulated"), subjects=12, volumes=130)
    >>> settings = ParticipantSettings(atlas=data.atlas, no_reports=True)
    >>> summary = run_participant("simulated", "simulated_out", settings)
    >>> settings = GroupSettings(models=["ecgcn-plus"], folds=3, repeats=1, no_reports=True)
    >>> run_group("simulated", "simulated_out", settings)
    >>> model = load_model("simulated_out/group/main/model")
    >>> study = load_study("simulated_out", "simulated")
    >>> model.predict_proba(study.series[:2], study.participants[:2]).shape
    (2, 2)
    """
    saved = python_errors(read_any_model, {"model": "path"})(Path(path))
    if not same_sites:
        saved = saved.for_other_data_set()
    classes = _as_read_from_a_table(saved.target.names) or None
    estimator = ConnectomeEstimator._from_fitted(
        saved.parts.fitted,
        classes,
        InputSchema.of(saved),
        saved.check_order,
        model=saved.name,
        ec_alpha=saved.training.ec_alpha,
    )
    estimator._activation = saved.parts.activation
    estimator._files = saving.files_in(saved.folder)
    return estimator


def _as_read_from_a_table(labels: tuple[str, ...]) -> list[Any]:
    """Numeric labels as integers, to match the `y` that a caller scores the model against."""
    if labels == ("False", "True"):
        return [False, True]
    if all(re.fullmatch(r"0|-?[1-9][0-9]*", label) for label in labels):
        return [int(label) for label in labels]
    return list(labels)
