"""An estimator's flat parameters. They are the settings, so no default is written here."""

from collections.abc import Mapping
from dataclasses import fields
from inspect import Parameter, Signature, signature
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from bids_ecgcn.api.connectivity import Connectivity, GroupSparseEC
from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.base import Model
from bids_ecgcn.models.registry import LINEAR_BASELINE, model_named
from bids_ecgcn.models.scikit import Scikit
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TrainingSettings

# scikit-learn's names for some of the settings.
RENAMED = {"nprocs": "n_jobs", "random_seed": "random_state", "models": "model"}
_FLAT = (
    *(setting.name for setting in fields(TrainingSettings)),
    *("phenotypes", "features", "keep_together", "nprocs", "mem_mb", "device", "random_seed"),
)
SETTING_OF = {RENAMED.get(name, name): name for name in _FLAT}


def with_flat_parameters(init: Any) -> Any:
    """Spell out `**parameters` in the signature, where scikit-learn and `help` look for them."""
    named = list(signature(init).parameters.values())[:-1]
    flat = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in SETTING_OF]
    init.__signature__ = Signature([*named, *flat])
    return init


def combined(settings: GroupSettings | None, parameters: Mapping[str, Any]) -> GroupSettings:
    """`settings`, with the flat parameters that are not None. A conflict is refused."""
    settings = GroupSettings.given(settings)
    flat = {SETTING_OF[name]: value for name, value in parameters.items() if value is not None}
    if isinstance(flat.get("random_seed"), np.random.RandomState):
        flat["random_seed"] = flat["random_seed"].randint(2**31)
    if isinstance(flat.get("nprocs"), int | np.integer) and flat["nprocs"] < 0:
        flat["nprocs"] = effective_n_jobs(flat["nprocs"])
    # The shared class, so that its errors reach the estimator's edge with their flags.
    result = GroupSettings(**vars(settings) | flat)
    for name in flat:
        stated, asked = getattr(settings, name), getattr(result, name)
        if stated not in (asked, getattr(GroupSettings, name)):
            raise InputError(
                f"{RENAMED.get(name, name)} is {asked!r}, but settings.{name} is {stated!r}. Give "
                "it in one place."
            )
    return result


def model_of(model: str | BaseEstimator, measure: str | None, lasso: bool) -> tuple[str, Model]:
    """A model and its name, from that name or from a scikit-learn estimator."""
    if isinstance(model, str):
        if measure is not None or lasso:
            raise InputError(
                f"`measure` and `lasso` are for a scikit-learn estimator; the name {model} settles "
                "both. Leave them out, or write a name such as pearson+lasso+ridge."
            )
        return model, model_named(model.lower())
    _check_estimator(model)
    measure = LINEAR_BASELINE.measure if measure is None else measure
    measures = [name for name, each in MEASURES.items() if each.modelled]
    if measure not in measures:
        raise InputError(f"measure must be one of {', '.join(measures)}, not {measure!r}.")
    last = model.steps[-1][1] if isinstance(model, Pipeline) else model
    name = "+".join([measure, *(["lasso"] if lasso else []), type(last).__name__])
    return name, Scikit(measure, bool(lasso), estimator=clone(model))


def _check_estimator(model: Any) -> None:
    is_instance = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
    if not (is_instance and (is_classifier(model) or is_regressor(model))):
        raise InputError(
            "A model is a name such as 'tangent+ridge', or a scikit-learn classifier or regressor "
            f"such as LogisticRegression(), not {model!r}."
        )
    if any(isinstance(part, Connectivity | GroupSparseEC) for part in model.get_params().values()):
        raise InputError(
            "The estimator is given connectivity, not series. Drop the step that computes it, and "
            "name that with `measure`."
        )
