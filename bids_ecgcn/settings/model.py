"""Settings of the models: the classifiers, the networks and the identifiers."""

import re
from dataclasses import dataclass

from bids_ecgcn.settings.option import BadSetting, Settings, option

MOST_EPOCHS = 100_000
DEMOGRAPHICS = ("age", "sex", "site", "mean_fd")  # The phenotypes that are known by name

# By default, the permutations of a network's linear path stand in for its own, which are slow.
LINEAR_PATHS = {"ecgcn-plus": "multiview+ridge"}

GCN_OPTIONS = ("hidden", "dropout", "learning_rate", "weight_decay", "grid_search")
GRAPH_OPTIONS = ("sigma", "distance", "gamma", "chebyshev_order", "head")
CLIP_OPTIONS = ("neighbours", "cgcn_layers", "clip_frames", "restart_frames", "blend_clips")
# The options that only some of `Model.parts` read
OF_PARTS = {
    "lasso": ("lasso_alpha",),
    "mlp": (*GCN_OPTIONS, "epochs"),
    "gcn": (*GCN_OPTIONS, *GRAPH_OPTIONS, "epochs"),
    "brainnetcnn": ("brainnetcnn_epochs",),
    "lstm-dg": ("lstm_epochs", "lstm_window", "lstm_class_weight"),
    "cgcn": (*CLIP_OPTIONS, "cgcn_epochs"),
}


def _usual_spelling(name: str) -> str:
    """`Site` is the phenotype `site`, and not a second one."""
    return name.lower() if name.lower() in DEMOGRAPHICS else name


@dataclass(frozen=True, kw_only=True)
class AdjustmentSettings(Settings):
    """What is removed from the connectivity, as fitted on training subjects."""

    harmonize: str | None = option(
        None,
        "Remove differences between the values of this column (a site, say) with ComBat.",
        aliases=("--harmonise",),
        metavar="COL",
    )
    covariates: tuple[str, ...] = option(
        (), "Regress these columns, such as age or mean_fd, out of the connectivity.", metavar="COL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "covariates", tuple(map(_usual_spelling, self.covariates)))
        if self.harmonize:
            object.__setattr__(self, "harmonize", _usual_spelling(self.harmonize))

    @property
    def adjusted_for(self) -> tuple[str, ...]:
        return (*self.covariates, *([self.harmonize] if self.harmonize else []))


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
    epochs: int = option(200, "The GCN's training epochs.", at_least=1, at_most=MOST_EPOCHS)
    grid_search: bool = option(
        False, "Choose the GCN's order, dropout and learning rate inside each training fold."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in self.gamma:
            if not re.fullmatch(r".+=(?=.*[1-9])\d*\.?\d+", entry):
                raise BadSetting(f"--gamma takes COL=GAP, such as age=2, not {entry!r}.")

    @property
    def gaps(self) -> dict[str, float]:
        """The gamma of Eq. 2, by column name in lower case."""
        pairs = (entry.rpartition("=") for entry in self.gamma)
        return {"age": 2.0} | {name.strip().casefold(): float(gap) for name, _, gap in pairs}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """BrainNetCNN, LSTM-DG and cGCN."""

    brainnetcnn_epochs: int = option(
        20, "BrainNetCNN's training epochs.", at_least=1, at_most=MOST_EPOCHS
    )
    lstm_epochs: int = option(30, "LSTM-DG's training epochs.", at_least=1, at_most=MOST_EPOCHS)
    lstm_window: int = option(30, "Volumes in each of LSTM-DG's windows.", at_least=1)
    lstm_class_weight: float = option(
        0.1, "The weight of LSTM-DG's discriminative loss; the generative one has 1.", above=0
    )
    neighbours: tuple[int, ...] = option(
        (10,),
        "The k of cGCN's region graph. Identification tries each; diagnosis takes the first.",
        at_least=1,
        at_most=256,
        aliases=("--k",),
        metavar="K",
    )
    cgcn_layers: str = option(
        "regional",
        "cGCN's layers: filters of each region's own, or the edge convolutions and LSTM of its "
        "paper, which are slower and less accurate.",
        choices=("regional", "paper"),
        paper="paper",
    )
    clip_frames: int = option(100, "Volumes in each of cGCN's training clips.", at_least=1)
    restart_frames: int = option(
        5, "cGCN's recurrence starts afresh after this many frames; 0 is never.", at_least=0
    )
    blend_clips: int = option(
        4,
        "cGCN trains on random sums of this many clips of a run; 1 is off.",
        at_least=1,
        at_most=64,
    )
    cgcn_epochs: int = option(
        10, "cGCN's training epochs as a diagnostic classifier.", at_least=1, at_most=MOST_EPOCHS
    )


@dataclass(frozen=True, kw_only=True)
class IdentifySettings(Settings):
    """How people are identified from clips."""

    frames: tuple[int, ...] = option(
        (), "Clip lengths to test. Default: from 1 to the run's length.", at_least=1, below=10**9
    )
    train_session: str | None = option(
        None, "The session that people are learnt from. Default: each one's first.", metavar="LABEL"
    )
    identify_epochs: int = option(
        100,
        "The most epochs of an identification network. It stops once its held-back loss is flat.",
        at_least=1,
        at_most=MOST_EPOCHS,
    )
