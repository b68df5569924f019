"""Borrowing: other cohorts' models as an offset of ecgcn-plus, trusted as far as training supports.

    decision = sum over b of beta_b (s_b - A s_b) + the study's own network

s_b is a borrowed model's decision, which needs no label, and A is the population graph. The network
is trained on what the offset leaves of the outcome.

beta_b is the posterior mean of the correlation of s_b with the training outcomes, under a
spike-and-slab prior (Mitchell and Beauchamp 1988). In the spike, the model says nothing of this
study. In the slab it transfers, and a model of the same target then does about as well as its own
calibration claims. The posterior probability of the slab is the `trust`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.target import Link, sigmoid
from bids_ecgcn.models.adjustment import Term, each_times
from bids_ecgcn.models.base import Inputs, Model, Split, State
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.graph import high_pass, neighbour_means
from bids_ecgcn.models.predictor import Predictor

# The prior probability of the slab: for a model of this target that its own study showed to work,
# and for any other
TRUSTED = 0.25
DOUBTED = 0.05
# The slab's standard deviation, for a model of this target and of another
SAME_TARGET_SD = 0.15
OTHER_TARGET_SD = 0.3
LARGEST_CORRELATION = 0.99
TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Loan:
    """A borrowed model of two groups or of a number, in the study's atlases and order of regions.

    It is told no phenotypes. Its codes for sites are not the study's, and its age may be the
    study's outcome.
    """

    predictor: Predictor
    checksum: str
    logistic: bool  # Whether its decisions are log odds
    sign: int  # 1 for the study's target, -1 for the same with the groups swapped, 0 for another
    shown: bool  # Whether its own study showed it to work
    cohort_means: Array  # (cohort, pair): the mean connectivity of every cohort behind it

    def decisions(self, inputs: Inputs) -> Array:
        """(subject,)"""
        key = ("borrowed decisions", self.checksum, inputs.checksum)
        return inputs.cache.get(key, lambda: self.predictor.decisions(_scans_alone(inputs))[:, 0])

    def explained(self, inputs: Inputs) -> tuple[Array, Array]:
        """The (subject, edge) gradients of its decisions, and each edge's contribution to them."""
        key = ("borrowed gradients", self.checksum, inputs.checksum)
        return inputs.cache.get(
            key, lambda: _explained(self.predictor, _scans_alone(inputs), self.logistic)
        )

    def state(self) -> State:
        own = self.predictor.state()
        about = {"Checksum": self.checksum, "LogOdds": self.logistic, "Sign": self.sign}
        values = {**about, "BeatsChance": self.shown, "State": own.values}
        return State(values, {**own.arrays, "cohort_means": self.cohort_means})

    @classmethod
    def from_state(cls, state: State, read: Callable[[State], Predictor]) -> Self:
        values = state.values
        predictor = read(State(values["State"], state.arrays))
        return cls(
            predictor,
            values["Checksum"],
            values["LogOdds"],
            values["Sign"],
            values["BeatsChance"],
            state.arrays["cohort_means"],
        )


def _scans_alone(inputs: Inputs) -> Inputs:
    cohort = replace(inputs.cohort, phenotypes=inputs.cohort.phenotypes[[]], features=None)
    return replace(inputs, cohort=cohort)


def _explained(predictor: Predictor, inputs: Inputs, logistic: bool) -> tuple[Array, Array]:
    scores, gradients, contributions = predictor.explain(inputs)
    return gradients / _steepness(scores, logistic), contributions


def _steepness(scores: Array, logistic: bool) -> Array:
    """(subject, 1): the derivative of a score by its decision."""
    slopes = np.maximum(scores * (1 - scores), TINY) if logistic else np.ones(len(scores))
    return slopes[:, None].astype(np.float32)


def decisions_of(loans: Sequence[Loan], inputs: Inputs) -> Array:
    """(subject, loan)"""
    return np.column_stack([loan.decisions(inputs) for loan in loans])


