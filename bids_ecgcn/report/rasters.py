"""Arrays as small images, a pixel for each value. The page scales and labels them.

This takes milliseconds, where a plotting library takes a second for each subject.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from bids_ecgcn.core.data import Array
from bids_ecgcn.report.page import data_uri
from bids_ecgcn.report.palette import ramp

LEVELS = 31  # Odd, so that zero has a colour of its own
OUTLINE = (255, 70, 0)
BRIGHTEST = 0.9  # Of white, so that outlines show on any part of a slice


def heat_map(values: Array, limit: float, anchors: Sequence[str], missing: str, pixels: int) -> str:
    """A PNG of about `pixels` at most, coloured from -limit to limit."""
    values = pooled(values, pixels)
    steps = np.clip((values / limit + 1) / 2 * LEVELS, 0, LEVELS - 1)
    image = Image.fromarray(np.nan_to_num(steps, nan=LEVELS).astype(np.uint8))
    image.putpalette(
        ramp(anchors, np.linspace(0, 1, LEVELS)).tobytes() + bytes.fromhex(missing[1:])
    )
    return _encoded(image, "png")


def pooled(values: Array, pixels: int) -> Array:
    """Means of the known values in square blocks, where there are more values than pixels."""
    side = int(np.ceil(np.sqrt(values.size / pixels)))
    if side == 1:
        return values
    known = np.isfinite(values)
    sums = np.stack([np.where(known, values, 0), known])
    for axis, length in enumerate(values.shape, 1):
        starts = np.linspace(0, length, -(-length // side), endpoint=False).astype(int)
        sums = np.add.reduceat(sums, starts, axis)
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def grey_slice(values: Array, height: int) -> str:
    """A JPEG of a (across, up) slice of bytes, of `height` at most."""
    image = Image.fromarray((values.T[::-1] * BRIGHTEST).astype(np.uint8))
    image.thumbnail((2 * height, height))
    return _encoded(image, "jpeg", quality=80, optimize=True)


def outline(labels: Array, height: int) -> str:
    """A transparent PNG of the borders between the labels of a (across, up) slice."""
    upright = labels.T[::-1]
    size = round(height * upright.shape[1] / upright.shape[0]) or 1, height
    fine = np.array(
        Image.fromarray(upright.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
    )
    border = np.zeros(fine.shape, np.uint8)
    border[1:] |= fine[1:] != fine[:-1]
    border[:, 1:] |= fine[:, 1:] != fine[:, :-1]
    image = Image.fromarray(border)
    image.putpalette([*OUTLINE, *OUTLINE])
    return _encoded(image, "png", transparency=0)


def _encoded(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return data_uri(buffer.getvalue(), kind)
