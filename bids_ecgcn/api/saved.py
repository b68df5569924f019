"""A model that the group level saved, as a fitted estimator."""

from pathlib import Path

from bids_ecgcn.api.estimators import ConnectomeClassifier, ConnectomeEstimator, ConnectomeRegressor
from bids_ecgcn.api.messages import python_errors
from bids_ecgcn.store.saved_model import read_model


def load_model(path: Path | str) -> ConnectomeClassifier | ConnectomeRegressor:
    """Open a saved model, to score series that are in memory.

    The series must have been denoised as the model's were. `participant --model` checks that, and
    flags people who are unlike the training cohort; this cannot.

    Parameters
    ----------
    path : path-like
        A folder such as ``out/group/main/model``.

    Returns
    -------
    ConnectomeClassifier or ConnectomeRegressor
        Fitted. Of two groups, ``classes_`` has the controls first.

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
    fitted, training = saved.parts.fitted, saved.training
    return ConnectomeEstimator._from_fitted(
        fitted,
        saved.target.names or None,
        training.regions,
        {term.name: term.levels for term in fitted.terms},
        training.features,
        model=saved.name,
        ec_alpha=training.ec_alpha,
    )
