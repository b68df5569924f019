"""What a saved model's predictor can do, whichever release or analysis made it.

`store.saved_model.read_predictor` rebuilds any of them from its `state`. One predictor may hold
others: it saves them with `State.of_several`, and reads them from `State.several`.
"""

from typing import Protocol

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.models.adjustment import Term
from bids_ecgcn.models.base import Fitted, Inputs, State
from bids_ecgcn.models.plus.fitted import FittedPlus


class Predictor(Fitted, Protocol):
    """Each result depends on that person's data alone, and on no label."""

    @property
    def terms(self) -> tuple[Term, ...]:
        """The phenotypes that it uses."""

    @property
    def mean_outcome(self) -> float:
        """In training, if the outcome is a number. Of groups it means nothing."""

    @property
    def networks(self) -> tuple[FittedPlus, ...]:
        """Each fitted ecgcn-plus in it, which can be tested for recalling its training set."""

    def decisions(self, inputs: Inputs) -> Array:
        """(subject, column of the target): calibrated log odds, or the predicted number."""

    def edges(self, inputs: Inputs) -> Edges:
        """The connections that explanations refer to."""

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """The scores, their (subject, edge) gradients, and contributions to the decisions."""

    def pairs(self, person: Inputs) -> Array:
        """One person's (pair,) connectivity, of the kind whose training mean the model holds."""

    def flags(self, person: Inputs) -> dict[str, str]:
        """Its own reasons to doubt one person's score, as {code: sentence}."""

    def state(self) -> State:
        """The form in which it is saved. The value `Kind` tells `read_predictor` its class."""
