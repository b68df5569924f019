"""Group EC beside skglm's GroupLasso, target by target, to the same duality gap.

Both get one try, in CPU time on one core. skglm is timed on a sample of targets and scaled up. Its
compilation, the building of its design and the search for the loosest tolerance that reaches the
gap are not counted.
"""

import sys
from functools import partial

import numpy as np
from scipy.sparse import block_diag
from skglm import GroupLasso
from threadpoolctl import threadpool_limits

from benchmarks.timing import cpu_clock, real_cohort, report, timed
from bids_ecgcn import GroupSparseEC

GAP = 1e-5


def peer(series, target, penalty):
    """Seconds, and (subject, source) weights."""
    subjects, sources = len(series), series[0].shape[1] - 1
    scaled = [each / np.sqrt(len(each)) for each in series]
    design = block_diag([np.delete(each, target, axis=1) for each in scaled], format="csc")
    design = design[:, np.arange(subjects * sources).reshape(subjects, -1).T.ravel()]
    y = np.concat([each[:, target] for each in scaled])
    for tolerance in 10 ** np.arange(-3, -9, -0.5):
        model = GroupLasso(subjects, penalty / len(y), fit_intercept=False, tol=tolerance / len(y))
        seconds, _ = timed(partial(model.fit, design, y), clock=cpu_clock)
        weights, residual = model.coef_.reshape(sources, subjects), y - design @ model.coef_
        pull = np.linalg.norm((design.T @ residual).reshape(sources, subjects), axis=1).max()
        dual = residual * min(1, penalty / pull)
        primal = residual @ residual / 2 + penalty * np.linalg.norm(weights, axis=1).sum()
        if primal - (dual @ y - dual @ dual / 2) <= GAP * subjects / 2:
            return seconds, weights.T
    sys.exit("skglm did not reach the gap.")


def main():
    peer([each[:, :4] for each in real_cohort(3)[0]], 0, 0.1)
    for subjects, sampled in ((73, 8), (871, 3)):
        series = real_cohort(subjects)[0]
        ec = GroupSparseEC(0.1, GAP, n_jobs=1)
        ours, weights = timed(partial(ec.fit_transform, series), clock=cpu_clock)
        regions, seconds, differences = weights.shape[1], [], []
        for target in np.linspace(3, regions - 4, sampled).astype(int):
            taken, expected = peer(series, target, ec.template_.penalties[target])
            seconds.append(taken)
            differences.append(np.abs(np.delete(weights[..., target], target, 1) - expected).max())
        note = f"Weights differ by at most {max(differences):.1g}."
        report(f"Group EC, {subjects} subjects", ours, "skglm", np.mean(seconds) * regions, note)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
