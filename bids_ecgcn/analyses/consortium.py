"""`bids-ecgcn-tools combine`: one model and one meta-analysis from several cohorts' saved models.

Nothing is read but the model folders. A combined model keeps its `Member`s, so it can be combined
again, with the result that all its cohorts would have given at once.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.cohort.compatibility import group_order, mismatch
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Target, TwoGroups
from bids_ecgcn.evaluation.meta_analysis import pool_tests, random_effects
from bids_ecgcn.evaluation.verdict import Finding
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder
from bids_ecgcn.models.plus.combination import added, linear_path, link_of_sum
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.typical import Typical
from bids_ecgcn.store.findings import Findings
from bids_ecgcn.store.manifest import Manifest, add_files, files_in
from bids_ecgcn.store.members import Member
from bids_ecgcn.store.saved_model import (
    FOLDER,
    ModelParts,
    SavedModel,
    TrainingRecord,
    read_model,
    write_model,
)
from bids_ecgcn.store.schema import write_result

NAME = "combined"
POOLED_MEASURE = "pearson"  # Group EC is on a scale of each cohort's own.
Z = stats.norm.isf(0.025)
# The squared distance of two cohorts' means, as a share of what chance gives different people
TOO_CLOSE = 0.4
BY_CHANCE = 1e-7  # Where there are few connections, the limit is this quantile of that share.

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Contribution:
    """What is used of one model folder, with its groups in the consortium's order."""

    given: Path
    target: Target
    training: TrainingRecord
    path: FittedPlus  # Its linear path
    template: Template
    typical: Typical
    mean_outcome: float
    connectivity_adds: bool | None
    members: Sequence[Member]

    @classmethod
    def read(cls, given: Path, first: "Contribution | None") -> Self:
        """Refuse a model that cannot be combined, or not with the `first`."""
        model = _usable_model(given)
        target = first.target if first else model.target
        why = first and mismatch(first.training, target, model.training, model.target)
        if first and why:
            raise _unlike(first.given, given, why)
        order = group_order(model.target, target) or []
        fitted = model.parts.fitted
        members = model.members or [_as_member(model)]
        return cls(
            given,
            target,
            model.training,
            linear_path(fitted.networks[0], order),
            model.parts.template,
            model.parts.typical,
            fitted.mean_outcome,
            model.connectivity_adds,
            [_reordered(each, order, model.target, target) for each in members],
        )

    @property
    def scans(self) -> int:
        return sum(member.scans for member in self.members)


def run_combine(output_dir: Path, model_dirs: Sequence[Path]) -> None:
    """Write the combined model and its tables into `output_dir`."""
    _check_output(output_dir)
    if len(model_dirs) < 2:
        raise InputError("Give the models of two or more cohorts, after the folder for the result.")
    given: list[Contribution] = []
    for folder in model_dirs:
        given.append(Contribution.read(folder, given[0] if given else None))
    _refuse_unlike(given)
    members = _named_apart([member for each in given for member in each.members])
    parts = _combined_parts(given, members)
    _refuse_repeats(given, parts.fitted.networks[0])
    target = given[0].target
    findings = _pooled_findings(members, target)
    with TemporaryDirectory() as temporary:
        stage = Path(temporary)
        write_model(stage / FOLDER, _about(given, members), parts, findings, members=members)
        write_result(stage, "consortium/cohorts", _cohort_table(members, target))
        write_result(stage, "consortium/edges", findings.edges)
        write_result(stage, "consortium/networks", findings.networks)
        add_files(output_dir, {name: (stage / name).read_bytes() for name in files_in(stage)})
    log.info("Combined %d cohorts of %d people.", len(members), sum(m.people for m in members))


def _check_output(folder: Path) -> None:
    if files_in(folder) and "cohorts.tsv" not in Manifest.read(folder).recorded:
        raise InputError(
            f"{folder} holds something other than an earlier result of combine. Give a new or "
            "empty folder first, and then the models."
        )


def _usable_model(given: Path) -> SavedModel:
    try:
        model = read_model(given)
    except InputError as error:
        raise InputError(str(error).removeprefix("--model").lstrip(": ")) from error
    if not model.findings:
        why = "an earlier release saved it, without its findings. Run its group level again"
    elif model.study["Verdict"] == Finding.CONFOUNDED:
        why = "its cohort is confounded, so its weights may describe the confound. Leave it out"
    elif len(model.parts.fitted.networks) > 1:
        why = "it builds on other cohorts' models. Give one that was trained without --borrow"
    else:
        return model
    raise InputError(f"{given} cannot be combined: {why}.")


def _unlike(there: Path, here: Path, why: str) -> InputError:
    return InputError(
        f"{here} (here) cannot be combined with {there} (there): {why}. All cohorts must use the "
        "same options and labels."
    )


def _refuse_unlike(given: Sequence[Contribution]) -> None:
    """Two cohorts may differ from each other in something that the first does not state."""
    for one, other in combinations(given, 2):
        why = mismatch(one.training, one.target, other.training, other.target)
        why = why or _unlike_weights(one, other)
        if why:
            raise _unlike(one.given, other.given, why)


