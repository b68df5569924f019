"""Read what a saved model needs to know of new people from their participants table."""

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.store.saved_model import SavedModel


def known_to(model: SavedModel, table: pd.DataFrame) -> pd.DataFrame:
    """The model's phenotypes and own measures, with each category spelt as in training."""
    if absent := [name for name in model.training.features if not has_column(table, name)]:
        raise InputError(
            f"The model was trained with the measures {listing(absent)}. Add them to the "
            "participants table, or to a table in phenotype/."
        )
    columns = {name: _numbers(table, name) for name in model.training.features}
    for term in model.parts.fitted.terms:
        if not has_column(table, term.name):
            continue
        if term.knots:
            columns[term.name] = _numbers(table, term.name)
        else:
            spellings = {label_key(level): level for level in term.levels}
            values = column(table, term.name, categorical=True)
            columns[term.name] = values.map(label_key, na_action="ignore").map(spellings)
    return pd.DataFrame(columns, table.index)


def _numbers(table: pd.DataFrame, name: str) -> pd.Series:
    values = column(table, name)
    if values.notna().any() and not pd.api.types.is_numeric_dtype(values):
        raise InputError(
            f"The model takes {name} as a number, but the participants table has "
            f"{listing(values.dropna().unique(), 3)}. Give numbers, or n/a."
        )
    return values.astype(float)
