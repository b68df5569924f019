"""A model that the group level saved, as a fitted estimator."""

import re
from pathlib import Path

from bids_ecgcn.api.estimators import ConnectomeClassifier, ConnectomeEstimator, ConnectomeRegressor
from bids_ecgcn.api.messages import python_errors
from bids_ecgcn.api.trained import Needs
from bids_ecgcn.store.saved_model import read_model


def load_model(
    path: Path | str, same_sites: bool = False
) -> ConnectomeClassifier | ConnectomeRegressor:
    """Open a saved model, to score series that are in memory.

    The series must have been denoised as the model's were. `participant --model` checks that, and
    flags people who are unlike the training cohort; this cannot.

    Parameters
    ----------
    path : path-like
        A folder such as ``out/group/main/model``.
    same_sites : bool
        Whether codes for sites, such as 1 or B, mean the same sites as in training. By default
        they count as new sites, since any study may use them.

    Returns
    -------
    ConnectomeClassifier or ConnectomeRegressor
        Fitted. ``classes_`` is sorted, as after ``fit``, so the cases may come first.

    Examples
    --------
    >>> import pandas as pd
    >>> summary = run_participant("derivatives", "out", ParticipantSettings(no_reports=True))
    >>> settings = GroupSettings(models=["ecgcn-plus"], name="plus", folds=3, no_reports=True)
    >>> run_group("derivatives", "out", settings)
    >>> model = load_model("out/group/plus/model")
    >>> series = np.random.default_rng(0).normal(size=(2, 100, 6))
    >>> model.predict_proba(series, pd.DataFrame({"age": [31, 58]})).shape
    (2, 2)
    """
    saved = python_errors(read_model, {"model": "path"})(Path(path))
    if not same_sites:
        saved = saved.for_other_data_set()
    training = saved.training
    needs = Needs(
        training.regions,
        saved.parts.phenotypes,
        training.features,
        strict=False,
        check_order=saved.check_order,
    )
    classes = _as_read_from_a_table(saved.target.names) or None
    return ConnectomeEstimator._from_fitted(
        saved.parts.fitted, classes, needs, model=saved.name, ec_alpha=training.ec_alpha
    )


def _as_read_from_a_table(labels: tuple[str, ...]) -> list[str] | list[int]:
    """Codes are whole numbers, as they are in the `y` that a caller scores the model against."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]*", label) for label in labels):
        return [int(label) for label in labels]
    return list(labels)
