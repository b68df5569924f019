"""A brain-shaped phantom, and its atlas of six networks."""

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array

# Region centres in the right hemisphere (mm), near where the real networks lie
CENTRES = {
    "Visual": {"Pole": (18, -95, 0), "Lateral": (45, -72, -5)},
    "Motor": {"Dorsal": (22, -25, 68), "Ventral": (58, -12, 28)},
    "Attention": {"Parietal": (26, -62, 56), "Frontal": (32, 4, 58)},
    "Limbic": {"Temporal": (45, 0, -22), "Orbital": (20, 42, -14)},
    "Control": {"Parietal": (52, -48, 40), "Frontal": (46, 32, 22)},
    "Default": {"Temporal": (62, -35, -6), "Frontal": (12, 54, 28)},
}
MIDDLE, RADII = np.array([0, -18, 8]), np.array([68, 86, 66])
CORNER, EXTENT = np.array([-76, -112, -48]), np.array([152, 188, 132])


def phantom(voxel: float) -> tuple[Array, Array, pd.DataFrame]:
    """Labels on a grid of `voxel` mm, the grid's affine, and the region table."""
    affine = np.diag([voxel, voxel, voxel, 1.0])
    affine[:3, 3] = CORNER
    points = (
        np.moveaxis(np.indices(tuple((EXTENT // voxel + 1).astype(int))), 0, -1) * voxel + CORNER
    )
    x, y, z = np.moveaxis((points - MIDDLE) / RADII, -1, 0)
    # An egg: narrower at the front, and flatter below.
    depth = np.sqrt((x / (1 - 0.12 * y)) ** 2 + y**2 + np.where(z < 0, 1.4 * z, z) ** 2)
    cortex = (depth > 0.65) & (depth <= 1)

    rows: list[tuple[int, str, str, str]] = []
    centres = []
    for side, sign in (("L", -1), ("R", 1)):
        for network, parts in CENTRES.items():
            for part, (across, forward, up) in parts.items():
                rows.append((len(rows) + 1, f"{side}H_{network}_{part}", network, side))
                centres.append((sign * across, forward, up))
    labels = np.zeros(cortex.shape, np.int16)
    labels[cortex] = np.linalg.norm(points[cortex][:, None] - centres, axis=-1).argmin(axis=1) + 1
    return labels, affine, pd.DataFrame(rows, columns=["index", "name", "network", "hemisphere"])
