"""From the names that users give to identifiers."""

from collections.abc import Sequence
from dataclasses import dataclass

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.identifiers import fingerprint, likelihood, network
from bids_ecgcn.models.identifiers.base import Enrolment, Trained
from bids_ecgcn.settings import GroupSettings

DEFAULT = ("likelihood", "fingerprint")
ON_GRAPHS = ("cgcn", "cgcn-random")
NETWORKS = (*ON_GRAPHS, "convrnn")


@dataclass(frozen=True)
class Method:
    name: str
    k: int | None = None  # Each region's neighbours, for a model that has a graph

    @property
    def is_network(self) -> bool:
        return self.name in NETWORKS

    def enrol(self, enrolment: Enrolment, settings: GroupSettings, device: str) -> Trained:
        if self.name == "likelihood":
            return likelihood.enrol(enrolment)
        if self.name == "fingerprint":
            return fingerprint.enrol(enrolment)
        return network.enrol(enrolment, self.k, self.name == "cgcn-random", settings, device)


def method_names(names: Sequence[str]) -> list[str]:
    """The distinct identifiers named, in order."""
    words = [word.lower() for name in names for word in name.replace(",", " ").split()]
    for word in words:
        if word not in DEFAULT + NETWORKS:
            raise InputError(
                f"{word!r} is not an identification model; with --analysis identify, --models "
                f"takes {', '.join(DEFAULT + NETWORKS)}."
            )
    return list(dict.fromkeys(words or DEFAULT))


def methods(names: Sequence[str], neighbours: Sequence[int], regions: int) -> list[Method]:
    """Those with a graph once for each k, which is at most the number of other regions."""
    sizes = list(dict.fromkeys(min(k, regions - 1) for k in neighbours))
    return [Method(name, k) for name in names for k in (sizes if name in ON_GRAPHS else [None])]
