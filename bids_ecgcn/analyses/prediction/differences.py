"""A study's design, and the tables of what differs in it."""

import logging
from collections import defaultdict

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.edges.design import Design, indicators
from bids_ecgcn.analyses.edges.differences import find_differences, fisher_z
from bids_ecgcn.analyses.edges.extremes import extreme_outcomes
from bids_ecgcn.analyses.edges.results import Differences
from bids_ecgcn.analyses.prediction.study import Study
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.pieces import at_least_single, pieces
from bids_ecgcn.core.target import Number, SeveralGroups
from bids_ecgcn.report.supplement import extremes_in_words

log = logging.getLogger(__name__)


def design_of(study: Study) -> Design:
    """The outcome given the study's confounds, and given the person where visits are compared."""
    inputs, target = study.sample.inputs, study.sample.target
    covariates = study.confounds.covariates
    if study.sample.people.within_people:
        people = pd.Series(study.sample.people.people, covariates.index).astype(str)
        covariates = pd.concat([covariates, people], axis=1)
    tested = indicators(target.values) if isinstance(target, SeveralGroups) else target.values
    return Design.of(tested, covariates, inputs.groups)


def for_testing(kind: str, values: Array) -> Array:
    """Some of a block's values."""
    values = at_least_single(values)
    return fisher_z(values) if kind == "pearson" else values


def difference_tables(study: Study, seed: int) -> dict[str, pd.DataFrame]:
    """Of Pearson correlation, and of group EC if a model uses it, in the first atlas."""
    inputs = study.sample.inputs
    uses_ec = any(model.uses_ec for model in study.models.values())
    networks = inputs.cohort.atlas.regions.get("network")
    parts = defaultdict(list, extreme_outcomes=[_extreme_outcomes(study)])
    for measure in ["pearson", "ec"] if uses_ec else ["pearson"]:
        values, edges = inputs.block(measure).values, inputs.block(measure).edges
        inputs.forget()  # The values are changed in place.
        for rows in pieces(*values.shape):
            values[rows] = for_testing(measure, values[rows])
        design = design_of(study)
        found = find_differences(values, edges, design, networks, seed=seed, compute=inputs.compute)
        del values
        for name, table in _tables(found, measure, inputs.cohort.atlas.names).items():
            parts[name].append(table)
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def _extreme_outcomes(study: Study) -> pd.DataFrame:
    target = study.sample.target
    if not isinstance(target, Number):
        return pd.DataFrame()
    table = extreme_outcomes(target.values, list(study.sample.inputs.cohort.ids))
    if len(table):
        log.warning("%s", extremes_in_words(table, target.column))
    return table


def _tables(found: Differences, measure: str, regions: list[str]) -> dict[str, pd.DataFrame]:
    edges = found.edges.table(measure, regions)
    numbers = pd.array([None] * len(edges), "Int64")
    rows = []
    for number, each in enumerate(found.components, 1):
        numbers[each.rows] = number
        ends = np.union1d(found.edges.sources[each.rows], found.edges.targets[each.rows])
        rising = np.sum(found.edges.effect[each.rows] > 0)
        rows.append((measure, number, len(each.rows), rising, len(ends), each.p_fwe))
    counts = dict.fromkeys(("component", "edges", "positive", "regions"), int)
    types = {"measure": str, **counts, "p_fwe": float}
    mean = found.mean.table(measure, [""])
    return {
        "edges": _surest_first(edges.assign(component=numbers)),
        "networks": _surest_first(found.networks.table(measure, found.network_names)),
        "components": pd.DataFrame(rows, columns=list(types)).astype(types),
        "mean_connectivity": mean[["measure", "effect", "t", "p", "robust_t"]],
    }


def _surest_first(tests: pd.DataFrame) -> pd.DataFrame:
    return tests.sort_values("p", kind="stable")
