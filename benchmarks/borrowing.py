"""What --borrow gains at each of the nine largest sites of `abide`, and whom its checks stop.

    python -m benchmarks.borrowing [gain] [bad] [overlap] [--model ecgcn-plus]

`gain` borrows a model of all other sites, and one of their shuffled labels. `bad` borrows a model
of `adhd200` in `abide-aal`, under its own name and as if it were of the same target. `overlap`
counts the `signs_of_training` for models of the study's own people, and of strangers.

The priors were chosen on the first, third, fifth, seventh and ninth largest site.
"""

import argparse
import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.timing import shared_tool
from bids_ecgcn.cohort.overlap import signs_of_training
from bids_ecgcn.connectivity.series import mean_of_present, pool
from bids_ecgcn.core.data import Cohort
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.cross_validation import evaluate
from bids_ecgcn.evaluation.folds import plan_folds
from bids_ecgcn.evaluation.metrics import estimates
from bids_ecgcn.models.base import Inputs, Split
from bids_ecgcn.models.plus.borrowing import BorrowedAlone, Loan
from bids_ecgcn.models.plus.combination import added, linear_path
from bids_ecgcn.models.plus.training import Plus, TrainingSet
from bids_ecgcn.models.registry import model_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings

SITES = 9
LINEAR = Plus(hidden=False)
SHUFFLES = 2


class People:
    """A shared cohort, of which any rows can be a study or train a model."""

    def __init__(self, name):
        data = shared_tool("cohorts").load(name)
        table = data.participants.set_index("participant_id").dropna(subset="group")
        self.table = table[table.index.isin(list(data.scans))]
        self.series = [pool([data.scans[each]]) for each in self.table.index]
        self.labels = (self.table["group"] != "control").to_numpy(int)
        sites = self.table["site"]
        self.rows = {site: np.flatnonzero(sites == site) for site in sites.value_counts().index}
        self.largest = list(self.rows)[:SITES]
        self.everyone = self.inputs(np.arange(len(self.table)))

    def inputs(self, rows):
        cohort = Cohort.of([self.series[n] for n in rows], self.table[["site", "age"]].iloc[rows])
        return Inputs(cohort, compute=Compute(1), neighbours_by=("site", "age"))

    def without(self, site):
        return np.setdiff1d(np.arange(len(self.table)), self.rows[site])

    def loan(self, rows, labels=None):
        """A model of these rows, with the AUC of its leave-one-out decisions.

        To save time, large models share references and means, from the sites that are no study.
        """
        target = TwoGroups(self.labels[rows] if labels is None else labels)
        if len(rows) > 300 and len(self.rows) > SITES:
            inputs = self.everyone
            basis = np.concat(list(self.rows.values())[SITES:])
            split = Split(rows, target, 0, False, basis)
        else:
            inputs = self.inputs(rows)
            split = Split(np.arange(len(rows)), target, 0, False)
        shared = TrainingSet(LINEAR, inputs, split)
        fitted = shared.fitted(shared.train(split))
        unseen = shared.ridge.left_out(target.columns, shared.ridge.fit(target.columns))[:, 0]
        own = estimates(fitted.link(unseen[:, None]), target, np.arange(len(rows)))["auc"]
        mean = mean_of_present(inputs.connectomes.views(True)["pearson"][split.train])
        return Loan(
            fitted, str(hash(unseen.tobytes())), True, 1, own.low > 0.5, mean[None]
        ), own.mean


@cache
def people(name):
    return People(name)


def performance(cohort, site, loans, model):
    """The site's AUC alone and with each loan, on the same folds."""
    rows = cohort.rows[site]
    inputs = cohort.inputs(rows)
    target = TwoGroups(cohort.labels[rows])
    folds = plan_folds(target, inputs.groups, None, GroupSettings(repeats=2), 1)

    def auc(model, *borrowed):
        given = replace(inputs, borrowed=borrowed)
        return evaluate("", model, given, folds, target, explain=False).headline.mean

    found = {"alone": auc(model)} | {name: auc(model, loan) for name, loan in loans.items()}
    first, loan = next(iter(loans.items()))
    return found | {f"only {first}": auc(BorrowedAlone(), loan)}


