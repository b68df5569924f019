"""Write the cohort's group EC and its directions, each with a sidecar that says what it holds."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn import __version__
from bids_ecgcn.connectivity.series import blank_missing
from bids_ecgcn.core.data import Atlas
from bids_ecgcn.core.tables import write_matrix
from bids_ecgcn.evaluation.direction import FDR, Directions
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.store.schema import sections, write_result


def write_group_ec(folder: Path, inputs: Inputs, atlas: Atlas) -> dict[str, Any]:
    """Write each subject's share of Eq. 1, solved over the whole cohort. Returns its facts."""
    solution = inputs.connectomes.ec
    regions = len(atlas.names)
    ids = inputs.cohort.ids
    facts = {
        "Alpha": inputs.settings.ec_alpha,
        "DualityGap": float(f"{solution.duality_gap:.3g}"),
        "Converged": solution.duality_gap <= inputs.settings.ec_tolerance,
        "Density": np.count_nonzero(solution.template.norms) / (regions * (regions - 1)),
    }
    sidecar = sections()["groupsem"] | {"Software": f"bids_ecgcn {__version__}"} | facts
    for subject, weights, present in zip(
        ids, solution.weights, inputs.connectomes.present, strict=True
    ):
        path = folder / "connectivity" / f"{subject}_atlas-{atlas.name}_meas-groupsem_relmat.tsv"
        write_matrix(path, blank_missing(weights, present), atlas.names, sidecar)
    return facts


def write_orientation(folder: Path, directions: Directions, atlas: Atlas) -> dict[str, Any]:
    """Write `orientation.tsv`, and return the facts in its sidecar."""
    names = np.array(atlas.names, object)
    columns = {"source": names[directions.sources], "target": names[directions.targets]}
    columns |= {name: getattr(directions, name) for name in ("evidence", "q", "oriented", "t", "p")}
    figures = {
        "FalseDiscoveryRate": FDR,
        "Pairs": len(directions.q),
        "Oriented": directions.oriented.sum(),
        "InputSkew": directions.skew,
        "InputSkewP": directions.skew_p,
        "SplitHalfAgreement": directions.halves_agree,
        "SplitHalfAgreementWhereOriented": directions.halves_agree_oriented,
    }
    facts = {name: value for name, value in figures.items() if np.isfinite(value)}
    table = pd.DataFrame(columns).sort_values("t", ascending=False, kind="stable")
    write_result(folder, "orientation", table, **facts)
    return facts
