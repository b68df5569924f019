"""Read what earlier releases stored, so that all other code knows only today's formats.

Participant outputs and group folders have a `FormatVersion`: 1 from release 0.1.0, and 2 since.
Saved models have a `ModelVersion`: 1 from release 0.1.0, 2 from release 0.2.0, and 3 since.

Each function takes something as it was stored, under any version, and returns it as it would be
stored today. What is already current passes through unchanged. Nothing here writes a file.
A model of version 1 cannot be converted, so its forward pass is kept at the end, as `VersionOne`.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.connectivity.views import log_correlation, matrix_log
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.core.target import TwoGroups, sigmoid
from bids_ecgcn.inputs.atlases.builtin import TEMPLATEFLOW_SIZES, Schaefer
from bids_ecgcn.inputs.atlases.files import Unavailable
from bids_ecgcn.inputs.bids.runs import Run
from bids_ecgcn.inputs.phenotypes.encoder import OF_SCANS, ColumnKind, PhenotypeEncoder
from bids_ecgcn.inputs.processing import Processing, processing_of, scanner_of
from bids_ecgcn.models.adjustment import Adjustment, ComBat, Term
from bids_ecgcn.models.base import Inputs, State
from bids_ecgcn.models.plus.encoder import gram_matrices
from bids_ecgcn.models.plus.fitted import FittedPlus, Head
from bids_ecgcn.models.plus.graph import PhenotypeGraph
from bids_ecgcn.settings.participant import QualityRules
from bids_ecgcn.signal.quality import Quality, Rule, region_rules, rules_in, volume_rules

if TYPE_CHECKING:
    from bids_ecgcn.store.runs import RunRecord

Json = Mapping[str, Any]

_TITLE_END = " · bids_ecgcn</title>"
_ADDS_NOTHING = "connectivity is not shown to add"
# In models of version 1
_AGREEMENT = 0.5  # What a shared phenotype adds to the 1 that joins any two people
_SAME_PERSON = 1e-3  # A distance in principal components of variance 1

log = logging.getLogger(__name__)


def run_entry(run: Json, folder: Path) -> Json:
    """One run of a status file or a receipt. `folder` holds its outputs.

    Format 1 named the atlas only among the settings. It gave exclusions no codes, and let very
    short or very partial series pass, so its runs are judged again by today's rules.
    """
    settings = run.get("Settings", {})
    run = {"Atlas": settings.get("atlas", ""), "Strategy": "", **run}
    if run["Status"] == "failed" or "min_regions" in settings:
        return run
    run["Settings"] = {**settings, "min_regions": QualityRules.min_regions}
    if run.get("Exclusions"):
        return run
    quality = Quality.from_facts(run["Facts"])
    rules = rules_in(settings)
    broken = volume_rules(quality, rules) if quality.volumes is not None else {}
    if run["Status"] == "excluded":
        freedom = quality.degrees_of_freedom
        too_few = freedom is not None and freedom < settings["min_dof"]
        return run | {"Exclusions": [Rule.DEGREES_OF_FREEDOM] if too_few else list(broken)}
    series = [folder / name for name in run["Outputs"] if name.endswith("_timeseries.tsv")]
    if quality.missing_regions and series and series[0].is_file():
        regions = series[0].read_bytes().partition(b"\n")[0].count(b"\t") + 1
        broken |= region_rules(regions - len(quality.missing_regions), regions, rules)
    if broken:
        run.update(Status="excluded", Reason=" ".join(broken.values()), Exclusions=list(broken))
    return run


def receipt(content: Json, folder: Path) -> Json:
    """A run's receipt, with the earlier result in it. `folder` holds the run's outputs."""
    current: dict[str, Any] = dict(content)
    if "Earlier" in content:
        current["Earlier"] = receipt(content["Earlier"], folder)
    if "Run" in content:
        current["Inputs"] = _fingerprint(content["Inputs"])
        current["Run"] = run_entry(content["Run"], folder)
    if "Run" in content and "Earlier" in content:  # In format 1, a failure named no atlas.
        current["Run"]["Atlas"] = current["Earlier"]["Run"]["Atlas"]
    return current


def _fingerprint(inputs: Json | None) -> Json | None:
    if not inputs or "Renderings" not in inputs:
        return inputs
    _format, series, _version, *circumstances, solver = inputs["Settings"]
    return {
        "settings": series | solver,
        "choices": {"space": inputs["Choices"][-1]["space"]},
        "circumstances": [1, *circumstances],
        "files": inputs["Files"],
        "alternatives": inputs["Renderings"],
    }


def receipt_path(folder: Path, run: str, atlas: str) -> Path | None:
    """A receipt of format 1, whose name has no atlas, if there is one for this atlas."""
    path = folder / f".{run}.json"
    try:
        content = receipt(read_json(path), folder)
    except (FileNotFoundError, ValueError):
        return None
    entry = content.get("Earlier", content)
    return path if "Run" in entry and entry["Run"]["Atlas"] == atlas else None


def with_facts_of_input(record: "RunRecord", run: Run) -> "RunRecord":
    """Fill in a reused result's missing facts from its unchanged input.

    Format 1 did not record the input's processing, and release 0.2.0 did not record the scanner.
    """
    if record.processing is None and all(path.exists() for path in run.paths[1:]):
        record = replace(record, processing=processing_of(run.paths))
    if all(path.exists() for path in run.sidecars):
        record = replace(record, scanner=scanner_of(run.sidecars))
    return record


def input_processing(record: "RunRecord", input_root: Path | None) -> Processing | None:
    """How a run's input was processed. Format 1 did not record it, so the input is read."""
    if record.processing is not None or input_root is None:
        return record.processing
    paths = [input_root / name for name in record.quality.source_files or ()]
    # Of XCP-D's sidecars, format 1 could take one that states neither the TR nor the denoising.
    if record.quality.repetition_time is None and any("_bold.json" in p.name for p in paths):
        return None
    try:
        return processing_of(paths) if paths else None
    except InputError:
        return None


