"""From the names that users give to identifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.identifiers import fingerprint, likelihood, network
from bids_ecgcn.models.identifiers.base import Enrolment, Trained


@dataclass(frozen=True)
class Method:
    name: str
    learn: Callable[[Enrolment], Trained] | None = None  # None for a network
    margin_unit: str = "log-probability"
    least_frames: int = 1
    on_graph: bool = False
    random_graph: bool = False
    k: int | None = None  # Each region's neighbours, for a model that has a graph

    @property
    def is_network(self) -> bool:
        return self.learn is None

    def enrol(self, enrolment: Enrolment, training: network.Training) -> Trained:
        if self.learn:
            return self.learn(enrolment)
        return network.enrol(enrolment, self.name, self.k, self.random_graph, training)


LIKELIHOOD = Method("likelihood", likelihood.enrol, "log-likelihood per frame")
METHODS = {
    method.name: method
    for method in (
        LIKELIHOOD,
        Method("fingerprint", fingerprint.enrol, "correlation", least_frames=2),
        Method("cgcn", on_graph=True),
        Method("cgcn-random", on_graph=True, random_graph=True),
        Method("convrnn"),
    )
}
DEFAULT = ("likelihood", "fingerprint")
NETWORKS = tuple(name for name, method in METHODS.items() if method.is_network)


def method_names(names: Sequence[str]) -> list[str]:
    """The distinct identifiers named, in order."""
    words = [word.lower() for name in names for word in name.replace(",", " ").split()]
    for word in words:
        if word not in METHODS:
            raise InputError(
                f"{word!r} is not an identification model; with --analysis identify, --models "
                f"takes {', '.join(METHODS)}."
            )
    return list(dict.fromkeys(words or DEFAULT))


def methods(names: Sequence[str], neighbours: Sequence[int], regions: int) -> list[Method]:
    """Those with a graph once for each k, which is at most the number of other regions."""
    sizes = list(dict.fromkeys(min(k, regions - 1) for k in neighbours))
    named = [METHODS[name] for name in names]
    return [replace(each, k=k) for each in named for k in (sizes if each.on_graph else [None])]
