"""The classical identifiers, beside the same methods in plain NumPy. Times are CPU times.

Each learns everyone from one session, and names the clips of the other, on one core: of 10 frames
alone, and of every default length. The peers work in single precision, with matrix products.
`likelihood`'s peer has the same three Gaussians a person. It is given a linear shrinkage, where
ours estimates one, so learning and naming are timed apart.
"""

import time

import numpy as np
from scipy.stats import zscore
from threadpoolctl import threadpool_limits

from benchmarks.timing import report, shared_tool
from bids_ecgcn.analyses.identification import LADDER
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers import METHODS, Enrolment

OWN, IDENTITY = 0.5, 0.03


def clips_of(run, frames):
    return run[: len(run) // frames * frames].reshape(-1, frames, run.shape[1])


def fingerprint(first):
    upper = np.triu_indices(first.shape[-1], 1)

    def edges(clips):
        scaled = zscore(clips, axis=1)
        return (scaled.mT @ scaled)[:, *upper]

    templates = zscore(edges(first.reshape(len(first), -1, first.shape[-1])), axis=1).T
    return lambda run, lengths: [(edges(clips_of(run, n)) @ templates).argmax(1) for n in lengths]


def views(values):
    earlier, later = values[..., :-1, :], values[..., 1:, :]
    return values, later + earlier, later - earlier


def gaussians(values):
    values = values.reshape(len(values), -1, values.shape[-1])
    own = values.mT @ values / values.shape[1]
    group = (1 - IDENTITY) * own.mean(axis=0) + IDENTITY * np.diag(own.mean(axis=0).diagonal())
    covariances = OWN * own + (1 - OWN) * group
    return np.linalg.inv(covariances), np.linalg.slogdet(covariances)[1]


def likelihood(first):
    models = [gaussians(each) for each in views(first)]

    def by_clip(run, frames):
        clips = clips_of(run, frames)
        parts = clips[:, [0, -1]], *views(clips)[1:]
        return sum(
            np.tensordot(x.mT @ x, precisions, ((1, 2), (1, 2))) + x.shape[1] * determinants
            for x, (precisions, determinants) in zip(parts, models, strict=True)
        ).argmin(axis=1)

    def by_frame(run, lengths):
        single, sums, differences = (
            np.vecdot(x @ precisions, x).T + determinants
            for x, (precisions, determinants) in zip(views(run), models, strict=True)
        )
        links = np.pad(sums + differences, ((0, 1), (0, 0)))
        tiles = [(clips_of(single, n), clips_of(links, n)) for n in lengths]
        return [(a[:, 0] + a[:, -1] + b[:, :-1].sum(axis=1)).argmin(axis=1) for a, b in tiles]

    return lambda run, ns: by_frame(run, ns) if len(ns) > 1 else [by_clip(run, *ns)]


def cpu_timed(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def compare(cohort, peer, first, second, cases):
    people = np.repeat(np.arange(len(first)), first.shape[1])
    enrolment = Enrolment(Stretches.of(list(np.concatenate(first))), people)
    seconds, trained = cpu_timed(METHODS[peer.__name__].learn, enrolment)
    theirs, name = cpu_timed(peer, first)
    report(f"{peer.__name__}, {cohort}, learning", seconds, "NumPy", theirs)
    scans = [Stretches.of([run]) for run in second]

    def ours(lengths):
        return [[s.argmax(axis=1) for s in trained.matcher.clips(scan, lengths)] for scan in scans]

    def plain(lengths):
        return [name(scan.values, lengths) for scan in scans]

    for work, lengths in cases.items():
        seconds, theirs = (cpu_timed(each, lengths)[0] for each in (ours, plain))
        report(f"{peer.__name__}, {cohort}, {work}", seconds, "NumPy", theirs)


def main():
    for name in ("hcp", "retest"):
        cohort = shared_tool("cohorts").load(name)
        first, second = (
            zscore([run for scan, run in sorted(cohort.scans.items()) if session in scan], axis=1)
            for session in ("ses-1", "ses-2")
        )
        first = first.reshape(len(cohort.participants), -1, *first.shape[1:]).astype("f4")
        ladder = [frames for frames in LADDER if frames <= second.shape[1]]
        ten = {"clips of 10 frames": [10]}
        compare(name, fingerprint, first, second, ten)
        compare(name, likelihood, first, second, ten | {"every length": ladder})


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
