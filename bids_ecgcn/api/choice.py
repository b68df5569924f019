"""The model that a Python caller means by a name or by a scikit-learn estimator."""

from typing import Any

from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from bids_ecgcn.api.inputs import GivenData
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.base import Model
from bids_ecgcn.models.baselines import Scikit
from bids_ecgcn.models.pipeline import SeriesPipeline, reads_series
from bids_ecgcn.models.registry import LINEAR_BASELINE, model_named


def model_of(
    model: str | BaseEstimator, measure: str | None, lasso: bool, people: GivenData
) -> tuple[str, Model]:
    """A model and its name."""
    if isinstance(model, str):
        if measure is not None or lasso:
            raise InputError(
                f"`measure` and `lasso` are for a scikit-learn estimator; the name {model} settles "
                "both. Leave them out, or write a name such as pearson+lasso+ridge."
            )
        return model, model_named(model.lower())
    _check_estimator(model)
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    names = [type(step).__name__ for step in steps]
    if reads_series(model, people.series):
        if measure is not None or lasso:
            raise InputError(
                f"{names[0]} reads the series itself, so `measure` and `lasso` cannot apply. Leave "
                "them out, or drop that step."
            )
        return "+".join(dict.fromkeys([names[0], names[-1]])), SeriesPipeline(clone(model))
    measure = LINEAR_BASELINE.measure if measure is None else measure
    measures = [name for name, each in MEASURES.items() if each.modelled]
    if measure not in measures:
        raise InputError(f"measure must be one of {', '.join(measures)}, not {measure!r}.")
    name = "+".join([measure, *(["lasso"] if lasso else []), names[-1]])
    return name, Scikit(measure, bool(lasso), estimator=clone(model))


def _check_estimator(model: Any) -> None:
    is_instance = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
    if not (is_instance and (is_classifier(model) or is_regressor(model))):
        raise InputError(
            "A model is a name such as 'tangent+ridge', or a scikit-learn classifier or regressor "
            f"such as LogisticRegression(), not {model!r}."
        )
