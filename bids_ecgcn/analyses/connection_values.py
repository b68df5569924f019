"""The values behind the tests of connections, for the figures: the groups' means, and people's."""

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.connections import design_of, tested_values
from bids_ecgcn.analyses.study import Study
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.core.target import Groups, SeveralGroups, Target
from bids_ecgcn.evaluation.edge_model import Design

OF_EACH_SIGN = 6  # Connections whose values are kept. Among several groups, all have one sign.


def value_tables(study: Study, edges: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """group_means.tsv and edge_values.tsv. `edges` is edges.tsv, with the smallest p first."""
    tables = {}
    by_measure = []
    for measure, tests in edges.groupby("measure", sort=False):
        block = study.inputs.block(str(measure))
        values = tested_values(block)
        if measure == "pearson":
            tables["group_means"] = _group_means(block, values, study.target)
        strongest = tests.groupby(tests["effect"] > 0).head(OF_EACH_SIGN)
        by_measure.append(_people_values(study, block, values, strongest))
    if by_measure:
        tables["edge_values"] = pd.concat(by_measure, ignore_index=True)
    return tables


def adjusted(values: Array, design: Design) -> Array:
    """(subject,) values less what the confounds explain in the linear model of the test.

    The mean is kept, and NaN stays NaN. Two groups' means then differ by the tested effect.
    """
    present = ~np.isnan(values)
    nuisance = design.nuisance[present]
    regressors = np.column_stack([nuisance, design.tested[present]])
    weights = np.linalg.lstsq(regressors, values[present], rcond=1e-9)[0]
    explained = nuisance @ weights[: nuisance.shape[1]]
    result = values.astype(float)
    result[present] -= explained - explained.mean()
    return result


def _group_means(block: Block, values: Array, target: Target) -> pd.DataFrame:
    groups = np.full(len(values), "all", object)
    if isinstance(target, Groups):
        groups = np.array(target.names, object)[target.values]
    pieces = column_pieces(values.shape[1], len(values))
    means = pd.concat([pd.DataFrame(values[:, s]).groupby(groups).mean() for s in pieces], axis=1)
    ends = block.ends(np.arange(values.shape[1]))
    by_group = [ends.assign(group=name, mean=own.to_numpy()) for name, own in means.iterrows()]
    return pd.concat(by_group, ignore_index=True)


def _people_values(study: Study, block: Block, values: Array, tests: pd.DataFrame) -> pd.DataFrame:
    target = study.target
    design = design_of(study)
    truth = target.values
    if isinstance(target, SeveralGroups):
        truth = np.array(target.names, object)[truth]
    names = pd.Index(study.cohort.atlas.names)
    columns = block.edges.matrices(np.arange(values.shape[1]))
    tables = []
    for test in tests.itertuples():
        own = values[:, columns[names.get_loc(test.source), names.get_loc(test.target)]]
        place = {"measure": test.measure, "source": test.source, "target": test.target}
        people = {"participant_id": study.cohort.ids, "truth": truth}
        found = {"value": own, "value_adjusted": adjusted(own, design)}
        tables.append(pd.DataFrame(place | people | found))
    return pd.concat(tables)
