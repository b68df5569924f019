"""The methods that tell whose a scan is.

Each enrols people from their training scans, and gives a `Matcher` that scores a new scan against
all of them. They are connectome fingerprinting (Finn et al. 2015), the likelihood under each
person's Gaussian model (`gaussians.py`), and the networks of Wang et al. (2021).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from bids_ecgcn.connectivity.tangent import spectral
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.models import gaussians
from bids_ecgcn.models.clips import Stretches, nearest_neighbours, random_neighbours
from bids_ecgcn.models.gaussians import Likelihoods, group_covariance
from bids_ecgcn.models.windowed import network_on
from bids_ecgcn.settings.model import NetworkSettings

if TYPE_CHECKING:
    from bids_ecgcn.models.nets.frames import FrameClassifier, FrameNetwork

HELD_BACK = 0.1  # The end of each training run on which a network's epochs are judged
BATCH_VALUES = 2**21  # Of the correlation matrices that are held at once
LEAST_PAIRED = 0.25  # Pairs are modelled if everyone has this many for each of their frames


@dataclass(frozen=True, eq=False)
class Enrolment:
    """The training session."""

    runs: Stretches
    people: Array  # (run,): whose it is, counted from 0
    gaps_known: bool = True  # False if volumes were removed from any scan without a record

    @property
    def count(self) -> int:
        return int(self.people.max()) + 1

    def whose(self, rows: Array) -> Array:
        return self.people[self.runs.owners[rows]]

    def rows(self) -> list[Array]:
        """Each person's rows of `runs.values`."""
        rows = self.runs.tiled(1)
        whose = self.whose(rows)
        return np.split(rows[np.argsort(whose, kind="stable")], np.bincount(whose).cumsum()[:-1])

    def divided(self) -> tuple["Enrolment", "Enrolment"]:
        """The part to learn from, and the part held back."""
        early, late = self.runs.divided(HELD_BACK)
        return replace(self, runs=early), replace(self, runs=late)


class Matcher(Protocol):
    """Scores one scan against everyone enrolled. Higher is more alike; NaN is no opinion."""

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        """For each length, the (clip, person) scores of `scan.tiled(length)`."""

    def whole(self, scan: Stretches) -> Array:
        """(person,): from all of the scan's volumes."""


