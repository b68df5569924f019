"""Volumes of counts on the inflated cortex of fsaverage5, which comes with nilearn.

The four views of each map are rendered once, into one picture. nilearn's `plot_surf` draws every
triangle again for each file that is saved, and takes many times as long as the rest of the page.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, offset_copy

from bids_ecgcn.core.data import Array
from bids_ecgcn.inputs.atlases import mni
from bids_ecgcn.report.figures.drawing import PAGE, canvas, nilearn_file
from bids_ecgcn.report.style import MUTED

WARM = ("#fed976", "#fd8d3c", "#e31a1c", "#800026")
COOL = ("#9ed9f0", "#41a0d6", "#2166ac", "#081d58")
# Between the white surface (0) and the pial one (1). The first that has a value gives the vertex's.
DEPTHS = (0.5, 0.25, 0.75, 0, 1)
# The hemisphere, and the side from which it is seen: -1 is the left.
VIEWS = (("left", -1), ("left", 1), ("right", -1), ("right", 1))
CELL = (500, 350)  # The pixels of one view
HEADING = 70  # Those above each row, for its title


@dataclass(frozen=True, eq=False)
class Hemisphere:
    inflated: Array  # (vertex, 3), in mm
    white: Array
    pial: Array
    faces: Array  # (face, 3)
    in_sulcus: Array  # (vertex,)

    def sample(self, rows: Array) -> Array:
        """Each vertex's value in a volume on the grid of `mni`, which has -1 for none."""
        found = np.full(len(self.white), -1)
        for depth in DEPTHS:
            points = self.white + depth * (self.pial - self.white)
            voxels = np.rint((points - mni.AFFINE[:3, 3]) / mni.AFFINE.diagonal()[:3]).astype(int)
            found = np.where(found < 0, rows[tuple(voxels.T)], found)
        return found

    @property
    def normals(self) -> Array:
        """(vertex, 3): of the inflated surface, pointing outwards."""
        corners = self.inflated[self.faces]
        of_faces = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        summed = np.zeros_like(self.inflated)
        np.add.at(summed, self.faces, of_faces[:, None])
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)


@cache
def hemisphere(side: str) -> Hemisphere:
    import nibabel as nb  # Slow to import

    def read(name: str) -> Any:
        image: Any = nb.load(nilearn_file(f"datasets/data/fsaverage5/{name}_{side}.gii.gz"))
        return image.agg_data()

    inflated, faces = read("infl")
    return Hemisphere(inflated, read("white")[0], read("pial")[0], faces, read("curv") > 0)


def cortex(rows: Array, maps: Mapping[str, Array], warm: list[bool], ax: Axes | None) -> Figure:
    """A row of views for each of `maps`: a title, and a count for each region. Zero stays grey.

    `rows` has each voxel's region, or -1. `warm` says for each map which colours it takes.
    """
    figure, axes = canvas(PAGE, 0.25 + 1.36 * len(maps), ax)
    width = len(VIEWS) * CELL[0]
    step = CELL[1] + HEADING
    font = np.clip(2 * axes.bbox.width / figure.dpi, 5.5, 8)  # A panel may be narrow.
    renderer = RendererAgg(width, step * len(maps), 72)
    by_vertex = {side: hemisphere(side).sample(rows) for side in ("left", "right")}
    most = max(2, *(counts.max() for counts in maps.values()))  # One scale for both signs
    for row, (title, counts) in enumerate(maps.items()):
        shades = LinearSegmentedColormap.from_list("counts", WARM if warm[row] else COOL)
        scale = ScalarMappable(Normalize(1, most), shades)
        bottom = step * (len(maps) - 1 - row)
        for column, (side, eye) in enumerate(VIEWS):
            values = np.append(counts, 0)[by_vertex[side]]
            middle = ((column + 0.5) * CELL[0], bottom + CELL[1] / 2)
            _render(renderer, hemisphere(side), values, scale, eye, middle)
        axes.text(0, bottom + CELL[1] + 4, title, va="bottom", size=font)
        place = (1.01 * width, bottom + 0.1 * CELL[1], 0.012 * width, 0.8 * CELL[1])
        bar_axes = axes.inset_axes(place, transform=axes.transData)
        ticks = MaxNLocator(4, integer=True)
        bar = figure.colorbar(scale, bar_axes, ticks=ticks)
        bar_axes.tick_params(labelsize=font)
        bar.outline.set_visible(False)
    picture = np.asarray(renderer.buffer_rgba())
    on_white = np.where(picture[..., 3:] > 0, picture[..., :3], np.uint8(255))
    axes.imshow(on_white, extent=(0, width, 0, len(picture)), interpolation="none")
    for x, name in ((0.25, "Left"), (0.75, "Right")):
        axes.text(x * width, 0, name, color=MUTED, ha="center", va="center")
    beside = offset_copy(axes.transAxes, figure, x=0.3)
    axes.text(1.02, 0.45, "Connections", rotation=90, va="center", size=font, transform=beside)
    axes.set_axis_off()
    return figure


def _render(
    renderer: RendererAgg,
    surface: Hemisphere,
    values: Array,
    scale: ScalarMappable,
    eye: int,
    middle: tuple[float, float],
) -> None:
    """Draw the faces that look towards the eye, the furthest first, lit from there."""
    grey = np.where(surface.in_sulcus, 0.78, 0.92)[:, None]
    colours = np.where(values[:, None] > 0, scale.to_rgba(values)[:, :3], grey)
    facing = eye * surface.normals[:, 0]
    colours = colours * (0.62 + 0.38 * facing.clip(0))[:, None]
    colours = np.column_stack([colours, np.ones(len(colours))])
    faces = surface.faces[facing[surface.faces].max(axis=1) > 0]
    faces = faces[np.argsort(eye * surface.inflated[faces, 0].mean(axis=1), kind="stable")]
    flat = surface.inflated[:, 1:] * [eye, 1]
    flat = flat - (flat.max(axis=0) + flat.min(axis=0)) / 2
    zoom = 0.96 * np.min(CELL / np.ptp(flat, axis=0))
    place = Affine2D().scale(zoom).translate(*middle)
    renderer.draw_gouraud_triangles(renderer.new_gc(), flat[faces], colours[faces], place)
