"""Settings of the classifiers."""

import re
from dataclasses import dataclass

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings.option import Settings, option


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Feature selection, the population graph (Eq. 2) and the GCN (Eqs. 3 to 5)."""

    lasso_alpha: float | str = option(
        "auto",
        "The penalty of LASSO selection; auto chooses it inside each training fold.",
        choices=("auto",),
        above=0,
    )
    inner_folds: int = option(5, "Folds for choices made inside a training fold.", at_least=2)
    sigma: float | str = option(
        "mean",
        "The kernel width of Eq. 2; mean is the mean distance between subjects.",
        choices=("mean",),
        above=0,
        paper=1.0,
    )
    distance: str = option(
        "euclidean", "The distance in Eq. 2.", choices=("euclidean", "correlation")
    )
    gamma: tuple[str, ...] = option(
        (),
        "Numbers closer than GAP are alike in Eq. 2. Default: age=2, else a quarter of an SD.",
        metavar="COL=GAP",
    )
    chebyshev_order: int = option(3, "The order K of Eq. 3.", at_least=0, at_most=10)
    hidden: int = option(32, "Units in the GCN's hidden layer.", at_least=1, at_most=1024)
    head: str = option("dense", "The GCN's output layer.", choices=("dense", "chebyshev"))
    dropout: float = option(0.3, "The GCN's dropout rate.", at_least=0, at_most=0.99)
    learning_rate: float = option(0.05, "The GCN's learning rate.", above=0, at_most=1)
    weight_decay: float = option(5e-4, "The L2 penalty on the GCN's first layer.", at_least=0)
    epochs: int = option(200, "The GCN's training epochs.", at_least=1, at_most=100_000)
    grid_search: bool = option(
        False, "Choose the GCN's order, dropout and learning rate inside each training fold."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in self.gamma:
            if not re.fullmatch(r".+=(?=.*[1-9])\d*\.?\d+", entry):
                raise InputError(f"--gamma takes COL=GAP, such as age=2, not {entry!r}.")

    @property
    def gaps(self) -> dict[str, float]:
        """The gamma of Eq. 2, by column name in lower case."""
        pairs = (entry.rpartition("=") for entry in self.gamma)
        return {"age": 2.0} | {name.strip().casefold(): float(gap) for name, _, gap in pairs}