@dataclass(frozen=True, eq=False)
class TrainedIdentifier:
    matcher: Matcher
    chosen: Mapping[str, float] = field(default_factory=dict)  # What the training session settled
    notes: tuple[str, ...] = ()
    losses: Array | None = None  # (epoch, 2): a network's loss in training and on held-back data


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """A matcher whose score is the correlation of a clip's connectome with a person's."""

    templates: Array  # (person, edge), centred and of unit length

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        return [self._scores(scan, scan.tiled(frames), frames) for frames in lengths]

    def whole(self, scan: Stretches) -> Array:
        return self.templates @ _fingerprints(scan.values[None])[0]

    def _scores(self, scan: Stretches, clips: Array, frames: int) -> Array:
        scores = np.full((len(clips), len(self.templates)), np.nan, np.float32)
        if frames > 1:  # One frame has no correlations
            size = max(1, BATCH_VALUES // scan.values.shape[1] ** 2)
            for start in range(0, len(clips), size):
                values = scan.cut(clips[start : start + size], frames).swapaxes(0, 1)
                scores[start : start + size] = _fingerprints(values) @ self.templates.T
        return scores


def enrol_fingerprints(enrolment: Enrolment) -> TrainedIdentifier:
    values = enrolment.runs.values
    templates = [_fingerprints(values[None, rows])[0] for rows in enrolment.rows()]
    return TrainedIdentifier(Fingerprints(np.array(templates)))


def _fingerprints(clips: Array) -> Array:
    """(clip, frame, region) to (clip, edge) Pearson correlations, centred and of unit length."""
    unit = _unit(clips)
    return _unit(Edges(clips.shape[2], directed=False).vectorize(unit.swapaxes(1, 2) @ unit))


def _unit(values: Array) -> Array:
    """Centred and of unit length along axis 1. What is constant becomes zero."""
    centred = values - values.mean(axis=1, keepdims=True)
    lengths = np.sqrt(np.einsum("ij...,ij...->i...", centred, centred))
    centred /= np.where(lengths > 0, lengths, 1)[:, None]
    return centred


def enrol_gaussians(enrolment: Enrolment) -> TrainedIdentifier:
    values = enrolment.runs.values
    rows = enrolment.rows()
    single, weight = gaussians.fit([values[each] for each in rows])
    chosen = {"own_weight": weight}
    followed = np.ones(len(values), bool)
    followed[enrolment.runs.starts + enrolment.runs.lengths - 1] = False
    firsts = [each[followed[each]] for each in rows]
    few = any(len(a) < LEAST_PAIRED * len(b) for a, b in zip(firsts, rows, strict=True))
    if few or not enrolment.gaps_known:
        note = "Too few volumes are known to be neighbours, so frames count as independent."
        return TrainedIdentifier(Likelihoods(single, None), chosen, (note,))
    sums, chosen["own_weight_of_sums"] = gaussians.fit(
        [values[each + 1] + values[each] for each in firsts]
    )
    differences, chosen["own_weight_of_differences"] = gaussians.fit(
        [values[each + 1] - values[each] for each in firsts]
    )
    return TrainedIdentifier(Likelihoods(single, (sums, differences)), chosen)


@dataclass(frozen=True)
class ClipTraining:
    """How to train the methods that are networks."""

    settings: NetworkSettings
    epochs: int  # At most
    seed: int
    device: str
    work: WorkFolder = field(default_factory=WorkFolder)  # For the state after each epoch


@dataclass(frozen=True, eq=False)
class NetworkMatcher:
    """A matcher whose score is a log-probability, pooled over frames."""

    classifier: "FrameClassifier"
    people: int

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        possible = [frames for frames in lengths if frames <= scan.lengths.max()]
        wanted = [(scan.tiled(frames), frames) for frames in possible]
        scores = self.classifier.scores(scan, wanted) if wanted else []
        found = dict(zip(possible, scores, strict=True))
        return [found.get(frames, np.empty((0, self.people))) for frames in lengths]

    def whole(self, scan: Stretches) -> Array:
        return self.classifier.whole(scan)


def enrol_network(
    enrolment: Enrolment, method: "Method", training: ClipTraining
) -> TrainedIdentifier:
    """Train with early stopping on the end of each training run."""
    from bids_ecgcn.models.nets.frames import FrameClassifier
    from bids_ecgcn.models.nets.training import Stopping, has_stopped

    early, late = enrolment.divided()
    settings = training.settings
    people = enrolment.people
    classifier = FrameClassifier(_network(early, method, training), settings, training.device)
    longest = np.zeros(enrolment.count, int)
    np.maximum.at(longest, people, early.runs.longest())
    frames = int(min(settings.clip_frames, early.runs.usual_length(), longest.min()))
    check = partial(classifier.held_back_loss, late.runs, people, frames)
    name = f"{method.name}_k-{method.k}" if method.k else method.name
    stopping = Stopping(check, name, training.work)
    history = classifier.fit(early.runs, people, frames, training.epochs, training.seed, stopping)
    notes = []
    if frames < settings.clip_frames:
        notes.append(
            f"Gap-free stretches are short, so training clips have {frames} frames, "
            f"not {settings.clip_frames}."
        )
    if not has_stopped(history.checks):
        notes.append(
            "Training reached --identify-epochs before the held-back loss had stopped falling."
        )
    return TrainedIdentifier(
        NetworkMatcher(classifier, enrolment.count),
        {"clip_frames": frames, "epoch": history.kept},
        tuple(notes),
        np.column_stack([history.losses, history.checks]),
    )


def _network(early: Enrolment, method: "Method", training: ClipTraining) -> "FrameNetwork":
    """cGCN for a method that has a graph, and otherwise the convolutional RNN."""
    from bids_ecgcn.models.nets.comparators import ConvRnn, PaperConvRnn

    values = early.runs.values
    people = early.count
    seed = training.seed
    regions = values.shape[1]
    if method.k is not None:
        if method.random_graph:
            graph = random_neighbours(regions, method.k, seed)
        else:
            graph = nearest_neighbours(early.runs, method.k)
        return network_on(graph, people, training.settings, seed)
    if training.settings.cgcn_layers == "paper":
        return PaperConvRnn(regions, people, seed)
    covariance = group_covariance([values[rows] for rows in early.rows()])
    return ConvRnn(spectral(covariance, lambda variances: variances**-0.5), people, seed)


@dataclass(frozen=True)
class Method:
    """A method as --models names it."""

    name: str
    learn: Callable[[Enrolment], TrainedIdentifier] | None = None  # None for a network
    margin_unit: str = "log-probability"
    least_frames: int = 1
    on_graph: bool = False
    random_graph: bool = False
    k: int | None = None  # Each region's neighbours, for a model that has a graph

    @property
    def is_network(self) -> bool:
        return self.learn is None

    def enrol(self, enrolment: Enrolment, training: ClipTraining) -> TrainedIdentifier:
        if self.learn:
            return self.learn(enrolment)
        return enrol_network(enrolment, self, training)


LIKELIHOOD = Method("likelihood", enrol_gaussians, "log-likelihood per frame")
METHODS = {
    method.name: method
    for method in (
        LIKELIHOOD,
        Method("fingerprint", enrol_fingerprints, "correlation", least_frames=2),
        Method("cgcn", on_graph=True),
        Method("cgcn-random", on_graph=True, random_graph=True),
        Method("convrnn"),
    )
}
DEFAULT = ("likelihood", "fingerprint")
NETWORKS = tuple(name for name, method in METHODS.items() if method.is_network)


def method_names(names: Sequence[str]) -> list[str]:
    """The distinct identifiers named, in order."""
    words = [word.lower() for name in names for word in name.replace(",", " ").split()]
    for word in words:
        if word not in METHODS:
            raise InputError(
                f"{word!r} is not an identification model; with --analysis identify, --models "
                f"takes {', '.join(METHODS)}."
            )
    return list(dict.fromkeys(words or DEFAULT))


def methods(names: Sequence[str], neighbours: Sequence[int], regions: int) -> list[Method]:
    """Those with a graph once for each k, which is at most the number of other regions."""
    sizes = list(dict.fromkeys(min(k, regions - 1) for k in neighbours))
    named = [METHODS[name] for name in names]
    return [replace(each, k=k) for each in named for k in (sizes if each.on_graph else [None])]
