"""Settings of the participant level."""

from dataclasses import dataclass

from bids_ecgcn.settings.common import CommonSettings
from bids_ecgcn.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ParticipantSettings(CommonSettings):
    """How runs are parcellated, denoised and judged."""

    atlas: str = option(
        "Yeo114",
        "Yeo114, Yeo17, Schaefer100 to Schaefer1000, or a label image with a .tsv beside it.",
        metavar="NAME|PATH",
    )
