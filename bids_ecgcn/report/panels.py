"""The panels of one run on a subject's page: small images and SVG paths.

The page scales and labels them. That takes milliseconds, where a plotting library takes a second
for each subject. Places are in percent of a panel's height or width.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array
from bids_ecgcn.report.page import Column, Table, data_uri, table
from bids_ecgcn.report.style import (
    DIVERGING,
    GREYS,
    RULE,
    Layout,
    NetworkBand,
    ramp,
    round_ticks,
    spread,
)

LEVELS = 31  # Odd, so that zero has a colour of its own
OUTLINE = (255, 70, 0)
BRIGHTEST = 0.9  # Of white, so that outlines show on any part of a slice
CARPET_LIMIT = 2.5  # Standard deviations
DROPPED = "#f3c9ae"
ABSENT = "#b8c0c8"
MAX_LABELS = 18
MAX_POINTS = 800
MAX_DISPLACEMENT = 5.0  # mm; a taller axis would flatten all the rest
WELL_COVERED = 0.9
# Each view's voxel axes across and up, and the sides at its left and right.
VIEWS = {"sagittal": (1, 2, "PA"), "coronal": (0, 2, "LR"), "axial": (0, 1, "LR")}

Label = tuple[str, str, float]  # Its text, its colour or none, and its place


@dataclass(frozen=True)
class RegionAxis:
    labels: list[Label]
    bands: list[NetworkBand]


@dataclass(frozen=True)
class BrainSlice:
    view: str
    sides: str  # The letters at its left and right
    aspect: float
    mean: str  # An image, as a data URI
    outline: str  # Another, to lay over it


@dataclass(frozen=True)
class CoveragePanel:
    bars: list[tuple[str, str]]  # The colour and the path of each network
    regions: int
    median: float
    well: float  # The coverage under which a region is listed
    worst: Table


@dataclass(frozen=True)
class Timeline:
    volumes: int
    dummies: int
    dropped: list[tuple[int, int]]  # The start and length of each stretch after the dummies
    ticks: list[tuple[str, float]]
    unit: str


@dataclass(frozen=True)
class MotionPanel:
    path: str
    ticks: list[Label]
    threshold: float | None  # Its place, if it is on the axis
    peak: float
    clipped: bool  # Whether the peak is above the axis


@dataclass(frozen=True)
class DvarsPanel:
    before: str  # A path
    after: str
    ticks: list[Label]


@dataclass(frozen=True)
class MatrixPanel:
    image: str
    limit: float  # Of the colour scale
    scale: str  # Its colours, for a CSS gradient
    density: float  # The share of the known values that are not zero
    pooled: bool  # Whether neighbouring cells were averaged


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


def region_axis(layout: Layout) -> RegionAxis:
    """The networks' names beside their stretch or, without networks, some row numbers."""
    total = len(layout.regions)
    bands = layout.bands
    if 0 < len(bands) <= MAX_LABELS:
        middles = np.array([band.start + band.size / 2 for band in bands]) * 100 / total
        places = spread(middles, 96 / MAX_LABELS, 2, 98)
        labels = [(b.name, b.colour, place) for b, place in zip(bands, places, strict=True)]
    else:
        rows = sorted({max(int(tick), 1) for tick in round_ticks(total, 5)})
        labels = [(f"region {row}", "", (row - 0.5) * 100 / total) for row in rows]
    return RegionAxis(labels=labels, bands=bands)


