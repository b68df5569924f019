"""`group --change` without a label: whether connectivity changed at all. No model is trained.

Each connection's change is regressed on a constant and on the changes in motion and acquisition.
Those are not centred, so the constant is the change of someone in whom they stayed the same.
Without any, the test is the paired t.
"""

import logging
from dataclasses import fields
from pathlib import Path

import pandas as pd

from bids_ecgcn.analyses.connections import measure_tables
from bids_ecgcn.analyses.study import prepare
from bids_ecgcn.cohort.confounds import OF_ACQUISITION, DesignSettings
from bids_ecgcn.cohort.enrolment import announce_left_out, ledger
from bids_ecgcn.cohort.phenotypes import columns
from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.confounds import LEAST_OVERLAP
from bids_ecgcn.evaluation.direction import FDR
from bids_ecgcn.evaluation.edge_model import Design
from bids_ecgcn.evaluation.table_one import table_one
from bids_ecgcn.evaluation.wording import shared_change
from bids_ecgcn.inputs.phenotypes.columns import units_of
from bids_ecgcn.models.adjustment import CHANGES, UNCHANGED
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import CommonSettings, GroupSettings
from bids_ecgcn.settings.option import flag
from bids_ecgcn.store.group import staged, write_settings
from bids_ecgcn.store.record import PredictionRecord
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.schema import write_result

USED = (
    *(setting.name for setting in fields(CommonSettings)),
    *("change", "label_column", "name", "include", "describe", "keep_together", "not_confounds"),
)

log = logging.getLogger(__name__)


def run_overall_change(
    cohort: Cohort,
    target: Target,
    outputs: ParticipantOutputs,
    output_dir: Path,
    settings: GroupSettings,
) -> None:
    """Test an enrolled cohort of changes, and write `group/<name>`."""
    _check(settings)
    compute = Compute.from_settings(settings)
    cohort, target = prepare(cohort, target, settings.only(DesignSettings), None, compute)
    log.info("%s; %d left out.", target.summary, len(cohort.left_out))
    announce_left_out(cohort)
    changes = cohort.phenotypes.filter(CHANGES.values())
    confounds = [name for name in changes if name not in settings.not_confounds]
    shared = [str(name) for name in confounds if _is_shared(changes[name])]
    given = [str(name) for name in confounds if name not in shared]
    if given:
        log.info("Allowed for: %s.", formats.variables(given))
    if shared:
        log.warning("%s", shared_change(shared))
    if settings.dry_run:
        return
    design = Design.of_mean(_regressors(changes[given]), cohort.families)
    inputs = Inputs(cohort.for_models(), compute=compute)
    tables = measure_tables(inputs, "pearson", design, target, settings.random_seed)
    q = tables["edges"]["q"]
    log.info(
        "%d of %d connections changed, at a false discovery rate of 5%%.", sum(q <= FDR), len(q)
    )
    described = cohort.phenotypes.assign(**columns(cohort.table, settings.describe))
    tables |= {
        "cohort": ledger(cohort, target),
        "confounds": _reasons(changes.columns.tolist(), settings),
        "regions": cohort.atlas.regions,
        "demographics": table_one(described, target),
    }
    with staged(output_dir, settings.name) as folder:
        for name, table in tables.items():
            write_result(folder, name, table)
        write_settings(folder, settings, outputs, _record(cohort, target, given, shared))


def _check(settings: GroupSettings) -> None:
    ignored = [flag(name) for name in settings.chosen() if name not in USED]
    if ignored:
        raise InputError(
            f"Without a label, --change trains no model, so {listing(ignored)} cannot apply. "
            "Leave that out, or give --label-column or --outcome."
        )
    unknown = [name for name in settings.not_confounds if name not in CHANGES.values()]
    if unknown:
        raise InputError(
            f"--not-confounds names {listing(unknown)}, but without a label only changes are "
            f"allowed for. Choose among {listing(CHANGES.values(), 30)}."
        )


def _is_shared(change: pd.Series) -> bool:
    """Whether nearly everyone changed alike, so that nobody shows what happens without it."""
    if pd.api.types.is_numeric_dtype(change):
        return change.std(ddof=0) ** 2 < LEAST_OVERLAP * (change**2).mean()
    return (change.dropna() == UNCHANGED).mean() < LEAST_OVERLAP


def _regressors(changes: pd.DataFrame) -> pd.DataFrame:
    """Numbers that are 0 where nothing changed. An unknown change counts as the mean one."""
    known = changes.select_dtypes("number")
    parts = [known.fillna(known.mean())]
    for name in changes.columns.drop(known.columns):
        parts.append(pd.get_dummies(changes[name]).drop(columns=UNCHANGED))
    return pd.concat(parts, axis=1)


def _reasons(names: list[str], settings: GroupSettings) -> pd.DataFrame:
    used = [name not in settings.not_confounds for name in names]
    reasons = [OF_ACQUISITION if each else "It is named by --not-confounds." for each in used]
    return pd.DataFrame({"column": names, "used": used, "of_people": False, "reason": reasons})


def _record(
    cohort: Cohort, target: Target, given: list[str], shared: list[str]
) -> PredictionRecord:
    """That of a cross-validation with no model and no fold."""
    return PredictionRecord.from_json(
        target.record,
        by_session=False,
        models={},
        model_parts={},
        model_methods=(),
        linear_baseline=None,
        explainable=(),
        phenotypes=(),
        neighbours_by=(),
        gaps_known=cohort.gaps_known,
        demographics=(),
        confounds=given,
        edges_given=given,
        permuted_within=None,
        within_people=False,
        confounded_by=shared,
        take_features=(),
        features=(),
        families=cohort.kinship.columns,
        look_alikes=cohort.kinship.look_alikes_joined,
        folds=0,
        repeats=0,
        atlas=cohort.atlas.name,
        atlases=[each.atlas.name for each in cohort.atlases],
        regions=len(cohort.atlas.names),
        pooled_sessions=0,
        column_units=units_of(cohort.whole_table),
    )
