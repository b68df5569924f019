"""The series and the people of an output folder, as arrays and data frames."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.cohort.enrolment import EnrolmentSettings
from bids_ecgcn.connectivity.measures import MEASURES, Connectomes
from bids_ecgcn.connectivity.series import blank_missing, pool_scans
from bids_ecgcn.core.data import Array, Scan, Visit
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.columns import column
from bids_ecgcn.inputs.phenotypes.encoder import recorded_of
from bids_ecgcn.inputs.phenotypes.participants import read_participants, read_visits
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.report.results import OutcomeResults, read_results
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs

# The columns of cohort.tsv that describe an analysis, and not the person
_OF_ANALYSIS = ("included", "reason", "cause", "label", "truth", "identical_to")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class StudyData:
    """A row for each person, or for each session if anyone has several.

    Attributes
    ----------
    series : list of (volume, region) arrays
        A censored volume is a row of NaN, and a missing region a column. Several runs are pooled
        as the group level pools them. If the input was matrices, these are the matrices.
    participants : data frame
        The same rows, with `participant_id`.
    regions : data frame
        A row for each region, with `name` and whatever else is known.
    """

    series: list[Array]
    participants: pd.DataFrame
    regions: pd.DataFrame
    _connectomes: Connectomes

    def __repr__(self) -> str:
        people = self.participants["participant_id"].nunique()
        return f"{len(self.series)} series of {people} people, in {len(self.regions)} regions"

    @python_messages
    def matrices(self, measure: str = "pearson") -> Array:
        """Everyone's (subject, source, target) connectivity, with NaN for a missing region.

        The `measure` is "pearson", "partial", "granger", "tangent" or "ec". The last two are
        estimated from everyone together, so use `cross_validate` to predict from them.
        """
        people = self._connectomes
        known = [name for name, each in MEASURES.items() if each.modelled]
        if measure not in known:
            raise InputError(f"measure must be one of {', '.join(known)}, not {measure!r}.")
        if people.precomputed and MEASURES[measure].lagged:
            raise InputError(f"{measure} needs series, but the input was correlation matrices.")
        return blank_missing(MEASURES[measure].matrices(people), people.present)


@python_messages
def load_study(
    output_dir: Path | str,
    input_dir: Path | str | None = None,
    settings: GroupSettings | None = None,
) -> StudyData:
    """Open the usable series that the participant level wrote, in the first atlas.

    Parameters
    ----------
    output_dir : path
    input_dir : path, optional
        Where the participants table is. Without a table, `participants` has what the scans record,
        and the outcome and phenotypes of the analysis `settings.name`, if that has been run.
    settings : GroupSettings, optional
        To choose people, sessions, runs or a denoising strategy, or to give `participants_file`,
        `exclude` or `regions`, as for the group level.

    Returns
    -------
    StudyData
        With `series`, `participants`, `regions` and `matrices(measure)`.

    Examples
    --------
    >>> from bids_ecgcn import ParticipantSettings, load_study, run_participant
    >>> from pathlib import Path
    >>> from bids_ecgcn.demo import simulate
    >>> data = simulate(Path("simulated"), subjects=12, volumes=130)
    >>> settings = ParticipantSettings(atlas=data.atlas, no_reports=True)
    >>> summary = run_participant("simulated", "simulated_out", settings)
    >>> study = load_study("simulated_out", "simulated")
    >>> study.matrices("pearson").shape[1:]
    (24, 24)
    """
    output_dir = Path(output_dir).expanduser()
    root = None if input_dir is None else Path(input_dir).expanduser()
    settings = GroupSettings.given(settings)
    if settings.include or settings.change:
        raise InputError("load_study takes no include or change; select from `participants`.")
    outputs = load_outputs(output_dir, settings.only(EnrolmentSettings), root)
    if outputs.left_out:
        log.warning(
            "Left out: %s.", listing(f"{who} ({why})" for who, why in outputs.causes.items())
        )
    scans = _by_visit(outputs)
    if root or settings.participants_file:
        stated = _from_table(root or output_dir, outputs, list(scans), settings)
    else:
        stated = _from_analysis(output_dir, settings.name, list(scans))
    series = [runs[0].series if len(runs) == 1 else pool_scans(runs) for runs in scans.values()]
    precomputed = next(iter(scans.values()))[0].precomputed
    compute = Compute.local(settings.nprocs)
    connectomes = Connectomes(series, settings, compute, precomputed)
    return StudyData(series, _participants(scans, stated), outputs.atlas.regions, connectomes)


def _by_visit(outputs: ParticipantOutputs) -> dict[Visit, list[Scan]]:
    by_session = any(len(own) > 1 for own in outputs.sessions.values())
    scans: dict[Visit, list[Scan]] = {}
    for person, runs in outputs.scans.items():
        for run in runs:
            session = run.entities.get("ses", "") if by_session else ""
            scans.setdefault(Visit(person, session), []).append(run)
    return dict(sorted(scans.items()))


def _participants(scans: dict[Visit, list[Scan]], stated: pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame({"participant_id": [visit.participant for visit in scans]})
    if any(visit.session for visit in scans):
        table["session_id"] = [f"ses-{each.session}" if each.session else None for each in scans]
    table = table.join(stated.drop(columns=table.columns, errors="ignore").reset_index(drop=True))
    recorded = pd.DataFrame(map(recorded_of, scans.values()))
    for name in recorded.filter(["mean_fd", "repetition_time"]).dropna(axis=1, how="all"):
        table[name] = recorded[name].fillna(table.get(name, np.nan))
    return table


def _from_table(
    input_dir: Path, outputs: ParticipantOutputs, visits: list[Visit], settings: GroupSettings
) -> pd.DataFrame:
    """The user's table, with each column read as the group level reads it."""
    source = (input_dir, settings.participants_file, outputs.sessions, settings.key_columns)
    if any(visit.session for visit in visits):
        table = read_visits(*source).reindex(pd.MultiIndex.from_tuples(visits))
        table.index = pd.Index([visit.id for visit in visits])
    else:
        table = read_participants(*source).reindex([visit.participant for visit in visits])
    columns = dict(table.items())
    for name in table:
        with suppress(InputError):  # It stays text, and is refused by whatever needs it.
            columns[name] = column(table[[name]], name)
    return pd.DataFrame(columns)


def _from_analysis(output_dir: Path, name: str, visits: list[Visit]) -> pd.DataFrame:
    """What cohort.tsv says of these people. It has no columns if there is no such analysis."""
    nothing = pd.DataFrame(index=range(len(visits)))
    if not (output_dir / "group" / name / "cohort.tsv").is_file():
        return nothing
    results = read_results(output_dir, name)
    if not isinstance(results, OutcomeResults):
        return nothing
    cohort = results.table("cohort")
    table = cohort.drop(columns=list(_OF_ANALYSIS), errors="ignore")
    if "label" in cohort and not results.period:
        table[results.outcome] = cohort["label"]
    ids = [visit.participant for visit in visits]
    if "session_id" in table:
        table.index = pd.Index(table["participant_id"] + "_" + table["session_id"].fillna(""))
        return table.reindex([visit.id for visit in visits])
    if len(set(ids)) < len(ids):  # It does not say which session its values are of.
        return nothing
    return table.set_index("participant_id").reindex(ids)
