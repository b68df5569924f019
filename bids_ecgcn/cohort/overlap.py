"""Find overlap between a new cohort and a saved model's training set, which would leak labels.

A saved model holds no person's data, so individuals can be named only if the analysis that trained
it is at hand (`find_overlap`). With the model alone, the cohort is tested as a whole
(`refuse_training_mean` and `recalls_people`). A borrowed model's scores become part of a study's
own result, so `refuse_lender_of_these_people` looks for every one of the `signs_of_training`.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.cohort.phenotypes import families
from bids_ecgcn.cohort.scoring import check_kind, is_from, positions
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import mean_of_present, pool
from bids_ecgcn.connectivity.views import OF_EDGES, unit
from bids_ecgcn.core.data import Array, Cohort, LeftOut, participants_of, take_regions
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_table
from bids_ecgcn.core.target import Target, correlate
from bids_ecgcn.evaluation.copies import find_repeats, similarity
from bids_ecgcn.evaluation.folds import independent_units
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.plus.borrowing import Loan
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import load_outputs
from bids_ecgcn.store.schema import text_columns

IN_TRAINING = "The model was trained on this person"
RELATED = "The model was trained on a relative"
SUSPECTED = "Looks like someone of training"
RECALLED = (
    "The model seems to recall some of these people: it does best on those whose scans seem to "
    "be part of its training means and variances."
)
# How far the record of one scan may differ between two tables
TOLERANCES = {"age": 1.0, "volumes": 0.0, "mean_fd": 0.005}
# The share of common ids that must agree. Two studies that both count from sub-01 agree far less.
MOSTLY = 0.75
FEWEST_FOR_A_DELAY = 10  # Shared ids, to tell how much later the second scans were
RIVALS = 19  # People of training whom a scan could be taken for, beside the one with its id
# The identification rate above chance, and its p, at which equal ids mean the same people
IDENTIFIED = 0.25
IDENTIFIED_P = 0.001
# The level of the membership test. It is laxer for a model that found nothing in its own study.
RECALL_P_IF_SHOWN = 0.001
RECALL_P = 0.01
PEOPLE_AT_ONCE = 500
RIDGE = 0.2  # The penalty of `_shares`, for rows of length 1
# A mean's squared distance from the training mean, as a share of what chance gives other people
TOO_CLOSE = 0.1
FEWEST_PAIRS = 28
FEWEST_PEOPLE = 10
NEAR = 0.8  # The same share for `nearness`, which varies less by chance
NEAR_P = 1e-4  # With few connections, the limit is this quantile of that share.
# How much better than in its own study a model may do on strangers, in Fisher's z: by a margin for
# an easier cohort, and by some standard errors
EASIER = 0.2
BY_LUCK = 2.5

log = logging.getLogger(__name__)


class Checked(StrEnum):
    """What the cohort could be compared with."""

    SCANS = "scans"
    IDS = "ids"
    NOTHING = "nothing"


@dataclass(frozen=True)
class Overlap:
    """The people of the new cohort who were in training, or may have been."""

    trained_as: Mapping[str, str]  # By their id here: the id that each person had in training
    checked: Checked
    resembles: Mapping[str, str] = field(default_factory=dict)  # The same, for mere suspicions

    def left_out(self, cohort: Cohort, keep_together: str | None) -> dict[str, LeftOut]:
        """Those people's rows of the whole table, and their relatives'.

        Suspects go too: to leave out a stranger by their scan alone cannot bias the test.
        """
        table = cohort.whole_table
        participants = participants_of(table.index, cohort.visits)
        units = independent_units(
            len(table), [participants, *families(table, keep_together).values()]
        )
        inside = participants.isin(list(self.trained_as)).to_numpy()
        found = {}
        for row, person in participants[np.isin(units, units[inside])].items():
            other = self.trained_as.get(person)
            reason = f"{IN_TRAINING}, as {other}" if other not in (None, person) else IN_TRAINING
            found[str(row)] = LeftOut(IN_TRAINING, reason) if other else LeftOut.of(RELATED)
        for row, person in participants[participants.isin(list(self.resembles))].items():
            reason = (
                f"Looks like {self.resembles[person]} of training. This is only a suspicion: they "
                "may be one person or relatives, or strangers who share an artefact"
            )
            found.setdefault(str(row), LeftOut(SUSPECTED, reason))
        return found


@dataclass(frozen=True, eq=False)
class TrainingCohort:
    """The people of the analysis that trained a model."""

    people: pd.DataFrame  # The included rows of its cohort.tsv
    output_dir: Path  # Where its participant outputs are, unless it has been moved
    whole: bool = True  # False if they are only some of a combined model's cohorts

    @classmethod
    def find(cls, model: SavedModel, output_dir: Path) -> Self | None:
        """Look for that analysis in this output folder, and then around the model's folder."""
        if model.members:
            return cls._of_members(model, output_dir)
        own = [(analysis, output_dir) for analysis in sorted(output_dir.glob("group/*"))]
        beside = model.folder.parent
        for analysis, root in [*own, (beside, beside.parent.parent)]:
            if not is_from(model, analysis):
                continue
            with suppress(OSError, ValueError, KeyError):
                cohort = read_table(analysis / "cohort.tsv", text_columns("cohort"))
                people = cohort[cohort["included"]]
                if len(people) == model.scans:  # Else the model was copied into another analysis
                    return cls(people, root.resolve())
        return None

    @classmethod
    def _of_members(cls, model: SavedModel, output_dir: Path) -> Self | None:
        """Those cohorts of a combined model that were analysed in this output folder."""
        looked_up = (cls.find(each, output_dir) for each in model.by_cohort)
        found = [training.people for training in looked_up if training]
        if not found:
            return None
        people = pd.concat(found, ignore_index=True)
        return cls(people, output_dir.resolve(), len(found) == len(model.members))

    def runs(self, model: SavedModel, columns: list[str]) -> Mapping[str, list[Array]]:
        """Each person's series that are still there, with the regions in the order of `columns`."""
        everyone = self.people["participant_id"].unique()
        ids = [person for person in everyone if (self.output_dir / person).is_dir()]
        if not ids:
            return {}
        tasks = tuple(filter(None, model.training.tasks))
        denoise = model.training.denoise
        try:
            selected = CommonSettings(participant_label=tuple(ids), task_id=tasks, denoise=denoise)
            outputs = load_outputs(self.output_dir, selected)
            check_kind(model, "The training cohort", outputs.settings.get("input_matrix"))
            order = positions(columns, outputs.atlas.columns, "The training cohort", known=True)
        except (InputError, OSError) as error:
            log.warning("The training cohort's series could not be compared. %s", error)
            return {}
        return {
            person: [take_regions(scan.series, order, scan.precomputed) for scan in scans]
            for person, scans in outputs.scans.items()
        }


