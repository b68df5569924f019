"""Settings of the networks that train on minibatches."""

from dataclasses import dataclass

from bids_ecgcn.settings.option import Settings, option

MOST_EPOCHS = 100_000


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
