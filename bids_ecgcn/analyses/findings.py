"""From a study's tables to the `Findings` that may leave the site with its model."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.study import Study
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import Groups, SeveralGroups
from bids_ecgcn.evaluation.table_one import TESTS
from bids_ecgcn.models.adjustment import MIN_MEMBERS
from bids_ecgcn.store.findings import Findings


def findings_of(study: Study, tables: Mapping[str, pd.DataFrame]) -> Findings:
    """`tables` are those of `tables_of`."""
    fewest = _fewest_people(study)
    edges = tables["edges"]
    names = pd.Index(study.cohort.atlas.names)
    enough = fewest[names.get_indexer(edges["source"]), names.get_indexer(edges["target"])]
    networks = tables["networks"]
    by_network = study.cohort.atlas.regions.reindex(columns=["network"])["network"].to_numpy()
    most = pd.DataFrame(fewest, by_network, by_network).groupby(level=0).max().T
    most = most.groupby(level=0).max().rename(index=str, columns=str).stack()
    in_pair = most.reindex(pd.MultiIndex.from_frame(networks[["source", "target"]])).to_numpy()
    several = isinstance(study.target, SeveralGroups)
    return Findings(
        _with_errors(edges[enough >= MIN_MEMBERS], several),
        _with_errors(networks[in_pair >= MIN_MEMBERS], several),
        without_small_cells(tables["demographics"]),
        tables["metrics"][["model", "metric", "mean", "ci_low", "ci_high"]],
        list(study.confounds.names),
        study.folds[-1].number,
        study.folds[-1].repeat,
        len(study.cohort.left_out),
    )


def _fewest_people(study: Study) -> Array:
    """(region, region): how many people of the smallest group have both regions."""
    target = study.target
    groups = target.values if isinstance(target, Groups) else np.zeros(len(target))
    present = pd.DataFrame(study.inputs.connectomes.present)
    by_person = present.groupby([groups, study.cohort.people]).all().astype(np.float32)
    return np.min([own.T @ own for _, own in by_person.groupby(level=0)], axis=0)


def _with_errors(tests: pd.DataFrame, several: bool) -> pd.DataFrame:
    errors = np.nan if several else (tests["effect"] / tests["robust_t"]).abs()
    columns = ["measure", "source", "target", "effect", "se", "p", "q"]
    columns += ["highest", "lowest"] if several else []
    return tests.assign(se=errors)[columns].reset_index(drop=True)


def without_small_cells(table_one: pd.DataFrame) -> pd.DataFrame:
    """Table 1 without any figure of under `MIN_MEMBERS` people, or a category that has no other."""
    table = table_one.drop(columns=[name for name in TESTS if name != "p"])
    sides = [name.removesuffix("_n") for name in table if name.endswith("_n")]
    for side in sides:
        small = table[f"{side}_n"].between(1, MIN_MEMBERS - 1)
        # A test's p and the other side's figures would give the hidden ones away.
        table["p"] = table["p"].mask(table["variable"].isin(table.loc[small, "variable"]))
        for figure in ("n", "mean", "sd"):
            table[f"{side}_{figure}"] = table[f"{side}_{figure}"].mask(small)
    counts = table[[f"{side}_n" for side in sides]].sum(axis=1)
    return table[table["level"].isna() | (counts > 0)].reset_index(drop=True)