def find_overlap(
    model: SavedModel,
    training: TrainingCohort,
    cohort: Cohort,
    same_folder: bool,
    compute: Compute,
) -> Overlap:
    """Match people by their scans where possible, and by id only if more than the id agrees."""
    trained = training.people.drop_duplicates("participant_id").set_index("participant_id")
    participants = cohort.participants
    shared = participants[participants.isin(trained.index)]
    here = cohort.phenotypes.loc[shared.index]
    there = trained.loc[shared].set_axis(shared.index)
    first = next(iter(model.training.regions))
    series = next(each for each in cohort.atlases if each.atlas.name == first)
    runs = training.runs(model, series.atlas.columns)

    checked = Checked.SCANS if len(runs) == len(trained) else Checked.IDS
    checked = checked if training.whole else Checked.NOTHING
    by_id = {str(person): str(person) for person in trained.index}

    if same_folder or _ids_agree(here, there):
        found = by_id
    else:
        alike = ~shared.isin(list(runs)) & _alike(here, there, [*TOLERANCES, "sex", "site"])
        found = {person: person for person in shared[alike]}
    if not runs or participants.isin(list(found)).all():
        return Overlap(found, checked)

    pooled = [*series.series, *(pool(own, cohort.precomputed) for own in runs.values())]
    logs = Connectomes(pooled, compute=compute, precomputed=cohort.precomputed).log_correlations()
    if _scans_agree(logs, participants, trained.loc[list(runs)]):
        found = by_id
    own = cohort.runs if series is cohort.atlases[0] else [[each] for each in series.series]
    copies, resembles = _repeats(own, participants, runs, logs, cohort.precomputed)
    return Overlap(copies | found, checked, resembles)