def show(by_site):
    table = pd.DataFrame(by_site).T
    table.loc["mean"] = table.mean()
    table.loc["mean, not designed on"] = table.iloc[1:SITES:2].mean()
    print(table.round(3).to_string(), flush=True)


def gain(model):
    abide = people("abide")
    rng = np.random.default_rng(1)
    found = {}
    for site in abide.largest:
        others = abide.without(site)
        loans = {"other sites": abide.loan(others)[0]}
        for n in range(SHUFFLES):
            loans[f"shuffled {n + 1}"] = abide.loan(others, rng.permutation(abide.labels[others]))[
                0
            ]
        found[site] = performance(abide, site, loans, model)
    show(found)


def bad(model):
    abide = people("abide-aal")
    adhd = people("adhd200")
    loan, _ = adhd.loan(np.arange(len(adhd.labels)))
    loans = {"adhd": replace(loan, sign=0), "adhd, named alike": replace(loan, checksum="alike")}
    show({site: performance(abide, site, loans, model) for site in abide.largest})


def combined(members):
    """As `combine` adds the cohorts' models. No sign of training depends on the calibration."""
    loans, aucs, sizes = zip(*members, strict=True)
    paths = [linear_path(loan.predictor) for loan in loans]
    means = np.concat([loan.cohort_means for loan in loans])
    fitted = added(paths, sizes, loans[0].predictor.link)
    name = " ".join(loan.checksum for loan in loans)
    return Loan(fitted, name, True, 1, True, means), np.average(aucs, weights=sizes)


def overlap(_):
    abide = people("abide")
    rng = np.random.default_rng(2)
    members = {
        s: (*abide.loan(rows), len(rows)) for s, rows in abide.rows.items() if len(rows) > 20
    }
    pooled = abide.loan(np.arange(len(abide.labels)))
    consortium = combined(members.values())
    found = []

    def check(case, lender, rows):
        loan, own = lender
        target = TwoGroups(abide.labels[rows])
        inputs = abide.inputs(rows)
        signs = " ".join(signs_of_training(loan, own, inputs, target))
        row = {word: word in signs for word in ("closer", "statistics", "better")}
        auc = target.performance(loan.decisions(inputs))
        missed = np.nan if signs else auc
        found.append({"case": case, "stopped": bool(signs), **row, "AUC if not": missed})

    for n, site in enumerate(abide.largest):
        rows = abide.rows[site]
        own = members[site][:2]
        half, rest = np.array_split(rng.permutation(rows), 2)
        of_half = abide.loan(half)
        check("same people", own, rows)
        check("half of its people", own, half)
        check("half of the study", of_half, rows)
        check("a quarter of the study", of_half, np.r_[rest, half[: len(rest) // 3]])
        check("site in a pooled model", pooled, rows)
        check("site in a combined model", consortium, rows)
        check("half of a site in a combined model", consortium, half)
        others = [each for name, each in members.items() if name != site]
        check(
            "half of the study in a combined model",
            combined([*others, (*of_half, len(half))]),
            rows,
        )
        check("strangers, combined", combined(others), rows)
        check("strangers, pooled", abide.loan(abide.without(site)), rows)
        check("strangers, same site", of_half, rest)
        for other in np.roll(abide.largest, -n)[1:4]:
            check("strangers, another site", members[other][:2], rows)
    by_case = pd.DataFrame(found).groupby("case", sort=False)
    table = by_case.sum().assign(of=by_case.size(), **{"AUC if not": by_case["AUC if not"].mean()})
    print(table.round(2).to_string())


if __name__ == "__main__":
    parts = {each.__name__: each for each in (gain, bad, overlap)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="ecgcn-plus")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        for part in arguments.parts:
            parts[part](model_named(arguments.model))