def stored_means(arrays: dict[str, Array], quality: Quality) -> dict[str, Array]:
    """A QC file's arrays, or none if they cannot serve another denoising strategy."""
    if "raw" not in arrays or "filled" in arrays:
        return arrays
    if quality.empty_volumes:  # Format 1 did not store which volumes were empty.
        return {}
    return arrays | {
        "filled": np.ones(len(arrays["kept"])),
        "of_all_volumes": np.array([arrays["kept"].all()]),
        "coverage": arrays["coverage"].astype(float).round(6),  # 0.7 was stored as 0.69999999.
    }


def region_names(atlas: str, names: Sequence[str]) -> list[str]:
    """The header of a series from images. Format 1 had TemplateFlow's names for Schaefer's parcels.

    Some old names now mean another parcel, so only the whole old set is translated.
    """
    sizes = {f"Schaefer{size}": size for size in TEMPLATEFLOW_SIZES}
    if atlas not in sizes or not any("_Limbic_" in name for name in names):  # Now LimbicA and B
        return list(names)
    renamed = _schaefer_names(sizes[atlas])
    return [renamed[name] for name in names] if renamed.keys() == set(names) else list(names)


@cache  # Matching the parcels resamples a label image.
def _schaefer_names(size: int) -> dict[str, str]:
    try:
        return Schaefer(size).renamed()
    except Unavailable as error:
        log.warning("%s Until then, these outputs keep their uncorrected names.", error)
        return {}


def atlas_description(description: Json, name: str) -> dict[str, Any]:
    """Format 1 wrote `AtlasName` for `Name`."""
    current = dict(description)
    if "Name" in current:
        return current
    return {"Name": current.pop("AtlasName", name), **current}


