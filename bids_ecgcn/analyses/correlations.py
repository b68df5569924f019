"""`--correlate`: whether a model's scores follow other numbers, such as symptoms.

Over everyone, a score that tells the groups apart correlates with anything else that does. So each
correlation is within one group, given the confounds. A number has no groups of its own: its scores
are correlated within each diagnosis, and given the number itself.
"""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.core.data import Array, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Number, Target
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.partial_correlation import PartialCorrelation
from bids_ecgcn.evaluation.wording import correlation_in_words
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning, name_key

EVERYONE = "all"  # The one group of a study that has none
UNKNOWN_GROUP = "unknown"

log = logging.getLogger(__name__)


def read_correlates(cohort: Cohort, outcome: str, names: Sequence[str]) -> pd.DataFrame:
    """(row, column): the numbers of --correlate, from the table or else from the scans."""
    features = set(map(name_key, cohort.features.columns if cohort.features else ()))
    found = {}
    for name in names:
        if name in cohort.phenotypes and not has_column(cohort.table, name):
            values = cohort.phenotypes[name]
        else:
            values = column(cohort.table, name)
        own_name = str(values.name)
        if values.isna().all():
            raise InputError(f"--correlate {name}: no included person has a value of it.")
        if not pd.api.types.is_numeric_dtype(values):
            raise InputError(
                f"--correlate takes numbers, but {name} holds "
                f"{listing(values.dropna().unique(), 3)}. Leave it out, or code it as 0 and 1."
            )
        if _same_name(own_name, outcome) or name_key(own_name) in features:
            raise InputError(
                f"--correlate {name} would be circular: it is the outcome, or one of the model's "
                "--features. Leave it out."
            )
        found[own_name] = values
    return pd.DataFrame(found, cohort.index)


def correlation_tables(
    scores: Array, correlates: pd.DataFrame, confounds: Confounds, cohort: Cohort
) -> dict[str, pd.DataFrame]:
    """The tables of a study that has outcomes. Among several groups, a score is of one's own."""
    target = confounds.target
    given = confounds.table
    groups = pd.Series(EVERYONE, cohort.index)
    if isinstance(target, Groups):
        groups = pd.Series(np.array(target.names, object)[target.values], cohort.index)
    else:
        given = pd.concat(
            [given, pd.Series(target.values, cohort.index, name=target.column)], axis=1
        )
        if confounds.diagnoses:
            groups = given[[confounds.diagnoses[0]]].iloc[:, 0].astype("str")
    return within_groups(own_scores(scores, target), groups, correlates, given, cohort)


def own_scores(scores: Array, target: Target) -> Array:
    """(subject,) scores. Of (subject, group) ones, the probability of each person's own group."""
    if scores.ndim == 1 or isinstance(target, Number):
        return scores
    return scores[np.arange(len(scores)), target.values]


def within_groups(
    scores: Array, groups: pd.Series, correlates: pd.DataFrame, given: pd.DataFrame, cohort: Cohort
) -> dict[str, pd.DataFrame]:
    """correlations.tsv and correlation_points.tsv. Everything is in the order of the cohort."""
    groups = groups.fillna(UNKNOWN_GROUP)
    rows = []
    points = []
    for name, values in correlates.items():
        # A confound that is the column itself would leave nothing of it.
        itself = [_is_same(each, values) for _, each in given.items()]
        others = given.loc[:, ~np.array(itself, bool)]
        for group in sorted(groups.unique()):
            members = (groups.eq(group) & values.notna()).to_numpy()
            people = cohort.people[members]
            row = {"column": name, "group": group, "people": len(np.unique(people))}
            if not members.any():
                rows.append(row)
                continue
            pairs = np.column_stack([values[members], scores[members]])
            found = PartialCorrelation.of(pairs, others[members], people, cohort.families[members])
            r = found.estimate
            rows.append(row | {"r": r.mean, "ci_low": r.low, "ci_high": r.high, "p": r.p})
            own = pd.DataFrame(
                np.hstack([pairs, found.adjusted]),
                columns=["value", "score", "value_adjusted", "score_adjusted"],
            )
            front = {"participant_id": cohort.index[members], "column": name, "group": group}
            points.append(pd.DataFrame(front).join(own))
    if not points:
        return {}
    table = pd.DataFrame(rows, columns=["column", "group", "people", "r", "ci_low", "ci_high", "p"])
    p = table["p"].dropna()
    table["q"] = pd.Series(stats.false_discovery_control(p), p.index, float)
    for each in table.itertuples():
        log.info("%s", correlation_in_words(each))
    return {"correlations": table, "correlation_points": pd.concat(points, ignore_index=True)}


def _is_same(confound: pd.Series, values: pd.Series) -> bool:
    return _same_name(str(confound.name), str(values.name)) or confound.equals(values)


def _same_name(one: str, other: str) -> bool:
    return (meaning(one) or name_key(one)) == (meaning(other) or name_key(other))
