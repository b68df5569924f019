"""Effective connectivity and population-graph classification of resting-state fMRI.

Public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_HOMES = {
    "AnalysisWarning": "api.messages",
    "GroupSettings": "settings",
    "GroupSparseEC": "api.connectivity",
    "Identifier": "api.identifier",
    "InputError": "core.errors",
    "ParticipantSettings": "settings",
    "Connectivity": "api.connectivity",
    "ConnectomeClassifier": "api.estimators",
    "ConnectomeRegressor": "api.estimators",
    "cross_validate": "api.cross_validation",
    "granger": "connectivity.directed",
    "group_orientation": "evaluation.direction",
    "load_model": "api.estimators",
    "load_results": "api.results",
    "load_study": "api.study",
    "orientation": "connectivity.directed",
    "partial": "connectivity.correlation",
    "pearson": "connectivity.correlation",
    "run_group": "api.functions",
    "run_participant": "api.functions",
    "sparse_sem": "api.functions",
    "verdict": "api.judging",
}
__all__ = sorted([*_HOMES, "plotting"])


def __getattr__(name: str) -> Any:
    if name == "plotting":
        return import_module(f"{__name__}.plotting")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