def is_unsealed_page(path: Path, content: bytes) -> bool:
    """Whether an earlier release wrote this page. It has no seal, and is known by its title."""
    if path.name.startswith("sub-"):
        return f"<title>{path.stem}{_TITLE_END}".encode() in content
    return _TITLE_END.encode() in content[:4096]


def group_manifest(record: Json, path: Path) -> Json:
    """A group folder's manifest, read from `path`.

    Releases 0.1.0 and 0.2.0 recorded no checksums. The first listed its subfolders, and not the
    files in them, whose names follow from the analysis.
    """
    if "Files" in record:
        return {"Checksums": {}, **record}
    folder = path.parent
    entries = record["Entries"]
    names = [name for name in entries if name not in ("model", "connectivity")]
    if "model" in entries:
        names += ["model/model.json", "model/model.safetensors"]
    cohort = folder / "cohort.tsv"
    settings = folder / "settings.json"
    if "connectivity" in entries and cohort.is_file() and settings.is_file():
        atlas = read_json(settings)["Resolved"]["Atlas"]
        for person in read_table(cohort)["participant_id"]:
            stem = f"connectivity/{person}_atlas-{atlas}_meas-groupsem_relmat"
            names += [f"{stem}.tsv", f"{stem}.json"]
    figures = folder / "figures" / path.name
    if figures.is_file():
        names += [f"figures/{name}" for name in (path.name, *read_json(figures)["Entries"])]
    return {"Files": names, "Checksums": {}}


def is_of_earlier_release(settings: Json) -> bool:
    """Whether a settings.json is of a release whose methods were other than today's."""
    return settings.get("Versions", {}).get("bids_ecgcn", "").startswith(("0.1.", "0.2."))


def groups_analysed(resolved: Json) -> list[str]:
    """From `Resolved` in an analysis's settings.json. Format 1 knew only cases and controls."""
    return resolved.get("Groups") or [resolved[k] for k in ("Control", "Case") if k in resolved]


def model_record(record: Json, arrays: Mapping[str, Array]) -> tuple[Json, Mapping[str, Array]]:
    """A saved model's model.json and arrays."""
    record = {"OtherAtlases": [], "Features": [], "RegionNames": record["Regions"], **record}
    made = record["Participant"]
    if made["input"] == "images":
        record["Participant"] = {"motion_filter": False, **made}  # Release 0.1.0 had no filter.
        record["Regions"] = region_names(made["atlas"], record["Regions"])
        record["RegionNames"] = record["Regions"]
    if record["ModelVersion"] > 2:
        return record, arrays
    if record["ModelVersion"] == 2:
        record["State"] = {**record["State"], "Splines": [], "Neighbourhoods": []}
        record["State"]["Kind"] = FittedPlus.KIND
        return record, {**arrays, **_linear_head(arrays["graph/shifts"])}
    template = record["Parts"]["template"]
    typical = record["Parts"]["typical"]
    record |= {
        "State": {"Kind": VersionOne.KIND, **record["Parts"]["scorer"]},
        "Target": TwoGroups.kind,
        "LabelColumn": TwoGroups.column,
        "Order": [record["Control"], record["Case"]],
        "People": record["Cases"] + record["Controls"],
        "Typical": {
            "Similarity": typical["similarity"],
            "FewestVolumes": typical["fewest_volumes"],
            "MostMissingRegions": typical["most_missing"],
        },
    }
    renamed = {
        "cohort/norms": arrays[template["norms"]],
        "cohort/penalties": arrays[template["penalties"]],
        "cohort/pattern": arrays[typical["pattern"]],
    }
    return record, {**arrays, **renamed}


def _linear_head(shifts: Array) -> dict[str, Array]:
    """Version 2 had neither neighbourhoods nor a hidden layer."""
    columns = shifts.shape[1]
    return Head.linear(PhenotypeGraph(), shifts, np.zeros(columns), columns).arrays()


