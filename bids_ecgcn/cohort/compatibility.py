"""Whether two cohorts' data and targets are alike, so that their models can be used together.

A cohort is given as its `TrainingRecord` and its `Target`, whether or not it has a model yet.
"""

from bids_ecgcn.cohort.scoring import series_differences
from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.inputs.phenotypes.columns import label_key, name_key
from bids_ecgcn.inputs.phenotypes.diagnoses import CONTROLS
from bids_ecgcn.inputs.processing import unlike_training
from bids_ecgcn.store.saved_model import TrainingRecord


def mismatch(
    there: TrainingRecord, their_target: Target, here: TrainingRecord, target: Target
) -> str | None:
    """Why a model that was trained `there` does not go with `here`, as a clause; or None."""
    return data_mismatch(there, here) or target_mismatch(their_target, target)


def data_mismatch(there: TrainingRecord, here: TrainingRecord) -> str | None:
    """The same for the data alone. The regions may be in another order."""
    kinds = ["matrices" if "input_matrix" in each.settings else "series" for each in (there, here)]
    if kinds[0] != kinds[1]:
        return f"the input is {kinds[0]} there, but {kinds[1]} here"
    if list(there.regions) != list(here.regions):
        return f"the atlas is {listing(there.regions)} there, but {listing(here.regions)} here"
    for atlas, regions in there.regions.items():
        odd = sorted(set(regions) ^ set(here.regions[atlas]))
        if odd:
            return f"the regions differ, and only one of them has {listing(odd)}"
    if there.settings.get("other_atlases", {}) != here.settings.get("other_atlases", {}):
        return "a further atlas has the same name, but other contents"
    differences = series_differences(there.settings, here.settings)
    if differences:
        return f"the data were prepared in another way: there {differences}"
    steps = unlike_training(*(each.settings.get("input_processing", {}) for each in (there, here)))
    return f"the input was processed in another way: {steps}" if steps else None


def target_mismatch(there: Target, here: Target) -> str | None:
    """The same for what is predicted. The groups may be in another order: see `group_order`."""
    if there.kind != here.kind:
        return f"the target is {there.kind} there, but {here.kind} here"
    same_column = name_key(there.column) == name_key(here.column)
    if not isinstance(here, Groups):
        return (
            None if same_column else f"the outcome is {there.column} there, but {here.column} here"
        )
    order = group_order(there, here)
    groups = f"the groups are {listing(there.names)} there, but {listing(here.names)} here"
    if order is None:
        return groups
    # 1 is a patient in one table, and a control in another.
    if all(label_key(name).isdigit() for name in here.names):
        if not same_column:
            return f"the groups are codes, of {there.column} there but of {here.column} here"
        if order != sorted(order):
            return f"{groups}, and codes may mean something else in each table"
    return None


def group_order(there: Target, here: Target) -> list[int] | None:
    """The position `there` of each group `here`, or None if they are other groups.

    Case and spacing do not count, and all plain words for controls, such as HC, mean the same. Of
    two groups, [1, 0] says that cases and controls are swapped, so that log odds change their sign.
    """
    for key in (label_key, _meaning):
        theirs = list(map(key, there.names))
        ours = list(map(key, here.names))
        if sorted(theirs) == sorted(ours) and len(set(ours)) == len(ours):
            return [theirs.index(each) for each in ours]
    return None


def _meaning(group: str) -> str:
    """A group may pool labels, as "HC or TD" does."""
    labels = group.split(" or ")
    keys = {"control" if name_key(label) in CONTROLS else label_key(label) for label in labels}
    return " or ".join(sorted(keys))
