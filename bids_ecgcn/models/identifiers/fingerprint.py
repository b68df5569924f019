"""Connectome fingerprinting (Finn et al., 2015): the correlation between two FC matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers.base import Enrolment, Trained

BATCH_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Fingerprints:
    templates: Array  # (person, edge), centred and of unit length

    def clips(self, scan: Stretches, lengths: Sequence[int]) -> list[Array]:
        return [self._scores(scan, scan.tiled(frames), frames) for frames in lengths]

    def whole(self, scan: Stretches) -> Array:
        return self.templates @ _fingerprints(scan.values[None])[0]

    def _scores(self, scan: Stretches, clips: Array, frames: int) -> Array:
        scores = np.full((len(clips), len(self.templates)), np.nan, np.float32)
        if frames > 1:  # One frame has no correlations
            size = max(1, BATCH_VALUES // scan.values.shape[1] ** 2)
            for start in range(0, len(clips), size):
                values = scan.cut(clips[start : start + size], frames).swapaxes(0, 1)
                scores[start : start + size] = _fingerprints(values) @ self.templates.T
        return scores


def enrol(enrolment: Enrolment) -> Trained:
    values = enrolment.runs.values
    templates = [_fingerprints(values[None, rows])[0] for rows in enrolment.rows()]
    return Trained(Fingerprints(np.array(templates)))


def _fingerprints(clips: Array) -> Array:
    """(clip, frame, region) to (clip, edge) Pearson correlations, centred and of unit length."""
    unit = _unit(clips)
    return _unit(Edges(clips.shape[2], directed=False).vectorize(unit.swapaxes(1, 2) @ unit))


def _unit(values: Array) -> Array:
    """Along axis 1. What is constant becomes zero."""
    centred = values - values.mean(axis=1, keepdims=True)
    lengths = np.sqrt(np.einsum("ij...,ij...->i...", centred, centred))
    centred /= np.where(lengths > 0, lengths, 1)[:, None]
    return centred
