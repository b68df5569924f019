"""The classical identifiers on `retest`, beside the same methods from nilearn and scikit-learn.

Each learns 37 people from one session and names every 10-frame clip of the other, on one core.
`likelihood` also chooses its shrinkage; its peer is given one.
"""

import numpy as np
from nilearn.connectome import ConnectivityMeasure
from scipy.stats import zscore
from sklearn.covariance import EmpiricalCovariance, ShrunkCovariance
from threadpoolctl import threadpool_limits

from benchmarks.timing import report, shared_tool, timed
from bids_ecgcn import Identifier

FRAMES = 10


def clips_of(run):
    return run[: len(run) // FRAMES * FRAMES].reshape(-1, FRAMES, run.shape[1])


def ours(model, first, second):
    fitted = Identifier(model).fit(first, range(len(first)))
    return [fitted.predict_clips(run, FRAMES) for run in second]


def fingerprint(first, second):
    options = {"kind": "correlation", "vectorize": True, "discard_diagonal": True}
    measure = ConnectivityMeasure(EmpiricalCovariance(store_precision=False), **options)
    templates = zscore(measure.fit_transform(first), axis=1)
    return [(measure.transform(list(clips_of(run))) @ templates.T).argmax(1) for run in second]


def likelihood(first, second):
    people = [ShrunkCovariance(shrinkage=0.5, assume_centered=True).fit(run) for run in first]
    frames = np.concatenate([clips_of(run) for run in second]).reshape(-1, first[0].shape[1])
    costs = [each.mahalanobis(frames) + np.linalg.slogdet(each.covariance_)[1] for each in people]
    named = np.reshape(costs, (len(people), -1, FRAMES)).sum(axis=2).argmin(axis=0)
    return np.split(named, np.cumsum([len(run) // FRAMES for run in second])[:-1])


def accuracy(named):
    return np.concatenate([clips == person for person, clips in enumerate(named)]).mean()


def main():
    scans = shared_tool("cohorts").load("retest").scans
    first, second = (
        [zscore(run.astype(float)) for name, run in sorted(scans.items()) if name.endswith(session)]
        for session in ("ses-1", "ses-2")
    )
    for peer, library in ((fingerprint, "nilearn"), (likelihood, "scikit-learn")):
        seconds, named = timed(lambda peer=peer: ours(peer.__name__, first, second), 2)
        theirs, their_names = timed(lambda peer=peer: peer(first, second))
        note = f"Right: {accuracy(named):.0%} against {accuracy(their_names):.0%}."
        report(peer.__name__, seconds, library, theirs, note)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