def phenotype_encoder(terms: Sequence[Term]) -> PhenotypeEncoder:
    """Versions 1 and 2 saved no encoder, so it is rebuilt from the terms of the predictor."""
    levels = {term.name: term.levels for term in terms}
    kinds = {name: ColumnKind.CATEGORY if levels[name] else ColumnKind.NUMBER for name in levels}
    return PhenotypeEncoder(kinds, levels, (*OF_SCANS, "protocol"))


def unrecorded_findings(record: Json) -> dict[str, Any]:
    """In version 2, only the verdict's statement said whether connectivity adds to `Features`."""
    if record["ModelVersion"] != 2 or not record["Features"]:
        return {}
    return {"ConnectivityAdds": record["BeatsChance"] and _ADDS_NOTHING not in record["Statement"]}


class _GraphCorrection(NamedTuple):
    """One graph convolution over the training subjects, which is added to the ridge's log odds.

    A person's state is their log odds and their principal components. Their edges to the training
    subjects are a Gaussian kernel of the components, times the phenotypes that they share.
    """

    positions: Array  # (training subject, component)
    memberships: Array  # (training subject, membership)
    logits: Array  # (training subject,)
    first: Array  # (own state + neighbours' state + 1, hidden)
    head: Array  # (hidden,)

    def __call__(self, states: Array, memberships: Array) -> tuple[Array, Array]:
        """Each person's correction, and its gradient by their state, through their edges too."""
        precision = 2 / max(self.positions.shape[1], 1)
        width = states.shape[1]
        closeness = states[:, 1:] @ self.positions.T - (self.positions**2).sum(axis=1) / 2
        weights = np.exp(precision * (closeness - closeness.max(axis=1, keepdims=True)))
        weights *= memberships @ self.memberships.T
        weights /= weights.sum(axis=1, keepdims=True)
        others = np.column_stack([self.logits, self.positions])
        around = weights @ others
        hidden = np.tanh(np.column_stack([states, around, np.ones(len(states))]) @ self.first)
        by_input = self.head * (1 - hidden**2) @ self.first.T
        by_own, by_around, _ = np.split(by_input, [width, 2 * width], axis=1)
        by_closeness = weights * (by_around @ others.T - np.vecdot(by_around, around)[:, None])
        by_own[:, 1:] += precision * by_closeness @ self.positions
        return hidden @ self.head, by_own


class _ForwardPass(NamedTuple):
    logits: Array
    features: Array  # (subject, feature): each pair's log correlation, then each edge's EC
    missing: Array  # (subject, feature)
    slopes: Array  # (subject, feature): the gradient of the log odds
    positions: Array


