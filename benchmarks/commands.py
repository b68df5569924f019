"""Commands on `abide`'s regional series, each beside a pandas and nilearn script.

    series     `participant --no-reports`. The script writes the series and 2 of our 5 matrices
    pattern    the same from .1D files outside BIDS
    scoring    `participant --model` on finished series, from NYU's model. The script loads a
               pickled tangent + ridge and prints scores
    external   `group --model --no-reports`. The script adds an AUC with a bootstrap interval

    python -m benchmarks.commands [--wall] [NAME ...]

Every contender is a fresh process, so imports count. Under `--wall`, both have all the cores.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import joblib
import numpy as np
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from benchmarks.timing import APP, chosen_clock, compare, shared_tool

MATRICES = """
import sys, pathlib, joblib, numpy, pandas
from nilearn.connectome import ConnectivityMeasure

def one(path, out=pathlib.Path(sys.argv[1])):
    series = pandas.read_table(path).to_numpy()
    partial = ConnectivityMeasure(kind="partial correlation").fit_transform([series])[0]
    made = {"series": series, "pearson": numpy.corrcoef(series.T), "partial": partial}
    for name, values in made.items():
        numpy.savetxt(out / f"{pathlib.Path(path).stem}_{name}.tsv", values, "%.7g", "\\t")

joblib.Parallel(-1)(map(joblib.delayed(one), sys.argv[2:]))
"""
SCORES = """
import sys, joblib, pandas, threadpoolctl
model = joblib.load(sys.argv[1])
threadpoolctl.threadpool_limits(1)
scores = model.decision_function([pandas.read_table(path).to_numpy() for path in sys.argv[3:]])
print(scores)
"""
INTERVAL = """
from scipy.stats import bootstrap, mannwhitneyu
cases = (pandas.read_table(sys.argv[2])["group"] == model.classes_[1]).to_numpy()

def auc(one, other, axis=-1):
    return mannwhitneyu(one, other, axis=axis).statistic / one.shape[axis] / other.shape[axis]

print(bootstrap((scores[cases], scores[~cases]), auc, n_resamples=1000, method="percentile"))
"""


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


def afresh(output, *command):
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    run(*command)


def written(root, subjects=None, site=None, without=None):
    """The cohort, and its files in the order of its table."""
    cohorts = shared_tool("cohorts")
    cohort = cohorts.load("abide", subjects, site=site)
    table = cohort.participants[cohort.participants["site"] != without]
    scans = {name: cohort.scans[name] for name in table["participant_id"]}
    cohort = cohorts.Cohort(scans, table, cohort.regions, cohort.repetition_time)
    cohorts.write(cohort, root)
    return cohort, [next(root.glob(f"{name}/func/*.tsv")) for name in scans]


def series(scratch, race, outside_bids=False):
    for subjects in (20, 871):
        root, output, options = scratch / f"{subjects}-{outside_bids}", scratch / "out", []
        files = written(root, subjects)[1]
        if outside_bids:
            files = [path.rename(root / f"{path.parts[-3][4:]}_rois.1D") for path in files]
            options = ["--pattern", "{subject}_rois.1D"]
        race(
            f"{'.1D files' if outside_bids else 'Series'} of {subjects} people",
            partial(afresh, output, APP, root, output, "participant", "--no-reports", *options),
            "pandas and nilearn",
            partial(afresh, output, sys.executable, "-c", MATRICES, output, *files),
            repeats=2 if subjects < 100 else 1,
        )


def pattern(scratch, race):
    series(scratch, race, outside_bids=True)


@cache
def models(scratch):
    """Ours and nilearn's, both of NYU."""
    folders = scratch / "NYU", scratch / "NYU-out"
    cohort = written(folders[0], site="NYU")[0]
    run(APP, *folders, "participant", "--no-reports")
    run(APP, *folders, "group", "--models", "ecgcn-plus", "--repeats", "1", "--no-reports")
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    with threadpool_limits(1):
        pipeline = make_pipeline(measure, RidgeClassifier())
        pipeline.fit(list(cohort.scans.values()), np.array(cohort.participants["group"]))
    joblib.dump(pipeline, scratch / "peer.joblib")
    return folders[1] / "group/main/model", scratch / "peer.joblib"


def new_people(scratch, race, level, script, **which):
    ours, theirs = models(scratch)
    root = Path(tempfile.mkdtemp(dir=scratch))
    files, folders = written(root / "in", **which)[1], (root / "in", root / "out")
    run(APP, *folders, "participant", "--no-reports")
    race(
        f"{level} --model, {len(files)} people",
        partial(run, APP, *folders, level, "--no-reports", "--model", ours),
        "nilearn's tangent + ridge",
        partial(run, sys.executable, "-c", script, theirs, root / "in/participants.tsv", *files),
        repeats=2 if len(files) < 100 else 1,
    )


def scoring(scratch, race):
    for subjects in (2, 67):  # nilearn refuses one person alone
        new_people(scratch, race, "participant", SCORES, site="USM", subjects=subjects)


def external(scratch, race):
    for which in ({"site": "USM"}, {"without": "NYU"}):
        new_people(scratch, race, "group", SCORES + INTERVAL, **which)


if __name__ == "__main__":
    race = partial(compare, clock=chosen_clock())
    known = {each.__name__: each for each in (series, pattern, scoring, external)}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or known:
            known[name](Path(folder), race)
