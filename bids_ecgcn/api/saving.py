"""An estimator's model as the files of a saved model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bids_ecgcn.cohort.scoring import InputSchema
from bids_ecgcn.connectivity.group_sem import Template
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_bytes
from bids_ecgcn.core.target import Target
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.models.plus.typical import Typical
from bids_ecgcn.store.saved_model import (
    ARRAYS,
    NOTICE,
    RECORD,
    ModelParts,
    TrainingRecord,
    write_model,
)

Files = Mapping[str, bytes]  # By name


def files_of(
    name: str,
    fitted: FittedPlus,
    inputs: Inputs,
    target: Target,
    schema: InputSchema,
    activation: Array | None,
) -> Files:
    """Of a model that was just fitted on `inputs`."""
    regions = {atlas: list(own) for atlas, own in schema.regions.items()}
    first = next(iter(regions))
    training = TrainingRecord(
        settings={"input": "arrays", "atlas": first},
        regions=regions,
        names=regions[first],
        features=list(schema.features),
        tasks=[],
        repetition_times=[],
        ec_alpha=inputs.settings.ec_alpha,
        simulated=False,
    )
    about = {"Model": name, "FittedInPython": True, **target.record, "Order": target.names}
    about |= {"BeatsChance": False, **training.record()}
    pairs = inputs.connectomes.views(fitted.encoder.ordered)["pearson"]
    typical = Typical.of(inputs.cohort.series, pairs)
    no_template = Template(np.empty((0, 0)), np.empty(0))
    parts = ModelParts(fitted, no_template, typical, schema.encoder.only(fitted.terms), activation)
    files: dict[Path, bytes] = {}
    write_model(Path(), about, parts, write=files.__setitem__)
    return {path.name: content for path, content in files.items()}


def files_in(folder: Path) -> Files:
    paths = [folder / name for name in (ARRAYS, NOTICE, RECORD)]
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def save(files: Files, folder: Path, overwrite: bool) -> None:
    there = files_in(folder)
    if not overwrite and any(files.get(name) != content for name, content in there.items()):
        raise InputError(
            f"{folder} holds another model, or a {NOTICE}. Choose a new folder, or give "
            "overwrite=True."
        )
    for name, content in files.items():
        write_bytes(folder / name, content)
