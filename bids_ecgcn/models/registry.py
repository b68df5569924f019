"""From the names that users give to classifiers."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.base import Classifier
from bids_ecgcn.models.brainnetcnn import BrainNetCNN
from bids_ecgcn.models.cgcn import CGCN
from bids_ecgcn.models.demographics import Demographics
from bids_ecgcn.models.gcn import GCN
from bids_ecgcn.models.identifiers import registry as identifiers
from bids_ecgcn.models.inputs import MEASURES
from bids_ecgcn.models.linear import Linear
from bids_ecgcn.models.lstm_dg import LstmDG
from bids_ecgcn.models.plus.training import Plus

CLASSIFIERS: dict[str, Callable[[str, bool], Classifier]] = {
    "gcn": GCN,
    "svm": partial(Linear, svm=True),
    "ridge": Linear,
    "mlp": partial(GCN, graph=False),
    "brainnetcnn": BrainNetCNN,
}
NAMED: dict[str, Classifier] = {
    "ecgcn-plus": Plus(),
    "ecgcn-plus-nograph": Plus(graph=False),
    "ecgcn-plus-noec": Plus(ec=False),
    "ecgcn": GCN("ec", lasso=True),
    "demographics": Demographics(),
    "lstm-dg": LstmDG(),
    "cgcn": CGCN(),
}
DEFAULT = ("ecgcn-plus", "ecgcn", "tangent+ridge", "demographics")
# The 16 distinct models of Tables 2 and 4.
PAPER = (
    "ecgcn",
    *(
        name
        for measure in ("ec", "pearson", "granger")
        for rest in ("lasso+gcn", "gcn", "lasso+svm", "svm", "brainnetcnn")
        if (name := f"{measure}+{rest}") != "ec+lasso+gcn"
    ),
    "lstm-dg",
)


def classifier(name: str) -> Classifier:
    """The model called `FEATURES[+lasso]+CLASSIFIER`, or one of those that stand alone."""
    known = NAMED | {
        f"{measure}{'+lasso' * lasso}+{kind}": build(measure, lasso)
        for measure in MEASURES
        for lasso in (False, True)
        for kind, build in CLASSIFIERS.items()
    }
    if name not in known:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
        if name in (*identifiers.DEFAULT, *identifiers.NETWORKS):
            guess = " It needs --analysis identify."
        raise InputError(
            f"Unknown model {name!r}.{guess} A model is FEATURES[+lasso]+CLASSIFIER, with features "
            f"{', '.join(MEASURES)} and classifiers {', '.join(CLASSIFIERS)}; or one of "
            f"{', '.join(NAMED)}, paper."
        )
    return known[name]


def classifiers(names: Sequence[str]) -> dict[str, Classifier]:
    """The distinct models named, in order; `paper` stands for all of the paper's."""
    words = [word.lower() for name in names or DEFAULT for word in name.replace(",", " ").split()]
    models: dict[str, Classifier] = {}
    for name in (
        each for word in words or DEFAULT for each in (PAPER if word == "paper" else [word])
    ):
        if (model := classifier(name)) not in models.values():
            models[name] = model
    return models


def needs_adjacency(name: str) -> bool:
    """Whether a model pairs neighbouring volumes."""
    return name.startswith("granger") or name in ("lstm-dg", "cgcn")