@dataclass(frozen=True, eq=False)
class Offset:
    """What the loans add to the decisions, for one outcome or for several side by side."""

    weights: Array  # (loan, outcome)
    shifts: Array  # (membership, outcome), which take away the neighbours' mean
    bias: Array  # (outcome,)

    def __call__(self, decisions: Array, memberships: Array) -> Array:
        """(subject, loan) and (subject, membership) to (subject, outcome)."""
        borrowed = each_times(decisions, self.weights)
        return borrowed + each_times(memberships, self.shifts) + self.bias


@dataclass(frozen=True, eq=False)
class Trust:
    """What a training set says of each loan. The correlations are with each outcome."""

    probability: Array  # (loan, outcome): that it transfers
    correlations: Array  # (loan, outcome): the posterior mean
    claimed: Array  # (loan, outcome): what its calibration claims; 0 for another target
    offset: Offset

    @classmethod
    def fit(
        cls,
        loans: Sequence[Loan],
        decisions: Array,
        memberships: Array,
        truths: Array,
        families: int,
    ) -> Self:
        """The arrays have a row for each training subject, and `truths` a column per outcome."""
        scores = high_pass(memberships, decisions)
        outcomes = high_pass(memberships, truths)
        score_sds = _deviations(scores)[:, None]
        outcome_sds = _deviations(outcomes)
        scores /= score_sds.T
        observed = scores.T @ outcomes / outcome_sds / len(scores)
        observed = observed.clip(-LARGEST_CORRELATION, LARGEST_CORRELATION)
        error = (1 - observed**2) / max(families - 2, 1)

        signs = np.array([[loan.sign] for loan in loans])
        logistic = np.array([[loan.logistic] for loan in loans])
        # Half of Cohen's d, if calibrated log odds are normal within the groups
        half_d = score_sds * truths.std(axis=0)
        claimed = np.where(logistic, half_d / np.hypot(1, half_d), score_sds / outcome_sds)
        claimed = signs * np.minimum(claimed, LARGEST_CORRELATION)
        prior = np.array([[TRUSTED if loan.sign and loan.shown else DOUBTED] for loan in loans])
        slab = np.where(signs, SAME_TARGET_SD, OTHER_TARGET_SD) ** 2
        evidence = _log_normal(observed - claimed, error + slab) - _log_normal(observed, error)
        probability = sigmoid(np.log(prior / (1 - prior)) + evidence)
        correlations = probability * (slab * observed + error * claimed) / (slab + error)

        # Models that say the same share one weight.
        variance = (scores @ correlations).var(axis=0)
        share = np.minimum(np.square(correlations).sum(axis=0) / (variance + TINY), 1)
        weights = share * correlations * outcome_sds / score_sds
        bias = -decisions.mean(axis=0) @ weights
        shifts = -neighbour_means(memberships, decisions @ weights + bias)
        return cls(probability, correlations, claimed, Offset(weights, shifts, bias))


def _deviations(values: Array) -> Array:
    """Each column's standard deviation; 1 for a constant."""
    deviations = values.std(axis=0)
    return np.where(deviations > 0, deviations, 1)


def _log_normal(departure: Array, variance: Array) -> Array:
    return -(departure**2 / variance + np.log(variance)) / 2


