"""The tables that evaluations come to, by the name of their file."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Atlas, Cohort
from bids_ecgcn.evaluation import sensitivity
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.metrics import calibration, power, score_fold
from bids_ecgcn.evaluation.permutation import Null
from bids_ecgcn.models.inputs import Inputs

Tables = dict[str, pd.DataFrame]


def performance(evaluations: Sequence[Evaluation], cohort: Cohort) -> Tables:
    def each(table: Callable[[Evaluation], pd.DataFrame]) -> pd.DataFrame:
        return _stacked({evaluation.name: table(evaluation) for evaluation in evaluations})

    tables = {
        "predictions": each(lambda e: e.predictions(cohort.ids)),
        "metrics": each(lambda e: e.metrics.assign(inference=e.inference)),
        "folds": each(_folds),
        "calibration": each(lambda e: _calibration(e, cohort)),
        "timing": each(_timing),
        "training": each(_training),
        "power": each(_power),
    }
    if "site" in cohort.phenotypes:
        tables["sites"] = each(lambda e: _sites(e, cohort.phenotypes["site"]))
    return {name: table for name, table in tables.items() if len(table)}


def relevance(evaluations: Sequence[Evaluation], inputs: Inputs, atlas: Atlas) -> Tables:
    norm, threshold = inputs.settings.relevance_norm, inputs.settings.relevance_threshold
    edges, subjects = {}, {}
    for each in evaluations:
        if each.model.measure and sensitivity.explanations(each):
            values = inputs.values(each.model.measure)
            edges[each.name] = sensitivity.edge_relevance(each, values, atlas, norm, threshold)
            subjects[each.name] = sensitivity.subject_relevance(each, inputs.cohort.ids, atlas)
    if not edges:
        columns = ["model", "source", "target", "relevance", "discriminant", "selection_frequency"]
        return {"relevance": pd.DataFrame(columns=columns)}
    tables = {"relevance": _stacked(edges), "relevance_subjects": _stacked(subjects)}
    if "network" in atlas.regions:
        networks = {name: sensitivity.network_relevance(table) for name, table in edges.items()}
        tables["relevance_networks"] = _stacked(networks)
    return tables


def permutations(nulls: Mapping[str, Null]) -> Tables:
    """Permutation 0 is the true labelling."""
    tables = {
        name: pd.DataFrame(
            enumerate([null.observed, *null.permuted]), columns=["permutation", "auc"]
        )
        for name, null in nulls.items()
    }
    return {"permutations": _stacked(tables)} if tables else {}


def graph(evaluations: Sequence[Evaluation], ids: Sequence[str]) -> Tables:
    """Each subject's strongest neighbours in the first fold's population graph."""
    tables, names = {}, np.array(ids, object)
    for each in evaluations:
        if (edges := each.fits[0].graph) is not None:
            own, other = names[edges[:, :2].T.astype(int)]
            columns = {"participant_id": own, "neighbour": other, "weight": edges[:, 2]}
            tables[each.name] = pd.DataFrame(columns)
    return {"graph": _stacked(tables)} if tables else {}


def motion(inputs: Inputs, atlas: Atlas) -> Tables:
    """Each Pearson edge's correlation with mean motion across subjects (QC-FC)."""
    moved = inputs.cohort.phenotypes.get("mean_fd")
    if moved is None or moved.nunique() < 3:
        return {}
    values = inputs.values("pearson")[moved.notna().to_numpy()]
    paired = np.where(np.isnan(values), np.nan, moved.dropna().to_numpy(np.float32)[:, None])
    x, y = (np.nan_to_num(each - mean_of_present(each)) for each in (values, paired))
    spread = np.sqrt((x * x).sum(axis=0) * (y * y).sum(axis=0))
    edges = inputs.edges("pearson")
    where = atlas.regions.reindex(columns=["x", "y", "z"]).to_numpy(float)
    table = sensitivity.name_edges(atlas, edges, np.arange(values.shape[1])).assign(
        r=(x * y).sum(axis=0) / np.where(spread > 0, spread, np.nan),
        n=np.isfinite(values).sum(axis=0),
        distance=np.linalg.norm(where[edges.cells[0]] - where[edges.cells[1]], axis=1),
    )
    return {"motion": table}


def _stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["model"]).reset_index(level="model").reset_index(drop=True)


def _folds(evaluation: Evaluation) -> pd.DataFrame:
    folds = pd.DataFrame(
        [(f.repeat, f.number, f.left_out, len(f.train), len(f.test)) for f in evaluation.folds],
        columns=["repeat", "fold", "left_out", "trained_on", "tested_on"],
    )
    details = pd.DataFrame(
        {"notes": " ".join(f.notes) or None, **f.chosen} for f in evaluation.fits
    )
    return pd.concat([folds, evaluation.by_fold, details], axis=1)


def _calibration(evaluation: Evaluation, cohort: Cohort) -> pd.DataFrame:
    table = evaluation.predictions(cohort.ids)
    return calibration(table["score"].to_numpy(), table["truth"].to_numpy())


def _sites(evaluation: Evaluation, sites: pd.Series) -> pd.DataFrame:
    rows = []
    for site, members in sites.groupby(sites).indices.items():
        labels = evaluation.labels[members]
        scores = score_fold(evaluation.subject_scores[members], labels)
        rows.append({"site": site, "cases": labels.sum(), "controls": (1 - labels).sum(), **scores})
    return pd.DataFrame(rows)


def _timing(evaluation: Evaluation) -> pd.DataFrame:
    """Table 3. A model without epochs counts its whole training as one."""
    rows = []
    for fit in evaluation.fits:
        epochs = 1 if fit.losses is None else len(fit.losses)
        rows.append((epochs, fit.train_seconds / epochs, fit.test_seconds))
    table = pd.DataFrame(rows, columns=["epochs", "train_seconds_per_epoch", "test_seconds"])
    return table.dropna().median().to_frame().T.dropna()


def _training(evaluation: Evaluation) -> pd.DataFrame:
    losses = pd.DataFrame([fit.losses for fit in evaluation.fits if fit.losses is not None])
    return pd.DataFrame(
        {
            "epoch": losses.columns + 1,
            "loss": losses.mean(),
            "low": losses.min(),
            "high": losses.max(),
        }
    )


def _power(evaluation: Evaluation) -> pd.DataFrame:
    values = evaluation.by_fold["sensitivity"].dropna()
    folds = len(values) / evaluation.folds[-1].repeat
    return pd.DataFrame([power(values.mean(), values.std(), folds, evaluation.labels.sum())])