def _unlike_weights(there: Contribution, here: Contribution) -> str | None:
    """Why two models' weights cannot be added, feature by feature."""
    if there.training.regions != here.training.regions:
        return "the regions are in another order"
    if there.training.features != here.training.features:
        features = [listing(each.training.features) or "none" for each in (there, here)]
        return f"--features are {features[0]} there, but {features[1]} here"
    if there.path.encoder.ordered != here.path.encoder.ordered:
        return "only one of them knows which volumes were censored"
    views = [[part.view for part in each.path.encoder.parts] for each in (there, here)]
    return None if views[0] == views[1] else "their primary models use other views"


def _refuse_repeats(given: Sequence[Contribution], combined: FittedPlus) -> None:
    """Refuse two cohorts whose mean connectivity is closer than that of different people can be.

    The mean depends on no seed, name or label. Where two cohorts of one size share a fraction of
    their people, its squared distance falls by that fraction.
    """
    pearson = next(part for part in combined.encoder.parts if part.view == "pearson")
    members = [(each.given, member) for each in given for member in each.members]
    for (there, one), (here, other) in combinations(members, 2):
        known = (pearson.deviations > 0) & (one.pattern != 0) & (other.pattern != 0)
        distances = (one.pattern - other.pattern)[known] / pearson.deviations[known]
        freedom = max(known.sum(), 1) / 2  # Connections are correlated.
        limit = min(TOO_CLOSE, stats.chi2.ppf(BY_CHANCE, freedom) / freedom)
        expected = known.sum() * (1 / one.scans + 1 / other.scans)
        if one.checksum == other.checksum or distances @ distances < limit * expected:
            raise InputError(
                f"{there} and {here} hold the same cohort ({one.name}), or mostly the same "
                "people, who would count twice. Give only one of them."
            )


def _as_member(model: SavedModel) -> Member:
    assert model.findings
    findings = model.findings
    edges, networks = (
        tests[tests["measure"] == POOLED_MEASURE] for tests in (findings.edges, findings.networks)
    )
    telling = [part for part in model.folder.parts if part not in (FOLDER, "group", "main")]
    return Member(
        "/".join(telling[-2:]),
        model.checksum,
        model.people,
        model.scans,
        [model.study["Groups"][name] for name in model.target.names],
        model.study[model.target.headline.upper()],
        model.study["Verdict"],
        model.parts.fitted.networks[0].link.slope,
        model.parts.typical.pattern,
        replace(findings, edges=edges, networks=networks),
    )


def _named_apart(members: Sequence[Member]) -> list[Member]:
    """Name each by its folder, with the one above where that is needed, or else with a number."""
    names = pd.Series([member.name for member in members])
    short = names.str.rpartition("/")[2]
    names = names.where(short.duplicated(keep=False), short)
    numbers = names.groupby(names).cumcount() + 1
    names = names.where(numbers == 1, names + " " + numbers.astype(str))
    return [replace(member, name=name) for member, name in zip(members, names, strict=True)]


def _reordered(member: Member, order: list[int], own: Target, target: Target) -> Member:
    """With the consortium's groups. Where cases and controls swap, effects change their sign."""
    findings = member.findings
    renamed = {own.names[n]: name for n, name in zip(order, target.names, strict=True)}
    if isinstance(target, TwoGroups):
        sides = ("control", "case")
        renamed = {sides[n]: side for n, side in zip(order, sides, strict=True)}
    columns = {f"{a}_{n}": f"{b}_{n}" for a, b in renamed.items() for n in ("n", "mean", "sd")}
    sign = -1 if order == [1, 0] else 1
    findings = replace(
        findings,
        edges=findings.edges.assign(effect=sign * findings.edges["effect"]),
        networks=findings.networks.assign(effect=sign * findings.networks["effect"]),
        demographics=findings.demographics.rename(columns=columns),
    )
    return replace(member, sizes=[member.sizes[n] for n in order], findings=findings)


def _combined_parts(given: Sequence[Contribution], members: Sequence[Member]) -> ModelParts:
    target = given[0].target
    scans = [each.scans for each in given]
    mean = np.average([[each.mean_outcome] for each in given], axis=0, weights=scans)
    if isinstance(target, Groups):
        shares = np.sum([member.sizes for member in members], axis=0) / sum(scans)
        mean = shares[1:] if isinstance(target, TwoGroups) else shares
    link = link_of_sum(
        target.curve,
        mean,
        [member.scans for member in members],
        [member.slope for member in members],
        [member.headline[0] if member.headline else target.chance_level for member in members],
    )
    patterns = np.array([member.pattern for member in members])
    counted = np.array([member.scans for member in members])[:, None] * (patterns != 0)
    pattern = (counted * patterns).sum(axis=0) / np.maximum(counted.sum(axis=0), 1)
    low, high = np.average([each.typical.similarity for each in given], axis=0, weights=scans)
    typical = Typical(
        pattern.astype(np.float32),
        (low, high),
        min(each.typical.fewest_volumes for each in given),
        max(each.typical.most_missing for each in given),
    )
    # Both are norms over people, so their squares add up.
    template = Template(
        np.linalg.norm([each.template.norms for each in given], axis=0),
        np.linalg.norm([each.template.penalties for each in given], axis=0),
    )
    fitted = added([each.path for each in given], scans, link)
    return ModelParts(fitted, template, typical, PhenotypeEncoder({}))


