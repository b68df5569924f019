"""A study's baselines, trained on everyone so that they can be saved with its model."""

from dataclasses import replace

import numpy as np

from bids_ecgcn.analyses.study import Study
from bids_ecgcn.cohort.phenotypes import encoder_of
from bids_ecgcn.core.data import Array
from bids_ecgcn.models.adjustment import MIN_MEMBERS, Term, usable
from bids_ecgcn.models.base import Fitted, Inputs, Split
from bids_ecgcn.models.baselines import Cpm, Demographics
from bids_ecgcn.models.linear import Ridge
from bids_ecgcn.models.plus.training import Plus
from bids_ecgcn.store.baselines import Baselines


def baselines_of(study: Study) -> Baselines:
    """Those of the other models that can be saved, each trained on the whole cohort."""
    inputs = study.inputs
    split = Split(np.arange(len(inputs)), study.target, study.seed)
    shareable = _without_rare_regions(inputs)
    fitted: dict[str, Fitted] = {}
    for name, model in list(study.models.items())[1:]:
        if type(model) is Plus:  # It leaves out rare regions itself.
            if not (model.borrows and inputs.borrowed):  # A baseline holds no other model.
                fitted[name] = model.fit_once(inputs, split)
        elif isinstance(model, Ridge | Cpm) and not model.transductive:
            fitted[name] = model.fit_once(shareable, split)
        elif isinstance(model, Demographics):
            fitted[name] = model.fit(inputs, split).shareable(inputs, study.target)
    terms = usable(Term.of(column) for _, column in inputs.cohort.phenotypes.items())
    encoder = encoder_of(study.cohort, study.design, study.target.column)
    return Baselines(fitted, encoder.only(terms))


def _without_rare_regions(inputs: Inputs) -> Inputs:
    """Blank regions in the first atlas, until no connection belongs to only a few people."""
    present = inputs.connectomes.present.astype(np.float32)
    counts = present.T @ present
    kept = np.ones(len(counts), bool)
    for region in np.argsort(counts.diagonal(), kind="stable"):
        shared = counts[region, kept]
        kept[region] = not ((shared > 0) & (shared < MIN_MEMBERS)).any()
    if kept.all():
        return inputs
    cohort = inputs.cohort
    mask: Array = np.outer(kept, kept) if cohort.precomputed else kept
    first = replace(cohort.atlases[0], series=[np.where(mask, x, np.nan) for x in cohort.series])
    return replace(inputs, cohort=replace(cohort, atlases=(first,)))
