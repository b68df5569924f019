"""Keep finished work, so that a run that is killed goes on from there."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, fields, replace

import numpy as np

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.resumable import Store
from bids_ecgcn.models.base import Explanation, Fit, Split
from bids_ecgcn.parallel.compute import SECONDS_BETWEEN_LINES

ROUND_SECONDS = 60  # About the most work that a kill loses, unless one fold takes longer
_ARRAYS = [field.name for field in fields(Explanation) if field.name != "edges"]
log = logging.getLogger(__name__)


def fit_in_rounds(
    fit: Callable[[Sequence[Split]], list[Fit]],
    splits: Sequence[Split],
    store: Store,
    name: str,
    workers: int,
) -> list[Fit]:
    """`fit(splits)`, saved as it goes. No split depends on another, so rounds change no result."""
    saved = {n: store.load(f"{name}_fold-{n}") for n in range(len(splits))}
    fits = {n: _unpacked(arrays) for n, arrays in saved.items() if arrays}
    waiting, size = [n for n in saved if n not in fits], workers
    while waiting:
        current, waiting = waiting[:size], waiting[size:]
        start = time.monotonic()
        for n, result in zip(current, fit([splits[n] for n in current]), strict=True):
            fits[n] = replace(result, graph=None) if n else result
            store.save(f"{name}_fold-{n}", _packed(fits[n]))
        pace = (time.monotonic() - start + 1e-3) / len(current)
        if waiting and pace * len(current) > SECONDS_BETWEEN_LINES:
            left = pace * len(waiting) / 60
            log.info("%s: %d of %d folds, about %.0f min left", name, len(fits), len(splits), left)
        size = workers * max(1, int(ROUND_SECONDS / pace / workers))
    return [fits[n] for n in range(len(splits))]


def _packed(fit: Fit) -> dict[str, Array]:
    arrays = {"scores": fit.scores, "losses": fit.losses, "graph": fit.graph}
    rest = {
        "chosen": dict(fit.chosen),
        "notes": fit.notes,
        "train_seconds": fit.train_seconds,
        "test_seconds": fit.test_seconds,
        "edges": astuple(fit.explanation.edges) if fit.explanation else None,
    }
    if fit.explanation:
        arrays |= {name: getattr(fit.explanation, name) for name in _ARRAYS}
    text = json.dumps(rest, default=lambda value: value.item())
    arrays["rest"] = np.frombuffer(text.encode(), np.uint8)
    return {name: values for name, values in arrays.items() if values is not None}


def _unpacked(arrays: Mapping[str, Array]) -> Fit:
    rest = json.loads(arrays["rest"].tobytes())
    if edges := rest.pop("edges"):
        parts = {name: arrays[name] for name in _ARRAYS if name in arrays}
        rest["explanation"] = Explanation(Edges(*edges), **parts)
    rest["notes"] = tuple(rest["notes"])
    return Fit(arrays["scores"], losses=arrays.get("losses"), graph=arrays.get("graph"), **rest)