def _pooled_findings(members: Sequence[Member], target: Target) -> Findings:
    """The meta-analysis, as the findings that another cohort can replicate."""
    own = [member.findings for member in members]
    people = [member.people for member in members]
    return Findings(
        pool_tests([each.edges for each in own], people),
        pool_tests([each.networks for each in own], people),
        _pooled_table_one([each.demographics for each in own]),
        own[0].metrics[:0],  # The combined model has not been tested.
        [name for name in own[0].confounds if all(name in each.confounds for each in own)],
        0,
        0,
        sum(each.left_out for each in own),
    )


def _pooled_table_one(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Table 1 of everyone, in the rows that every cohort has. What one withheld stays unknown."""
    keys = ["variable", "level"]
    rows = pd.concat(tables, ignore_index=True)
    rows["row"] = rows.groupby(keys, sort=False, dropna=False).ngroup()
    rows = rows[rows.groupby("row")["row"].transform("size") == len(tables)]
    pooled = rows.groupby("row")[keys].first()

    def total(values: pd.Series) -> pd.Series:
        return values.groupby(rows["row"]).sum(min_count=len(tables))

    for side in (name.removesuffix("_n") for name in tables[0] if name.endswith("_n")):
        n, mean, sd = (rows[f"{side}_{figure}"].astype(float) for figure in ("n", "mean", "sd"))
        pooled[f"{side}_n"] = total(n)
        pooled[f"{side}_mean"] = total(n * mean) / total(n)
        between = n * (mean - rows["row"].map(pooled[f"{side}_mean"])) ** 2
        pooled[f"{side}_sd"] = np.sqrt(total((n - 1) * sd**2 + between) / (total(n) - 1))
    return pooled.assign(p=np.nan).reset_index(drop=True)


def _own_performance(members: Sequence[Member]) -> Array:
    """The random-effects mean of the cohorts' cross-validated AUC or r, and its interval."""
    known = np.array([each.headline for each in members if each.headline]).reshape(-1, 3)
    errors = (known[:, 2:] - known[:, 1:2]) / (2 * Z)
    if not (errors > 0).any():
        return np.full(3, np.nan)
    pooled = random_effects(known[:, :1], errors).iloc[0]
    return pooled["effect"] + pooled["se"] * np.array([0, -Z, Z])


def _about(given: Sequence[Contribution], members: Sequence[Member]) -> dict[str, Any]:
    """The keys of model.json that describe the combined model and its training data."""
    target = given[0].target
    sizes = np.sum([member.sizes for member in members], axis=0, dtype=int)
    record = replace(target, values=np.repeat(np.arange(len(sizes)), sizes)).record
    record["People"] = sum(member.people for member in members)
    scans = sum(member.scans for member in members)
    if scans > record["People"]:
        record["Scans"] = scans
    mean, low, high = _own_performance(members)
    count = sum(member.verdict == Finding.SHOWN for member in members)
    shown = bool(count and low > target.chance_level)  # Among many, one is shown by chance.
    statement = (
        f"It is the sum of {len(members)} cohorts' models, and has not been tested itself. Of "
        f"those, {count} beat chance and the confounds on their own."
    )
    if np.isfinite(mean):
        statement += (
            f" The mean {target.headline_title} of all {len(members)} was {mean:.2f} (95% "
            f"interval {low:.2f} to {high:.2f})."
        )
    records = [each.training for each in given]
    times = [seconds for each in records for seconds in each.repetition_times]
    training = replace(
        max(records, key=lambda each: len(each.settings.get("input_processing", ()))),
        tasks=sorted({task for each in records for task in each.tasks}),
        repetition_times=[min(times), max(times)] if times else [],
        simulated=any(each.simulated for each in records),
    )
    adds = all(each.connectivity_adds for each in given) if training.features else None
    return {
        "Model": NAME,
        **record,
        "Order": target.names,
        target.headline.upper(): None,
        "Verdict": str(Finding.SHOWN if shown else Finding.NOT_SHOWN),
        "Statement": statement,
        "BeatsChance": shown,
        "ConnectivityAdds": adds,
        **training.record(),
    }


def _cohort_table(members: Sequence[Member], target: Target) -> pd.DataFrame:
    rows = []
    for member in members:
        row: dict[str, Any] = {"cohort": member.name, "people": member.people}
        if isinstance(target, TwoGroups):
            row |= {"cases": member.sizes[1], "controls": member.sizes[0]}
        figures = member.headline or [np.nan] * 3
        row |= zip((target.headline, "ci_low", "ci_high"), figures, strict=True)
        row |= {"verdict": member.verdict, "confounds": ", ".join(member.findings.confounds)}
        rows.append(row | {"checksum": member.checksum})
    return pd.DataFrame(rows)
