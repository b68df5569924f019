"""The population graph of ecgcn-plus, which joins people of one site and of like age.

It is kept as a few memberships for each person, never as a (subject, subject) matrix. So a new
person finds their neighbours by their own phenotypes, and a saved model holds nobody's row.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.views import unit
from bids_ecgcn.core.data import Array
from bids_ecgcn.models.adjustment import Term, centred_memberships, usable

NEIGHBOURS_BY = ("site", "age")  # Unless --phenotypes says otherwise
SDS = 2  # Numbers further from their mean are no less alike
KNOTS = 4  # Of the linear spline whose basis functions are a number's neighbourhoods
SMALLEST_NEIGHBOURHOOD = 10
FREE = 100  # The prior variance of what neighbours have in common: next to no penalty


@dataclass(frozen=True, eq=False)
class PhenotypeGraph:
    """Two codings of the same phenotypes.

    The `memberships` M give the adjacency A = M (M'M + I / FREE)^-1 M', so that Ax is the mean of x
    over a person's neighbours. The `neighbourhoods` N give the similarity NN', by which a
    neighbour's data count for more than a stranger's.
    """

    terms: tuple[Term, ...] = ()  # A number is a straight line
    splines: tuple[Term, ...] = ()  # A number has `KNOTS` knots
    used: tuple[int, ...] = ()  # The splines' columns that have enough people

    @classmethod
    def fit(cls, phenotypes: pd.DataFrame) -> Self:
        """From the training subjects' phenotypes. Age counts by its logarithm."""
        columns = phenotypes.items()
        terms = usable(Term.of(column, SDS, logged=name == "age") for name, column in columns)
        splines = tuple(term.with_knots(KNOTS, phenotypes[term.name]) for term in terms)
        graph = cls(terms, splines)
        sizes = np.square(graph._basis_functions(phenotypes)).sum(axis=0)
        return replace(graph, used=tuple(np.flatnonzero(sizes >= SMALLEST_NEIGHBOURHOOD).tolist()))

    def memberships(self, phenotypes: pd.DataFrame) -> Array:
        """M, as (subject, membership): centred, and 0 for whoever is not known."""
        return centred_memberships(self.terms, phenotypes)

    def neighbourhoods(self, phenotypes: pd.DataFrame) -> Array:
        """N, as (subject, neighbourhood): 0 for whoever is not known, or is from a new site."""
        return self._basis_functions(phenotypes)[:, list(self.used)]

    def _basis_functions(self, phenotypes: pd.DataFrame) -> Array:
        """Each phenotype's columns have length 1 in every row, so that all people count alike."""
        columns = [unit(np.nan_to_num(term.known(phenotypes))) for term in self.splines]
        return np.hstack([np.empty((len(phenotypes), 0)), *columns])

    def state(self) -> dict[str, Any]:
        return {
            "Graph": [term.state() for term in self.terms],
            "Splines": [term.state() for term in self.splines],
            "Neighbourhoods": self.used,
        }

    @classmethod
    def from_state(cls, values: Any) -> Self:
        terms = tuple(map(Term.from_state, values["Graph"]))
        splines = tuple(map(Term.from_state, values["Splines"]))
        return cls(terms, splines, tuple(values["Neighbourhoods"]))


def neighbour_means(memberships: Array, values: Array) -> Array:
    """The (membership, column) B for which A @ values = M @ B, from the training subjects' rows."""
    precision = memberships.T @ memberships + np.eye(memberships.shape[1]) / FREE
    return np.linalg.solve(precision, memberships.T @ values)


def high_pass(memberships: Array, values: Array) -> Array:
    """x - Ax for the training subjects' (subject, column) values, after centring them."""
    centred = values - values.mean(axis=0)
    return centred - memberships @ neighbour_means(memberships, centred)
