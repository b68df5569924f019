"""From the names that users give to models."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Number, Target
from bids_ecgcn.models import identifiers
from bids_ecgcn.models.base import Model
from bids_ecgcn.models.baselines import Cpm, Demographics
from bids_ecgcn.models.brainnetcnn import BrainNetCNN
from bids_ecgcn.models.gcn import GCN, Mlp
from bids_ecgcn.models.linear import Ridge, Svm
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.models.windowed import CGCN, LstmDG

# Each takes a measure's name, and whether to select features first.
CLASSIFIERS: dict[str, Callable[[str | None, bool], Model]] = {
    "gcn": GCN,
    "svm": Svm,
    "ridge": Ridge,
    "mlp": Mlp,
    "brainnetcnn": BrainNetCNN,
}
NAMED: dict[str, Model] = {
    "ecgcn-plus": Plus(),
    "multiview+ridge": Plus(hidden=False),
    "ecgcn-plus-nograph": Plus(graph=False),
    "ecgcn-plus-noec": Plus(ec=False),
    "ecgcn": GCN("ec", lasso=True),
    "demographics": Demographics(),
    "cpm": Cpm(),
    "features+ridge": Ridge(None),
    "lstm-dg": LstmDG(),
    "cgcn": CGCN(),
}
DEFAULT = ("ecgcn-plus", "multiview+ridge", "ecgcn", "tangent+ridge", "demographics")
# The linear path without each of its parts, to measure what that part adds
ABLATIONS = {
    "population graph": Plus(hidden=False, graph=False),
    "effective connectivity": Plus(hidden=False, ec=False),
}
# With --borrow, these run beside the primary model.
STUDY_ALONE = "study-alone"
BORROWED_ALONE = "borrowed-alone"
LINEAR_BASELINE = Ridge("tangent")
FEATURES_ALONE = Ridge(None)
# The 16 distinct models of Tables 2 and 4.
PAPER = (
    "ecgcn",
    *(
        f"{measure}+{rest}"
        for measure in ("ec", "pearson", "granger")
        for rest in ("lasso+gcn", "gcn", "lasso+svm", "svm", "brainnetcnn")
        if (measure, rest) != ("ec", "lasso+gcn")  # That is ecgcn
    ),
    "lstm-dg",
)


def model_named(name: str) -> Model:
    """The model called `MEASURE[+lasso]+CLASSIFIER`, or one of those that stand alone."""
    measures = [key for key, measure in MEASURES.items() if measure.modelled]
    known = NAMED | {
        f"{measure}{selection}+{kind}": build(measure, lasso)
        for measure in measures
        for selection, lasso in (("", False), ("+lasso", True))
        for kind, build in CLASSIFIERS.items()
    }
    if name not in known:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
        if name in (*identifiers.DEFAULT, *identifiers.NETWORKS):
            guess = " It needs --analysis identify."
        raise InputError(
            f"Unknown model {name!r}.{guess} A model is MEASURE[+lasso]+CLASSIFIER, with measures "
            f"{', '.join(measures)} and classifiers {', '.join(CLASSIFIERS)}; or one of "
            f"{', '.join(NAMED)}, paper."
        )
    return known[name]


def models_named(names: Sequence[str]) -> dict[str, Model]:
    """The distinct models named, in order; `paper` stands for all of the paper's."""
    words = [word.lower() for name in names for word in name.replace(",", " ").split()]
    models: dict[str, Model] = {}
    for word in words:
        for name in PAPER if word == "paper" else [word]:
            if model_named(name) not in models.values():
                models[name] = model_named(name)
    return models


def default_models(target: Target) -> dict[str, Model]:
    return models_named([*DEFAULT, "cpm"] if isinstance(target, Number) else DEFAULT)


def check_model(name: str, model: Model, target: Target, gaps_known: bool) -> None:
    """Refuse a model that cannot learn this target from these series."""
    if not isinstance(target, model.targets):
        raise InputError(
            f"{name} cannot predict {target.kind}, only "
            f"{' or '.join(each.kind for each in model.targets)}. ecgcn-plus, ecgcn and models "
            "that end in +ridge, +gcn or +mlp can; choose other --models."
        )
    if model.lagged and not gaps_known:
        raise InputError(
            f"{name} needs to know which volumes are neighbours, but the input series had "
            "censored volumes removed without a record of which. Choose other --models."
        )
