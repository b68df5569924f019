"""Effective connectivity and population-graph classification of resting-state fMRI.

Public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "GroupSettings": "settings",
    "GroupSparseEC": "connectivity.estimators",
    "Identifier": "analysis.identifier",
    "InputError": "errors",
    "ParticipantSettings": "settings",
    "Connectivity": "connectivity.estimators",
    "ConnectomeClassifier": "workflows.arrays",
    "cross_validate": "workflows.arrays",
    "granger": "connectivity.granger",
    "group_orientation": "analysis.direction",
    "orientation": "connectivity.orientation",
    "partial": "connectivity.correlation",
    "pearson": "connectivity.correlation",
    "run_group": "workflows.group",
    "run_participant": "workflows.participant",
    "sparse_sem": "connectivity.group_sem",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
