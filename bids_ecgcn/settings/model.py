"""Settings of the classifiers."""

import re
from dataclasses import dataclass

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings.option import Settings, option


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Selection of connections, and the paper's graph convolutional network (GCN)."""

    lasso_alpha: float | str = option(
        "auto",
        "How strictly +lasso selects connections; larger values keep fewer. auto chooses it "
        "inside each training fold.",
        choices=("auto",),
        above=0,
    )
    inner_folds: int = option(5, "Folds for choices made inside a training fold.", at_least=2)
    sigma: float | str = option(
        "mean",
        "How far apart two people's connectivity may be for the graph to join them strongly. mean "
        "is the mean distance between people.",
        choices=("mean",),
        above=0,
        paper=1.0,
    )
    distance: str = option(
        "euclidean",
        "How the graph measures the distance between two people's connectivity.",
        choices=("euclidean", "correlation"),
    )
    gamma: tuple[str, ...] = option(
        (),
        "The graph counts two people as alike in the column COL if they are less than GAP apart. "
        "Default: age=2, else a quarter of an SD.",
        metavar="COL=GAP",
    )
    chebyshev_order: int = option(
        3, "How many steps along the graph the GCN looks.", at_least=0, at_most=10
    )
    hidden: int = option(32, "Units in the GCN's hidden layer.", at_least=1, at_most=1024)
    head: str = option(
        "dense",
        "Whether the GCN's output layer sees one person (dense) or their neighbours too.",
        choices=("dense", "chebyshev"),
    )
    dropout: float = option(0.3, "The GCN's dropout rate.", at_least=0, at_most=0.99)
    learning_rate: float = option(0.05, "The GCN's learning rate.", above=0, at_most=1)
    weight_decay: float = option(
        5e-4, "How strongly the weights of the GCN's first layer are shrunk.", at_least=0
    )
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