@dataclass(frozen=True, eq=False)
class VersionOne:
    """The predictor of a saved model of version 1, which is no longer trained.

    It is a kernel ridge on log correlation and EC, with a weight map for each membership of the
    phenotypes. A graph convolution over its training subjects then corrects the log odds.
    """

    template: Template | None  # None without EC
    adjustment: Adjustment
    spreads: Array  # (feature,)
    deviations: Array  # (feature,), in units of the spreads
    axes: Array  # (feature, component)
    graph: tuple[Term, ...]
    maps: Array  # (membership, feature)
    intercept: float
    network: _GraphCorrection | None
    stored: State

    KIND = "version 1"
    mean_outcome = np.nan
    networks = ()  # It flags its training scans itself.

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Its values hold the name of each array in its place."""
        arrays = state.arrays

        def term(own: Json) -> Term:
            return Term(own["name"], tuple(own["levels"]), tuple(own["knots"]), arrays[own["mean"]])

        def named(own: Json, *keys: str) -> list[Array]:
            return [arrays[own[key]] for key in keys]

        scorer = state.values
        encoder = scorer["encoder"]
        network = scorer["network"]
        template = encoder["views"]["template"]
        adjusted = encoder["adjustment"]
        sites = adjusted["sites"]
        return cls(
            template and Template(*named(template, "norms", "penalties")),
            Adjustment(
                arrays[adjusted["mean"]],
                tuple(map(term, adjusted["covariates"])),
                arrays[adjusted["slopes"]],
                sites and ComBat(term(sites["term"]), *named(sites, "shifts", "scales")),
            ),
            arrays[encoder["spreads"]],
            arrays[encoder["deviations"]],
            arrays[encoder["axes"]],
            tuple(map(term, encoder["terms"])),
            arrays[scorer["maps"]],
            scorer["intercept"],
            network
            and _GraphCorrection(
                *named(network["graph"], "positions", "memberships"),
                *named(network, "logits"),
                *named(network["layers"], "first", "head"),
            ),
            state,
        )

    def state(self) -> State:
        return self.stored

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.graph, *self.adjustment.terms)

    def edges(self, inputs: Inputs) -> Edges:
        return Edges(len(inputs.cohort.atlas.names), directed=self.template is not None)

    def predict(self, inputs: Inputs) -> Array:
        return sigmoid(self._forward(inputs).logits)

    def decisions(self, inputs: Inputs) -> Array:
        return self._forward(inputs).logits[:, None]

    def explain(self, inputs: Inputs) -> tuple[Array, Array, Array]:
        """The scores, their (subject, edge) gradients, and contributions to the log odds."""
        logits, features, missing, slopes, _ = self._forward(inputs)
        scores = sigmoid(logits)
        gradients = (scores * (1 - scores))[:, None] * slopes * self.deviations * ~missing
        shares = slopes * features
        edges = self.edges(inputs)
        if not self.template:
            return scores, gradients, shares
        pairs = edges.count // 2
        pair_of = edges.vectorize(Edges(edges.regions, False).matrices(np.arange(pairs)))
        # A pair's two directions split its contribution.
        shares = shares[:, pairs:] + shares[:, pair_of] / 2
        return scores, gradients[:, pairs:] + gradients[:, pair_of], shares

    def pairs(self, person: Inputs) -> Array:
        """One person's log correlations, whose training mean the model holds."""
        logs = _logs(person)[0]
        return Edges(len(logs), directed=False).vectorize(logs)

    def flags(self, person: Inputs) -> dict[str, str]:
        """Flag a scan that coincides with a training subject's stored principal components."""
        if not self.network or not self.axes.size:
            return {}
        distances = np.linalg.norm(self.network.positions - self._forward(person).positions, axis=1)
        if distances.min() < _SAME_PERSON:
            return {
                "in_training": "The model was trained on this scan, so the score tests nothing."
            }
        return {}

    def _forward(self, inputs: Inputs) -> _ForwardPass:
        logs = _logs(inputs)
        phenotypes = inputs.cohort.phenotypes
        values = Edges(logs.shape[1], directed=False).vectorize(logs)
        if self.template:
            weights = self.template.weights(np.nan_to_num(gram_matrices(logs)))
            weights = blank_missing(weights, ~np.isnan(np.einsum("nii->ni", logs)))
            values = np.hstack([values, self.edges(inputs).vectorize(weights)])
        features = np.nan_to_num(self.adjustment(values, phenotypes) / self.spreads)
        shared = [np.sqrt(_AGREEMENT) * term(phenotypes) for term in self.graph]
        memberships = np.column_stack([np.ones(len(logs)), *shared])
        logits = np.vecdot(features @ self.maps.T, memberships) + self.intercept
        states = np.column_stack([logits, features @ self.axes])
        correction = np.zeros(len(states))
        by_state = np.zeros_like(states)
        if self.network:
            correction, by_state = self.network(states, memberships)
        slopes = (1 + by_state[:, :1]) * memberships @ self.maps + by_state[:, 1:] @ self.axes.T
        return _ForwardPass(logits + correction, features, np.isnan(values), slopes, states[:, 1:])


def _logs(inputs: Inputs) -> Array:
    """(subject, region, region): the one view that a model of version 1 has."""
    log = matrix_log if inputs.cohort.precomputed else log_correlation
    return np.array(inputs.compute.map(log, inputs.cohort.series))
