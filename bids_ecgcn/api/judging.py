"""The verdict on held-out scores that were made elsewhere."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from threadpoolctl import threadpool_limits

from bids_ecgcn.analyses.summaries import verdict_row
from bids_ecgcn.api.inputs import ID, GivenData, given_table
from bids_ecgcn.api.labels import Kind, outcomes_of
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.cohort.confounds import given_confounds
from bids_ecgcn.cohort.enrolment import check_enough
from bids_ecgcn.cohort.phenotypes import families
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.folds import independent_units
from bids_ecgcn.evaluation.metrics import CROSS_VALIDATION_INFLATION, Estimate, estimates
from bids_ecgcn.evaluation.verdict import judge_fixed
from bids_ecgcn.inputs.phenotypes.columns import label_key
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TargetSettings

log = logging.getLogger(__name__)


@python_messages
def verdict(
    scores: Any,
    labels: Any,
    confounds: pd.DataFrame | None = None,
    *,
    target: Kind | None = None,
    groups: Any = None,
    cross_validated: bool = True,
    settings: GroupSettings | None = None,
) -> pd.Series:
    """Judge any model's held-out scores against their confounds, as the group level does.

    It cannot tell whether the scores really were held out. `cross_validate` makes sure of that.

    Parameters
    ----------
    scores : (subject,) or (subject, group) array
        Higher for a case, or the predicted number. With a column for each group, they are in the
        sorted order of the labels, as `predict_proba` gives them.
    labels, target, groups
        As for `cross_validate`.
    confounds : data frame, optional
        A row per subject, in the same order. Every column is allowed for, except that rows with
        one `participant_id` or `family_id` count as related.
    cross_validated : bool
        Whether these people trained each other's models, which doubles the variances. Give False
        for a model that was trained on another cohort.
    settings : GroupSettings, optional
        For `case`, `control` or `classes`.

    Returns
    -------
    pandas.Series
        A row of verdicts.tsv, with `verdict`, `auc` or `r`, its interval and the `statement`.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import verdict
    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> age = rng.uniform(20, 70, 300)
    >>> patient = age + rng.normal(0, 15, 300) > 45
    >>> scores = age + rng.normal(0, 5, 300)
    >>> verdict(scores, patient, pd.DataFrame({"age": age})).verdict
    'not shown'
    """
    values = _numbers(scores)
    people = GivenData({}, given_table(confounds, len(values), "confounds"))
    people.check_order(scores, "scores")
    asked = GroupSettings.given(settings).only(TargetSettings)
    outcomes = outcomes_of(people, labels, target, asked)
    rows = [row for row in range(len(values)) if str(row) in outcomes.values]
    if len(rows) < len(values):
        log.warning("%d of %d rows have no label.", len(values) - len(rows), len(values))
    known = outcomes.target(list(map(str, rows)))
    check_enough(known, {})
    values = _as_scores(values[rows], known, people.one_each(labels, "labels"))

    ids = {**families(people.table, None), **dict(people.table.filter([ID]).items())}
    related = [*ids.values(), *([] if groups is None else [people.one_each(groups, "groups")])]
    units = independent_units(len(people), related)[rows]
    table = people.table.drop(columns=list(ids)).iloc[rows].reset_index(drop=True)
    inflation = CROSS_VALIDATION_INFLATION if cross_validated else 1
    with threadpool_limits(1):
        headline = estimates(values, known, units, inflation).get(known.headline, Estimate())
        judged = judge_fixed(values, headline, given_confounds(table, known, units), inflation)
    row = verdict_row(judged, known, "").drop(columns="inference").iloc[0]
    if isinstance(known, TwoGroups):
        control, row["case"] = known.names
        if (headline.mean if control > row["case"] else headline.high) < known.chance_level:
            log.warning(
                "The scores are lower in %s, which counts as the case. If they rise with %s, as "
                "scikit-learn's do with the label that sorts last, give their negative.",
                row["case"],
                control,
            )
    return row[["verdict", *row.drop("verdict").dropna().index]].rename(None)


def _numbers(scores: Any) -> Array:
    try:
        values = np.asarray(scores, dtype=float)
    except (TypeError, ValueError):
        raise InputError("The scores must be numbers, and not predicted labels.") from None
    if values.ndim not in (1, 2) or not values.size:
        raise InputError(f"Expected a score for each subject, not the shape {values.shape}.")
    return values.reshape(len(values), -1)


def _as_scores(values: Array, target: Target, labels: pd.Series) -> Array:
    """From (subject, column) values to scores as the target defines them."""
    if not np.isfinite(values).all():
        raise InputError("Some scores are missing or infinite. Drop those rows.")
    columns = values.shape[1]
    if not isinstance(target, Groups):
        if columns > 1:
            raise InputError(f"A number needs one score for each subject, not {columns}.")
        return values[:, 0]
    if columns > 1 or not isinstance(target, TwoGroups):
        values = _by_group(values, target, labels)
    if isinstance(target, TwoGroups):
        values = values[:, -1]
    if values.min() >= 0 and values.max() <= 1:
        return values
    # Decisions of any scale become probabilities of the same ranks.
    standard = (values - values.mean()) / (values.std() or 1)
    return expit(standard) if values.ndim == 1 else softmax(standard, axis=1)


def _by_group(values: Array, target: Groups, labels: pd.Series) -> Array:
    """The columns in the target's order, from the sorted order of the labels."""
    given = sorted(labels.dropna().unique())
    if not values.shape[1] == len(given) == len(target.names):
        raise InputError(
            f"Expected a column of scores for each of {listing(target.names)}, and no other label."
        )
    keys = [label_key(str(each)) for each in given]
    if set(given) == {0, 1}:
        return values
    return values[:, [keys.index(label_key(name)) for name in target.names]]
