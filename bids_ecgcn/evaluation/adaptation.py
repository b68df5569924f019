"""Adaptation to a new site, by recalibrating the intercept of its scores.

A site adds much the same to everyone's connectivity, and so to a linear model's log odds. One
number for each site takes that away again, and leaves its people in the order they were in. For
groups it is the shift that makes all groups equally probable on average, which needs no labels. It
can also come from the site's known controls, and then differs a little from family to family.

The number comes from the new site's people alone. Centring training and test people together
would hand the training labels' balance to the test scores, so a site of training is never adapted.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp, softmax

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.settings.group import NewSiteSettings

FEWEST = 10  # The mean of fewer scans says more about those people than about their site
LEAST_PROBABILITY = 1e-9  # So that log odds are finite
MOVED = ("sensitivity", "specificity", "balanced_accuracy", "mae")  # Metrics that a shift changes


@dataclass(frozen=True)
class Adaptation:
    """What --adapt-to-site and --adapt-with ask for."""

    of_groups: bool  # Otherwise the target is a number
    by_controls: bool  # Otherwise by everyone's scans

    @classmethod
    def asked_for(cls, settings: NewSiteSettings, target: Target) -> Self | None:
        by_controls = settings.adapt_with == "controls"
        if by_controls and not isinstance(target, TwoGroups):
            raise InputError(
                f"--adapt-with controls needs cases and controls, but this predicts {target.kind}. "
                "Leave it out, to adapt with everyone's scans."
            )
        return cls(isinstance(target, Groups), by_controls) if settings.adapt_to_site else None

    def applies(self, labels: Array) -> bool:
        """Whether a site with these labels, of which 0 is a control's, has scans enough."""
        return len(labels[labels == 0] if self.by_controls else labels) >= FEWEST

    def check(self, labels_by_site: Iterable[Array]) -> None:
        if not any(map(self.applies, labels_by_site)):
            who = "known controls" if self.by_controls else "people"
            raise InputError(
                f"--adapt-to-site would change nothing: no site that is new to the model has "
                f"{FEWEST} {who}. Leave it out."
            )

    def __call__(self, scores: Array, trained_mean: float, labels: Array, families: Array) -> Array:
        """One site's adapted scores. Those of a number are moved to its `trained_mean`.

        Groups get the probabilities that hold where all are equally common, whatever their shares
        in training. That puts the threshold where it balances sensitivity and specificity.
        """
        if not self.applies(labels):
            return scores
        if self.by_controls:
            return _by_controls(scores, labels == 0, families)
        if not self.of_groups:
            return scores - scores.mean() + trained_mean
        if scores.ndim == 2:
            return _equally_common(scores)
        return _equally_common(np.column_stack([1 - scores, scores]))[:, 1]

    def of_folds(self, evaluation: Evaluation, families: Array) -> Evaluation:
        """Adapt the test scores of a cross-validation in which each fold leaves one site out."""
        target = evaluation.target
        fits = []
        for fold, fit in zip(evaluation.folds, evaluation.fits, strict=True):
            scores = fit.scores.astype(float)
            test = fold.test
            mean = target.values[fold.train].mean()
            scores[test] = self(scores[test], mean, target.values[test], families[test])
            fits.append(replace(fit, scores=scores))
        return replace(evaluation, fits=fits, adapted=True)


def _equally_common(scores: Array) -> Array:
    """Shift the logs of (subject, group) probabilities, so that all groups have the same mean.

    The shifts minimise a convex loss, whose gradient is each group's excess over an equal share.
    """
    logs = np.log(scores.clip(LEAST_PROBABILITY))

    def loss(shifts: Array) -> tuple[float, Array]:
        moved = logs + shifts
        excess = softmax(moved, axis=1).mean(axis=0) - 1 / len(shifts)
        return logsumexp(moved, axis=1).mean() - shifts.mean(), excess

    found = minimize(loss, -logs.mean(axis=0), jac=True, method="BFGS", options={"gtol": 1e-8})
    return softmax(logs + found.x, axis=1)


def _by_controls(scores: Array, controls: Array, families: Array) -> Array:
    """Among controls, odds that are calibrated for equal groups have a mean of 1.

    For normal log odds, the logarithm of that mean is their mean plus half their variance. Each
    person's shift comes from the controls of other families, so nobody's own label moves it.
    """
    log_odds = logit(scores.astype(float).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
    shifts = np.zeros(len(log_odds))
    for family in np.unique(families):
        others = log_odds[controls & (families != family)]
        if len(others) > 1:
            shifts[families == family] = others.mean() + others.var(ddof=1) / 2
    return expit(log_odds - shifts)


def change(before: Array, after: Array, target: Target) -> dict[str, float]:
    """A site's figures in adaptation.tsv."""
    row: dict[str, float] = {}
    for when, scores in (("before", before), ("after", after)):
        found = target.metrics(scores)
        row |= {f"{name}_{when}": found[name] for name in MOVED if name in found}
    return row


def changes_by_fold(before: Evaluation, after: Evaluation) -> pd.DataFrame:
    """A row of adaptation.tsv for each left-out site."""
    rows = []
    for fold, old, new in zip(before.folds, before.held_out, after.held_out, strict=True):
        site = {"site": fold.left_out, "people": len(old), "adapted": not np.array_equal(old, new)}
        rows.append(site | change(old, new, before.target[fold.test]))
    return pd.DataFrame(rows)
