"""What --adapt-to-site gains when each site of a cohort is left out in turn.

    python -m benchmarks.new_sites [TASK] [--model ecgcn-plus]

The task is named as in `benchmarks.accuracy`. The model is trained once for each site, and the ways
of adapting share its scores. A gain's interval is the paired t over sites.
"""

import argparse
from dataclasses import replace

import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.accuracy import load
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.subgroups import by_site
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="abide@site")
    parser.add_argument("--model", default="ecgcn-plus")
    args = parser.parse_args()
    study, folds, _ = load(args.task, seed=0)
    inputs, target = study.inputs, study.target
    inputs = replace(inputs, compute=Compute(1))
    plain = evaluate(args.model, model_named(args.model), inputs, folds, target)
    ways = {"not adapted": plain}
    for name, by_controls in (("with everyone", False), ("with controls", True)):
        ways[name] = Adaptation(True, by_controls).of_folds(plain, inputs.groups)
    rows = {}
    for name, each in ways.items():
        gains = each.by_fold["balanced_accuracy"] - plain.by_fold["balanced_accuracy"]
        margin = stats.t.ppf(0.975, len(gains) - 1) * gains.sem()
        sites = by_site(each.subject_scores, target, inputs.cohort.phenotypes["site"])
        rows[name] = {
            **each.by_fold[["auc", "brier", "balanced_accuracy"]].mean(),
            "gain": gains.mean(),
            "low": gains.mean() - margin,
            "high": gains.mean() + margin,
            "pooled": each.pooled["balanced_accuracy"],
            "far off": sites["leans_to"].count(),
        }
    print(f"{target.summary}; {len(folds)} sites")
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