@dataclass(frozen=True, eq=False)
class Borrowing:
    """A `Predictor`: a study's own network, with the models that it borrowed."""

    own: FittedPlus
    loans: tuple[Loan, ...]
    offset: Offset

    KIND = "borrowing"

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.own.terms

    @property
    def mean_outcome(self) -> float:
        return self.own.mean_outcome

    @property
    def networks(self) -> tuple[FittedPlus, ...]:
        return (self.own, *(each for loan in self.loans for each in loan.predictor.networks))

    def pairs(self, person: Inputs) -> Array:
        return self.own.pairs(person)

    def edges(self, inputs: Inputs) -> Edges:
        return self.own.edges(inputs)

    def flags(self, person: Inputs) -> dict[str, str]:
        found: dict[str, str] = {}
        for loan in self.loans:
            found |= loan.predictor.flags(_scans_alone(person))
        return found | self.own.flags(person)

    def decisions(self, inputs: Inputs) -> Array:
        return self.own.decisions(inputs) + self.own.link.slope * self._added(inputs)

    def predict(self, inputs: Inputs) -> Array:
        return replace(self.own.link, slope=1.0, intercept=np.zeros(1))(self.decisions(inputs))

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """Each model counts a connection from its own training mean, and in its own SDs."""
        gradients, contributions = _explained(self.own, inputs, self._logistic)
        for loan, weight in zip(self.loans, self._slopes, strict=True):
            gradients = gradients + weight * loan.explained(inputs)[0]
            contributions = contributions + weight * loan.explained(inputs)[1]
        scores = self.predict(inputs)
        return scores, gradients * _steepness(scores, self._logistic), contributions

    def gradients(self, inputs: Inputs, projections: Array) -> Iterator[Array]:
        """Those of `explain`, in pieces as `FittedPlus.gradients` gives them."""
        own = self.own
        decisions = own.head(projections, inputs.cohort.phenotypes)
        alone = _steepness(own.link(decisions), self._logistic)
        together = _steepness(own.link(decisions + self._added(inputs)), self._logistic)
        borrowed = [loan.explained(inputs)[0] for loan in self.loans]
        start = 0
        for piece in own.gradients(inputs, projections):
            some = slice(start, start + len(piece))
            added = sum(w * each[some] for w, each in zip(self._slopes, borrowed, strict=True))
            yield (piece / alone[some] + added) * together[some]
            start = some.stop

    @property
    def _logistic(self) -> bool:
        return self.own.link.curve == "logistic"

    @property
    def _slopes(self) -> list[float]:
        """Of the calibrated decision, by each loan's."""
        return (self.own.link.slope * self.offset.weights[:, 0]).tolist()

    def _added(self, inputs: Inputs) -> Array:
        memberships = self.own.head.graph.memberships(inputs.cohort.phenotypes)
        return self.offset(decisions_of(self.loans, inputs), memberships)

    def state(self) -> State:
        own = State.of_several([self.own.state()], "Own")
        loans = State.of_several([loan.state() for loan in self.loans], "Borrowed")
        offset = {f"offset/{name}": each for name, each in vars(self.offset).items()}
        values = {"Kind": self.KIND, **own.values, **loans.values}
        return State(values, {**own.arrays, **loans.arrays, **offset})

    @classmethod
    def from_state(cls, state: State, read: Callable[[State], Predictor]) -> Self:
        """`read` rebuilds a predictor of any kind."""
        own = FittedPlus.from_state(state.several("Own")[0])
        loans = tuple(Loan.from_state(each, read) for each in state.several("Borrowed"))
        return cls(own, loans, Offset(**state.under("offset/")))


@dataclass(frozen=True, eq=False)
class CalibratedLoans:
    weights: Array  # (loan, 1)
    link: Link

    def predict(self, inputs: Inputs) -> Array:
        return self.link(decisions_of(inputs.borrowed, inputs) @ self.weights)


@dataclass(frozen=True)
class BorrowedAlone(Model):
    """The loans without the study's own network, calibrated on the training set.

    A model of the same target is taken as it is. That of another target gets its sign and its
    weight from training.
    """

    adjusts = False

    @property
    def parts(self) -> tuple[str, ...]:
        return ("borrowed-alone",)

    def fit(self, inputs: Inputs, split: Split) -> CalibratedLoans:
        decisions = decisions_of(inputs.borrowed, inputs)[split.train]
        truth = split.target.columns
        families = len(np.unique(inputs.groups[split.train]))
        trust = Trust.fit(inputs.borrowed, decisions, truth[:, :0], truth, families)
        weights = np.where(trust.claimed, trust.claimed, trust.correlations)
        weights /= _deviations(decisions)[:, None]
        return CalibratedLoans(weights, Link.fit(split.target.curve, decisions @ weights, truth))