def recalls_people(model: SavedModel, people: Connectomes, target: Target, groups: Array) -> bool:
    """Whether `recall_p` is significant. `people` are in the model's first atlas and its order.

    A model of format 1 flags its training scans itself.
    """
    networks = model.parts.fitted.networks
    level = RECALL_P_IF_SHOWN if model.shown else RECALL_P
    count = len(np.unique(groups))
    return any(recall_p(each, people, target, count) < level / len(networks) for each in networks)


def refuse_lender_of_these_people(
    model: SavedModel, loan: Loan, cohort: Cohort, target: Target, inputs: Inputs, output_dir: Path
) -> Checked:
    """Refuse to borrow a model that was trained on anyone of a cohort in its order of regions."""
    training = TrainingCohort.find(model, output_dir)
    overlap = Overlap({}, Checked.NOTHING)
    if training:
        same_folder = training.output_dir == output_dir.resolve()
        overlap = find_overlap(model, training, cohort, same_folder, inputs.compute)
    shared = [row for row in overlap.left_out(cohort, None) if row in cohort.index]
    if shared:
        raise InputError(
            f"It was trained on {len(shared)} of these {len(cohort)} people, or on their relatives "
            f"or people who look like them: {listing(shared)}. It would know their outcomes. Leave "
            "them out, or borrow a model of other people."
        )
    # The scans of the cohorts that it combined or borrowed from are not at hand.
    checked = overlap.checked if len(loan.cohort_means) == 1 else Checked.NOTHING
    if checked is Checked.SCANS:
        return checked
    own = model.study.get(model.target.headline.upper())
    for sign in signs_of_training(loan, own[0] if own else np.nan, inputs, target):
        raise InputError(
            "It seems to have been trained on some of these people, itself or through a model "
            f"that it combined or borrowed: {sign}. It would know their outcomes, so borrow a "
            "model of other people. If it is one cohort's own model and you know them to be "
            "strangers, give it inside that cohort's output folder, so that scans can be compared."
        )
    return checked


def signs_of_training(loan: Loan, own: float, inputs: Inputs, target: Target) -> Iterator[str]:
    """Each sign, in a model alone, that it was trained on these people. `own` is its AUC or r.

    The first shows people who make up much of one of its cohorts, the second a study that was only
    partly in training, and the third one that was a small part of it. Groups may be in another
    order there, so the last two are two-sided.
    """
    families = len(np.unique(inputs.groups))
    if families < FEWEST_PEOPLE:
        raise InputError(f"Under {FEWEST_PEOPLE} people cannot be told from those of its training.")
    pairs = inputs.connectomes.views(loan.predictor.networks[0].encoder.ordered)["pearson"]
    if (nearness(pairs, loan.cohort_means) < 1).any():
        yield "their mean connectivity is closer to a training mean than that of strangers is"
    networks = loan.predictor.networks
    p = np.array([recall_p(each, inputs.connectomes, target, families) for each in networks])
    if 2 * np.minimum(p, 1 - p).min() < RECALL_P / len(networks):
        yield "it does best on those whose scans seem to be part of its training statistics"
    if loan.logistic:
        half_d = stats.norm.ppf(np.clip(own, 0.5, 0.9999)) / np.sqrt(2)
        own = half_d / np.hypot(1, half_d)
    here = abs(correlate(loan.decisions(inputs)[:, None], target.columns[:, 0])[0])
    limit = np.arctanh(np.clip(own, 0, 0.9999)) + EASIER + BY_LUCK / np.sqrt(families - 3)
    if here > np.tanh(limit):
        yield "it does far better here than in its own study"


