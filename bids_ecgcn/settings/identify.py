"""Settings of `group --analysis identify`."""

from dataclasses import dataclass

from bids_ecgcn.settings.networks import MOST_EPOCHS
from bids_ecgcn.settings.option import Settings, option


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
