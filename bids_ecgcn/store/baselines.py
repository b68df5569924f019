"""The other models of a study, saved beside its primary one so that a new cohort can compare them.

Only inductive models whose rule is a set of weights can be saved without a pickle. This module
imports scikit-learn, so a `SavedModel` keeps its baselines as a `State` until they are needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.target import Link
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.base import Fitted, State
from bids_ecgcn.models.baselines import FittedDemographics
from bids_ecgcn.models.features import Coding, Constant, FittedOnFeatures, Rule
from bids_ecgcn.models.linear import LinearRule
from bids_ecgcn.models.plus.fitted import FittedPlus


@dataclass(frozen=True, eq=False)
class Baselines:
    fitted: Mapping[str, Fitted]  # By name
    phenotypes: PhenotypeEncoder  # Of all that any of them takes

    def state(self) -> State:
        """The form in which they are saved. docs/formats.md describes it."""
        models = State.of_several([_state(each) for each in self.fitted.values()], "Baselines")
        values = {"Names": list(self.fitted), "Phenotypes": self.phenotypes.state()}
        return State({**values, **models.values}, models.arrays)

    @classmethod
    def from_state(cls, state: State) -> Self:
        fitted = zip(state.values["Names"], map(_fitted, state.several("Baselines")), strict=True)
        return cls(dict(fitted), PhenotypeEncoder.from_state(state.values["Phenotypes"]))


def _state(fitted: Fitted) -> State:
    if isinstance(fitted, FittedPlus):
        return fitted.state()
    assert isinstance(fitted, FittedDemographics | FittedOnFeatures)
    rule = fitted.rule
    values: dict[str, Any] = {}
    if isinstance(rule, LinearRule):
        values = {"Curve": rule.link.curve, "Slope": rule.link.slope}
        arrays = {"used": rule.columns, "weights": rule.weights, "intercept": rule.link.intercept}
    else:
        assert isinstance(rule, Constant)
        arrays = {"score": rule.score}
    if isinstance(fitted, FittedDemographics):
        values |= {"Phenotypes": fitted.names, "Design": list(fitted.mean.index)}
        arrays |= {"mean": fitted.mean.to_numpy(float), "spread": fitted.spread.to_numpy(float)}
        return State(values, arrays)
    coding = fitted.coding
    values["Measure"] = coding.measure
    for name in ("reference", "own_factors", "columns", "mean"):
        if getattr(coding, name) is not None:
            arrays[name] = getattr(coding, name)
    if coding.adjustment:
        adjustment = coding.adjustment.state()
        values["Adjustment"] = adjustment.values
        arrays |= {f"adjustment/{name}": each for name, each in adjustment.arrays.items()}
    return State(values, arrays)


def _fitted(state: State) -> Fitted:
    values = state.values
    arrays = state.arrays
    if "Views" in values:
        return FittedPlus.from_state(state)
    rule: Rule = Constant(arrays.get("score", np.empty(0)))
    if "weights" in arrays:
        link = Link(values["Curve"], values["Slope"], arrays["intercept"])
        rule = LinearRule(arrays["used"], arrays["weights"], link)
    if "Design" in values:
        mean, spread = (pd.Series(arrays[name], values["Design"]) for name in ("mean", "spread"))
        return FittedDemographics(values["Phenotypes"], mean, spread, rule)
    adjustment = None
    if "Adjustment" in values:
        adjustment = Adjustment.from_state(State(values["Adjustment"], state.under("adjustment/")))
    optional = arrays.get("reference"), arrays.get("own_factors"), adjustment
    coding = Coding(values["Measure"], *optional, arrays["columns"], arrays["mean"])
    return FittedOnFeatures(coding, rule)
