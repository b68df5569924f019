"""How often `orientation` points the right way, on simulated networks whose edges are known."""

import numpy as np

from benchmarks.timing import SHARED
from bids_ecgcn import GroupSparseEC, group_orientation, orientation, sparse_sem


def score(path):
    pack = np.load(path)
    series, edges = pack["series"].astype(float), pack["edges"] != 0
    one_way = edges & ~edges.T
    alone = np.mean([orientation(each)[one_way] > 0 for each in series])
    weights = np.abs([sparse_sem(each)[0] for each in series])
    larger = np.mean(np.sign(weights - weights.mT)[:, one_way] + 1) / 2
    found = group_orientation(series, GroupSparseEC().fit(series).support_)
    arrows = found.sources[found.oriented], found.targets[found.oriented]
    apart = ~(edges | edges.T)
    upstream = np.linalg.matrix_power(edges + np.eye(len(edges)), len(edges)) > 0
    print(
        f"{path.stem}: {len(series)} subjects. Per subject {alone:.0%}; by the larger SEM weight "
        f"{larger:.0%}. Group: {one_way[arrows].sum()} of {one_way.sum()} one-way edges, "
        f"{one_way.T[arrows].sum()} reversed, {(apart & upstream)[arrows].sum()} arrows along "
        f"an indirect path, {(apart & ~upstream)[arrows].sum()} along none."
    )


if __name__ == "__main__":
    for each in sorted(SHARED.glob("data/known-networks/*.npz")):
        score(each)
