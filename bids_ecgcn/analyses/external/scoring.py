"""Score everyone with the saved model, one at a time and as the participant level does."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Scan, take_regions
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.inputs.processing import check_like_training
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.participant import OF_ATLAS
from bids_ecgcn.store import new_people
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import AtlasScans, ParticipantOutputs

# Recorded with a cohort's settings, and compared in ways of their own
_NOT_SETTINGS = ("input_processing", "input_matrix", "other_atlases")
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ModelsAtlas:
    """Everyone's runs in one of the model's atlases."""

    scans: Mapping[str, Sequence[Scan]]
    order: Array  # Where each of the model's regions is in them

    def runs(self, row: str) -> list[Scan]:
        """Of a person, or of one session."""
        person, _, session = row.partition("_ses-")
        own = [s for s in self.scans[person] if not session or s.entities.get("ses") == session]
        return [replace(scan, series=take_regions(scan.series, self.order)) for scan in own]


def checked_atlases(model: SavedModel, outputs: ParticipantOutputs) -> list[ModelsAtlas]:
    """Refuse outputs that were not prepared as the model's were. They may have more atlases."""
    trained, made = model.training.settings, outputs.settings
    everything = [AtlasScans(outputs.atlas, outputs.scans), *outputs.other_atlases]
    given = {each.atlas.name: each for each in everything}
    new_people.check_kind(model, "This cohort's input", made.get("input_matrix"))
    asked = {key: value for key, value in made.items() if key not in _NOT_SETTINGS}
    if trained["atlas"] in made.get("other_atlases", ()):
        asked = {key: value for key, value in asked.items() if key not in OF_ATLAS}
    new_people.check_settings(trained, asked)
    new_people.check_atlases(model, given)
    check_like_training(trained.get("input_processing", {}), made.get("input_processing", {}))
    atlases = []
    for name, regions in model.training.regions.items():
        new_people.check_settings(_fingerprint(trained, name), _fingerprint(made, name))
        order = new_people.positions(regions, given[name].atlas.columns, "This cohort", known=True)
        atlases.append(ModelsAtlas(dict(given[name].scans), order))
    return atlases


def _fingerprint(settings: Mapping[str, Any], atlas: str) -> dict[str, str]:
    first = {settings["atlas"]: settings.get("atlas_fingerprint")}
    found = (first | settings.get("other_atlases", {}))[atlas]
    return {"atlas_fingerprint": found} if found else {}


@dataclass(frozen=True, eq=False)
class Scores:
    ids: pd.Index
    unadapted: Array
    values: Array
    flags: list[dict[str, str]]  # Each row's reasons to doubt its score
    adapted: Array  # (row,): whether its site's shift was removed
    pairs: Array  # (row, pair): the connectivity

    @classmethod
    def of(
        cls,
        model: SavedModel,
        table: pd.DataFrame,
        atlases: Sequence[ModelsAtlas],
        simulated: bool,
        compute: Compute,
    ) -> Self:
        known = new_people.stated_in(model, table)
        if note := model.parts.phenotypes.note_on_sites(known):
            log.warning("%s", note)

        def score(row: str) -> tuple[Array, dict[str, str], Array]:
            scans = [atlas.runs(row) for atlas in atlases]
            person = new_people.new_person(model, known.loc[[row]], scans)
            flags = new_people.flags_of(model, person, scans[0], simulated)
            return model.parts.fitted.predict(person), flags, model.pairs(person)

        found = compute.map(score, list(table.index), "Scoring")
        scores, flags, pairs = zip(*found, strict=True)
        if model.training.settings["input"] == "parcellated":
            model.parts.typical.check_order(np.array(pairs))
        values, adapted = np.concat(scores), np.zeros(len(scores), bool)
        return cls(table.index, values, values, list(flags), adapted, np.array(pairs))

    def __getitem__(self, ids: pd.Index) -> Self:
        rows = self.ids.get_indexer(ids)
        flags = [self.flags[row] for row in rows]
        before, after = self.unadapted[rows], self.values[rows]
        return type(self)(ids, before, after, flags, self.adapted[rows], self.pairs[rows])

    @property
    def inference(self) -> str:
        return "transductive" if self.adapted.any() else "inductive"

    def adapted_to(
        self, sites: pd.Series, labels: Array, families: Array, model: SavedModel, how: Adaptation
    ) -> Self:
        """`sites` is missing for whoever is not at a new site, and `labels` where unknown."""
        members = list(sites.groupby(sites).indices.values())
        how.check(labels[own] for own in members)
        values, adapted, fitted = self.values.astype(float), self.adapted.copy(), model.parts.fitted
        # Of a number it is the training mean, as features and memberships are centred there.
        mean = fitted.link.intercept[0] if isinstance(fitted, FittedPlus) else np.nan
        for own in members:
            values[own] = how(values[own], mean, labels[own], families[own])
            adapted[own] = how.applies(labels[own])
        return replace(self, values=values, adapted=adapted)