def nearness(pairs: Array, means: Array) -> Array:
    """(mean,): each one's squared distance from (person, pair) values, as a share of a limit.

    The distance is to the people's affine hull, which takes out the few large ways in which people
    differ. Its yardstick is each person's distance from the hull of the others, divided by their
    number. A mean of strangers is at least so far. A mean of which these people make up a fraction
    is closer by that fraction.
    """
    known = np.isfinite(pairs).all(axis=0) & (np.ptp(pairs, axis=0) > 0)
    pairs = pairs[:, known].astype(float)
    centre = pairs.mean(axis=0)
    if known.sum() < FEWEST_PAIRS:
        return np.full(len(means), np.inf)
    vectors, sizes, axes = np.linalg.svd(pairs - centre, full_matrices=False)
    # With few connections the hull would fill the space, so it takes only the leading axes.
    used = min(np.sum(sizes > 1e-5 * sizes[0]), known.sum() // 4)
    departures = np.nan_to_num(means[:, known]) - centre
    departures -= departures @ axes[:used].T @ axes[:used]
    rest = np.square(sizes[used:]).sum() / max(len(pairs) - 1 - used, 1)
    if used == len(pairs) - 1:
        rest = np.mean(1 / np.square(vectors[:, :used] / sizes[:used]).sum(axis=1))
    freedom = (known.sum() - used) / 2  # Connections are correlated.
    limit = min(NEAR, stats.chi2.ppf(NEAR_P, freedom) / freedom)
    return np.square(departures).sum(axis=1) * len(pairs) / (limit * rest + np.finfo(float).tiny)


def recall_p(fitted: FittedPlus, people: Connectomes, target: Target, families: int) -> float:
    """Test whether the model does best on those who seem to be part of its training statistics.

    This is membership inference (Homer et al. 2008). A member of the training set influences each
    connection's mean and variance, whatever their outcome. They also influence its weight, so their
    score is extreme and right. A true effect makes scores right too, but is unrelated to the first
    influence. So among new people the two are uncorrelated, and this is that correlation's p.
    """
    if families < FEWEST_PEOPLE:
        return np.nan
    blocks = np.array_split(np.arange(len(target)), 1 + len(target) // PEOPLE_AT_ONCE)
    influences = np.concat([_influences(fitted, people.take(rows)) for rows in blocks])
    truth = target.columns - target.columns.mean(axis=0)
    influences -= truth @ np.linalg.lstsq(truth, influences)[0]
    on_statistics = influences[:, 0]
    on_weights = np.vecdot(influences[:, 1:], truth)
    r = np.vecdot(*unit(np.array([on_statistics, on_weights - on_weights.mean()])))
    return float(stats.norm.sf(r * np.sqrt(families)))


def _influences(fitted: FittedPlus, people: Connectomes) -> Array:
    """(person, 1 + column): the influence on the means and variances, then on the weights."""
    series = people.series
    views = people.views(fitted.encoder.ordered)
    unknown = pd.DataFrame(np.nan, range(len(series)), list({term.name for term in fitted.terms}))
    influences = np.zeros((len(series), 1 + fitted.head.columns))
    for part, weights in zip(fitted.encoder.parts, fitted.weights, strict=True):
        if part.atlas or part.view not in OF_EDGES:
            continue
        features = part.features(views[part.view], unknown)  # The training mean is 0
        shares = _shares(
            features, np.column_stack([-features.mean(axis=0), weights[:, : fitted.head.columns]])
        )
        variances = (part.deviations**2 + features.var(axis=0)) / 2
        variances[variances == 0] = np.inf
        squares = features**2 / variances
        excess = part.deviations**2 / variances - squares.mean(axis=0)
        # That one person or cohort varies more in every connection says nothing.
        squares -= squares.mean(axis=1, keepdims=True)
        shares[:, :1] += _shares(squares, (excess - excess.mean())[:, None])
        influences += shares
    return influences


def _shares(rows: Array, sums: Array) -> Array:
    """(person, column) z-scored ridge coefficients of (feature, column) `sums` on people's rows.

    The regression discounts what many people have in common, such as a site.
    """
    rows = unit(rows - rows.mean(axis=0))
    inverse = np.linalg.inv(rows @ rows.T + RIDGE * np.eye(len(rows)))
    shares = inverse @ (rows @ sums) / np.sqrt(inverse.diagonal() - inverse.mean())[:, None]
    return unit(shares - shares.mean(axis=0), axis=0) * np.sqrt(len(rows))


def refuse_training_mean(model: SavedModel, pairs: Array) -> None:
    """Refuse a cohort whose mean (person, pair) connectivity is the model's training mean.

    The means of two sets of different people differ by their sampling errors at least. Means that
    are far closer than that are of mostly the same people.
    """
    pairs = pairs - model.parts.typical.pattern
    pairs = pairs[:, np.isfinite(pairs).all(axis=0) & (np.ptp(pairs, axis=0) > 0)]
    if len(pairs) < FEWEST_PEOPLE or pairs.shape[1] < FEWEST_PAIRS:
        return
    expected = pairs.var(axis=0, ddof=1) * (1 / len(pairs) + 1 / model.scans)
    if np.mean(pairs.mean(axis=0) ** 2 / expected) < TOO_CLOSE:
        raise InputError(
            "This is no external cohort: its mean connectivity is that of the people whom --model "
            "was trained on. Test it on other people; for these, read the cross-validation of the "
            "analysis that trained it."
        )


def _ids_agree(here: pd.DataFrame, there: pd.DataFrame) -> bool:
    """Whether the ids that the cohorts share belong to people of the same age and sex.

    In a follow-up, everyone is older by about as much.
    """
    if "age" not in here or "age" not in there:
        return False
    known = here["age"].notna() & there["age"].notna()
    if known.sum() >= FEWEST_FOR_A_DELAY:
        here = here.assign(age=here["age"] - (here["age"] - there["age"]).median())
    alike = _alike(here, there, ["age", "sex", "site"])[known]
    # Among students, everyone is of about one age.
    return len(alike) > 1 and there["age"].std() > 2 * TOLERANCES["age"] and alike.mean() >= MOSTLY


def _alike(here: pd.DataFrame, there: pd.DataFrame, names: list[str]) -> pd.Series:
    """The rows in which nothing that both tables know says that these are two people."""
    alike = pd.Series(True, here.index)
    for name in here.columns.intersection(there.columns).intersection(names):
        one = here[name]
        other = there[name]
        same = (one - other).abs() <= TOLERANCES[name] if name in TOLERANCES else one == other
        alike &= same | one.isna() | other.isna()
    return alike


def _scans_agree(logs: Array, participants: pd.Series, trained: pd.DataFrame) -> bool:
    """Whether scans under equal ids are of one person: a binomial test of identification.

    `logs` has the rows of `participants` and then those of `trained`. Two studies may both number
    their patients or their first site first, so a scan must be more like the one with its id than
    like rivals of the same outcome and site, with the nearest ids.
    """
    rows = np.flatnonzero(participants.isin(trained.index) & ~participants.duplicated())
    count = min(RIVALS, len(trained) // 4)
    if not len(rows) or not count:
        return False
    centred = np.concat(
        [each - mean_of_present(each) for each in np.split(logs, [len(participants)])]
    )
    cosines = similarity(centred, [[row] for row in range(len(logs))])[:, len(participants) :]
    known = trained.reindex(columns=["truth", "site"])
    outcomes = known["truth"].factorize(sort=True)[0]
    sites = known["site"].factorize()[0]
    places = np.arange(len(trained))
    hits = 0
    for row, own in zip(rows, trained.index.get_indexer(participants.iloc[rows]), strict=True):
        unlike = abs(places - own), sites != sites[own], abs(outcomes - outcomes[own])
        rivals = np.lexsort(unlike)[1 : count + 1]
        hits += cosines[row, own] > cosines[row, rivals].max()
    chance = 1 / (count + 1)
    many = hits / len(rows) >= chance + IDENTIFIED * (1 - chance)
    return bool(many and stats.binom.sf(hits - 1, len(rows), chance) < IDENTIFIED_P)


def _repeats(
    runs: list[list[Array]],
    participants: pd.Series,
    trained: Mapping[str, list[Array]],
    logs: Array,
    precomputed: bool,
) -> tuple[dict[str, str], dict[str, str]]:
    """Who is someone of training, and who only looks like them; each with that person's id.

    Strangers can look alike, so it takes the same scan, or the same looks and the same id.
    """
    ids = [*participants, *trained]
    count = len(runs)
    people = np.r_[participants.factorize()[0], count + np.arange(len(trained))]
    repeats = find_repeats([*runs, *trained.values()], logs, people, people >= count, precomputed)
    certain: dict[str, str] = {}
    suspected: dict[str, str] = {}
    for match in (*repeats.matches, *repeats.look_alikes):
        if match.first < count <= match.second:
            person = ids[match.first]
            other = ids[match.second]
            (certain if match.same_scan or person == other else suspected).setdefault(person, other)
    return certain, suspected
