"""Cross-validate a study's models, and judge each of them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_ecgcn.analyses.prediction.study import Study
from bids_ecgcn.core.resumable import Store
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.permutation import Null, permutation_test, permutations_for
from bids_ecgcn.evaluation.verdict import Verdict, judge
from bids_ecgcn.models.demographics import Demographics
from bids_ecgcn.models.registry import FEATURES_ALONE
from bids_ecgcn.report.verdict import statement

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Analysis:
    study: Study
    evaluations: Sequence[Evaluation]  # The primary model's first
    nulls: Mapping[str, Null]
    verdicts: Mapping[str, Verdict]
    unadapted: Evaluation  # The primary model's, before any --adapt-to-site

    @classmethod
    def run(
        cls, study: Study, permutations: int | None, seed: int, store: Store | None = None
    ) -> Self:
        """Every model gets the same folds, and any permutations are the same too."""
        inputs, target = study.sample.inputs, study.sample.target
        inputs.run_on(inputs.compute.with_device_resolved())
        evaluations, unadapted, nulls = [], [], {}
        for name, model in study.models.items():
            plain = evaluate(name, model, inputs, study.folds, target, store)
            unadapted.append(plain)
            adaptation = study.adaptation
            evaluations.append(adaptation.of_folds(plain, inputs.groups) if adaptation else plain)
            _announce(evaluations[-1])
            count = permutations_for(model, len(inputs), permutations)
            if count:
                nulls[name] = permutation_test(
                    plain, inputs, study.confounds.batch, count, seed, store
                )
                log.info("%s: p = %.3g by %d permutations", name, nulls[name].p, count)
                if nulls[name].too_few:
                    log.warning("So few --permutations cannot give p < 0.05; take 100 or more.")
            inputs.forget()

        # Whether imaging beats demographics is stated even when that model was not asked for.
        by_model = {each.model: each for each in evaluations}
        demographics = by_model.get(Demographics())
        if not Demographics.columns(inputs):
            demographics = None
        elif demographics is None:
            demographics = evaluate("demographics", Demographics(), inputs, study.folds, target)
        verdicts = {
            each.name: judge(
                each,
                study.confounds,
                nulls.get(each.name),
                demographics,
                by_model.get(FEATURES_ALONE),
            )
            for each in evaluations
        }
        for each in evaluations:
            if each.model.uses_imaging or each is evaluations[0]:
                said = statement(verdicts[each.name], target)
                log.info("Verdict on %s: %s. %s", each.name, verdicts[each.name].finding, said)
        return cls(study, evaluations, nulls, verdicts, unadapted[0])


def _announce(evaluation: Evaluation) -> None:
    name, found = evaluation.name, evaluation.headline
    metric = evaluation.target.headline_title
    if np.isnan(found.low):
        log.warning("%s has no %s to rely on: under 2 folds can give one.", name, metric)
    else:
        figures = f"{found.mean:.3f} (95% interval {found.low:.3f} to {found.high:.3f})"
        log.info("%s: %s %s, %s", name, metric, figures, evaluation.inference)
    notes = Counter(note for fit in evaluation.fits for note in fit.notes)
    for note, count in notes.most_common(3):
        log.warning("  In %d of %d folds: %s", count, len(evaluation.folds), note)
