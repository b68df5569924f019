"""Whole `group` commands, on all cores.

    default        four models, one repeat and the report on `abide`, beside nilearn's tangent +
                   ridge alone on the same folds and cores
    permutations   200 permutations on 73 subjects, scaled to 1,000, beside the run without
    predict        `participant --model` for ABIDE's USM site and for two people, from NYU's model,
                   beside a fresh process that loads a pickled nilearn tangent + ridge and scores
    paper          the paper's 16 models on 73 subjects of `mdd`, with all 164 regions

Name the ones to run; the default is the first two.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed, dump
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

from benchmarks.timing import APP, report, shared_tool, timed

PEER_SCORES = """
import sys, joblib, pandas, threadpoolctl
model = joblib.load(sys.argv[1])
series = [pandas.read_table(path).to_numpy() for path in sys.argv[2:]]
with threadpoolctl.threadpool_limits(1):
    print(model.decision_function(series))
"""


def tangent_ridge():
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    return make_pipeline(measure, RidgeClassifier())


def run(root, level, *args):
    command = [APP, root / "in", root / "out", level, *args]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def prepare(root, name, subjects=None, site=None):
    cohorts = shared_tool("cohorts")
    cohorts.write(cohort := cohorts.load(name, subjects, site=site), root / "in")
    run(root, "participant", "--no-reports")
    return cohort


def default(root):
    cohort = prepare(root, "abide")
    ours = run(root, "group", "--repeats", "1")
    table = pd.read_csv(root / "out/group/main/predictions.tsv", sep="\t")
    table = table.drop_duplicates("participant_id")

    def peer(fold):
        train, test = table[table["fold"] != fold], table[table["fold"] == fold]
        series = [[cohort.scans[each] for each in part["participant_id"]] for part in (train, test)]
        return tangent_ridge().fit(series[0], train["truth"]).decision_function(series[1])

    # A process for each core: threaded BLAS makes nilearn many times slower on matrices this small.
    seconds = timed(lambda: Parallel(-1)(delayed(peer)(fold) for fold in range(1, 11)))[0]
    report("Default group run, 871 subjects", ours, "nilearn's tangent + ridge", seconds)


def permutations(root):
    prepare(root, "mdd", 73)
    for model in ("ecgcn-plus", "ecgcn", "tangent+ridge"):
        args = ["--models", model, "--repeats", "1", "--no-reports"]
        once, many = run(root, "group", *args), run(root, "group", *args, "--permutations", "200")
        report(f"1,000 permutations of {model}", once + 5 * (many - once), "none", once)


def predict(root):
    cohorts, trained, new = shared_tool("cohorts"), root / "NYU", root / "USM"
    cohort = prepare(trained, "abide", site="NYU")
    run(trained, "group", "--models", "ecgcn-plus", "--repeats", "1", "--no-reports")
    cohorts.write(cohorts.load("abide", site="USM"), new / "in")
    pipeline = tangent_ridge().fit(list(cohort.scans.values()), cohort.participants["group"])
    dump(pipeline, root / "peer.joblib")
    paths = sorted(new.glob("in/sub-*/func/*_timeseries.tsv"))
    for files in (paths, paths[:2]):  # nilearn refuses one person alone
        args = ["--no-reports", "--participant-label", *(path.parts[-3] for path in files)]
        run(new, "participant", *args)
        ours = run(new, "participant", *args, "--model", trained / "out/group/main/model")
        command = [sys.executable, "-c", PEER_SCORES, root / "peer.joblib", *files]
        peer = timed(partial(subprocess.run, command, check=True, capture_output=True))[0]
        report(f"Scoring {len(files)} people", ours, "nilearn's tangent + ridge", peer)


def paper(root):
    prepare(root, "mdd", 73)
    seconds = run(root, "group", "--models", "paper", "--repeats", "1")
    print(f"The paper's 16 models, 73 subjects: {seconds:.0f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["default", "permutations"]:
        with tempfile.TemporaryDirectory() as folder:
            {each.__name__: each for each in (default, permutations, predict, paper)}[name](
                Path(folder)
            )