def slices(arrays: Mapping[str, Array], pixels: int) -> list[BrainSlice]:
    """The mean image with the atlas's borders, at its true proportions."""
    height = int(np.clip(np.sqrt(pixels), 120, 250))
    shown = []
    for view, (across, up, sides) in VIEWS.items():
        pairs = zip(arrays.get(f"{view}_mean", ()), arrays.get(f"{view}_labels", ()), strict=True)
        for mean, labels in pairs:
            extent = arrays["voxel_size"][[across, up]] * mean.shape
            shown.append(
                BrainSlice(
                    view=view,
                    sides=sides,
                    aspect=extent[0] / extent[1],
                    mean=grey_slice(mean, 2 * height // 3),
                    outline=outline(labels, height),
                )
            )
    return shown


def thumbnail(arrays: Mapping[str, Array], height: int) -> str | None:
    """One small JPEG with a slice of each view, under the outer edge of the atlas."""
    tiles = []
    for view, (across, up, _) in VIEWS.items():
        if f"{view}_mean" not in arrays:
            return None
        middle = (len(arrays[f"{view}_mean"]) - 1) // 2
        mean = arrays[f"{view}_mean"][middle]
        extent = arrays["voxel_size"][[across, up]] * mean.shape
        size = max(round(height * extent[0] / extent[1]), 1), height
        grey = Image.fromarray((mean.T[::-1] * BRIGHTEST).astype(np.uint8)).resize(size)
        labelled = Image.fromarray(arrays[f"{view}_labels"][middle].T[::-1] >= 0)
        inside = labelled.convert("L").resize(size).point(lambda level: 255 * (level > 127))
        tile = grey.convert("RGB")
        tile.paste(OUTLINE, mask=inside.filter(ImageFilter.FIND_EDGES))
        tiles.append(np.asarray(tile))
    return _encoded(Image.fromarray(np.hstack(tiles)), "jpeg", quality=70, optimize=True)


def coverage(shares: Array, layout: Layout, missing: list[str]) -> CoveragePanel:
    """A step for each region, and a table of the worst."""
    regions = layout.regions.assign(share=shares[layout.order])
    steps = [f"V{100 - 100 * share:.0f}h1" for share in regions["share"]]
    bars = [
        (colour, f"M{start} 100{''.join(steps[start : start + size])}V100z")
        for _, colour, start, size in layout.bands or [NetworkBand("", RULE, 0, len(steps))]
    ]
    regions["used"] = ~regions["name"].isin(missing)
    worst = regions[(regions["share"] < WELL_COVERED) | ~regions["used"]].sort_values("share")
    columns = [
        Column("name", "Region"),
        # Rounded down, so that a region just under a limit does not seem to reach it
        Column("share", "Coverage", lambda share: formats.percent(round(1e4 * share) // 100 / 100)),
        Column("used", "Used"),
    ]
    return CoveragePanel(
        bars=bars,
        regions=len(shares),
        median=float(np.median(shares)),
        well=WELL_COVERED,
        worst=table(worst, columns, 40),
    )


def timeline(kept: Array, dummies: int, seconds: float | None) -> Timeline:
    """The time axis, with the volumes that were dropped."""
    dropped = ~kept & (np.arange(len(kept)) >= dummies)
    edges = np.flatnonzero(np.diff(dropped, prepend=False, append=False)).reshape(-1, 2)
    end = max(len(kept), 1) * (seconds or 1)
    return Timeline(
        volumes=len(kept),
        dummies=dummies,
        dropped=[(start, stop - start) for start, stop in edges.tolist()],
        ticks=[(f"{tick:g}", 100 * tick / end) for tick in round_ticks(end)],
        unit="Time (s)" if seconds else "Volume",
    )


def motion(displacement: Array, threshold: float) -> MotionPanel | None:
    """Framewise displacement as a path."""
    known = np.isfinite(displacement)
    if not known.any():
        return None
    peak = float(displacement[known].max())
    top = np.ceil(min(max(peak, 1.2 * threshold, 0.2), MAX_DISPLACEMENT) * 5) / 5
    return MotionPanel(
        path=_path(displacement, top),
        ticks=[(f"{tick:g} mm", "", 100 - 100 * tick / top) for tick in round_ticks(top, 3)],
        threshold=100 - 100 * threshold / top if 0 < threshold <= top else None,
        peak=peak,
        clipped=peak > top,
    )


def dvars(before: Array, after: Array) -> DvarsPanel | None:
    """Both on one axis, in the image's units."""
    both = np.concatenate([before, after])
    top = float(both[np.isfinite(both)].max(initial=0))
    if not top:
        return None
    return DvarsPanel(
        before=_path(before, top),
        after=_path(after, top),
        ticks=[(f"{tick:g}", "", 100 - 100 * tick / top) for tick in round_ticks(top, 3)],
    )


def _path(values: Array, top: float) -> str:
    """A long run shows the peak of every few volumes."""
    step = math.ceil(len(values) / MAX_POINTS)
    starts = np.arange(0, len(values), step)
    heights = 100 - 100 * np.clip(np.fmax.reduceat(values, starts) / top, 0, 1)
    drawn = np.isfinite(heights)
    pens = np.where(np.append(False, drawn[:-1]), "L", "M")
    points = zip(pens[drawn], starts[drawn] + step / 2, heights[drawn], strict=True)
    return "".join(f"{pen}{x:g} {y:.1f}" for pen, x, y in points)


def carpet(series: Array, kept: Array, layout: Layout | None, pixels: int) -> str:
    """(volume, region) values, each region in standard deviations of its kept volumes."""
    values = np.where(np.isfinite(series), series, np.nan).astype(float)
    if layout:
        values = values[:, layout.order]
    reference = np.ma.masked_invalid(values[kept] if kept.any() else values)
    centre = reference.mean(axis=0).filled(np.nan)
    scale = reference.std(axis=0).filled(np.nan)
    scores = (values - centre) / np.where(scale > 0, scale, np.nan)
    return heat_map(scores.T, CARPET_LIMIT, GREYS, DROPPED, pixels)


def matrix(values: Array, layout: Layout, limit: float | None, pixels: int) -> MatrixPanel:
    """A (source, target) matrix. Without a `limit`, the scale suits all but its largest values."""
    cells = values[np.ix_(layout.order, layout.order)]
    np.fill_diagonal(cells, np.nan)
    known = cells[np.isfinite(cells)]
    density = int(np.count_nonzero(known)) / max(len(known), 1)
    cells = pooled(cells, pixels)
    if limit is None:
        sizes = np.abs(cells[np.isfinite(cells) & (cells != 0)])
        limit = float(f"{np.percentile(sizes, 98):.1g}") if len(sizes) else 1.0
    return MatrixPanel(
        image=heat_map(cells, limit, DIVERGING, ABSENT, cells.size),
        limit=limit,
        scale=",".join(DIVERGING),
        density=density,
        pooled=len(cells) < len(values),
    )
