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
