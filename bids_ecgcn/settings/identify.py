"""Settings of `group --analysis identify`."""

from dataclasses import dataclass

from bids_ecgcn.settings.option import Settings, option


@dataclass(frozen=True, kw_only=True)
class IdentifySettings(Settings):
    """How people are identified from clips."""

    frames: tuple[int, ...] = option(
        (), "Clip lengths to test. Default: from 1 to the run's length.", at_least=1
    )
