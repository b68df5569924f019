"""A denoising strategy: which confounds are removed."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

CONFOUNDS, RAW, GSR = ("basic", "24p", "36p", "acompcor"), "none", "+gsr"
NAMES = (*CONFOUNDS, *(name + GSR for name in CONFOUNDS), RAW)


class Strategy(NamedTuple):
    confounds: str = CONFOUNDS[0]
    gsr: bool = False

    @classmethod
    def named(cls, name: str, gsr: bool = False) -> Self:
        return cls(name.removesuffix(GSR), gsr or name.endswith(GSR))

    @classmethod
    def recorded(cls, settings: Mapping[str, Any]) -> Self | None:
        """That of a run's or a model's settings. Parcellated input has none."""
        if "denoise" not in settings:
            return None
        return cls(settings["denoise"], settings.get("gsr", False))

    @property
    def name(self) -> str:
        return self.confounds + (GSR if self.gsr else "")

    @property
    def raw(self) -> bool:
        return self.confounds == RAW
