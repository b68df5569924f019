import pandas as pd
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.diagnoses import read_outcomes
from bids_ecgcn.settings.group import TargetSettings


def read_diagnoses(people, column=None, case=None, control=None):
    return read_outcomes(people, TargetSettings(label_column=column, case=case, control=control))


def table(**columns):
    return pd.DataFrame(columns, dtype="str").rename(index=lambda row: f"sub-{row}")


@pytest.mark.parametrize("control", ["control", "HC", "Healthy Control", "TD", "None"])
@pytest.mark.parametrize("name", ["group", "Diagnosis", "DX", "DX_GROUP"])
def test_a_plain_control_needs_no_flag(name, control):
    found = read_diagnoses(table(**{name: ["MDD", control, "mdd", None]}), None, None, None)
    assert (found.column, *found.names) == (name, control, "MDD")
    assert found.values == {"sub-0": 1, "sub-1": 0, "sub-2": 1}
    assert found.left_out == {"sub-3": f"no {name} in the participants table"}


@pytest.mark.parametrize(
    ("labels", "case", "control", "expected"),
    [
        (["1", "2", "1.0"], "2", "1", [0, 1, 0]),
        (["1", "2"], "1", None, [1, 0]),
        (["a", "b"], None, "A", [0, 1]),
        (["MDD", "NA"], "MDD", "NA", [1, 0]),
        (["MDD", "HC", "NA"], None, None, [1, 0, None]),
        (["MDD", "HC", "BD"], "bd", None, [None, 0, 1]),
        (["MDD", "HC", "BD"], "MDD", "BD", [1, None, 0]),
    ],
)
def test_flags_choose_and_everyone_is_accounted_for(labels, case, control, expected):
    people = table(arm=labels)
    found = read_diagnoses(people, "Arm", case, control)
    assert [found.values.get(person) for person in people.index] == expected
    assert set(found.left_out) == set(people.index) - set(found.values)
    assert all(people["arm"][person] in why for person, why in found.left_out.items())


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"group": ["0", "1"]}, {}, r"0 \(1\), 1 \(1\).*--case and --control"),
        ({"group": ["MDD", "BD"]}, {}, "--case and --control"),
        ({"group": ["HC", "control"]}, {}, "--case and --control"),
        ({"group": ["HC", "NA"]}, {}, "--case and --control"),
        ({"group": ["MDD", "HC", "BD"]}, {}, "--case and --control"),
        ({"group": ["MDD", "mdd"]}, {}, "Two labels are needed"),
        ({"group": [None, None]}, {}, "holds nothing"),
        ({"group": ["MDD", "HC"]}, {"case": "MD"}, "Nobody has the label 'MD'"),
        ({"group": ["MDD", "HC"]}, {"case": "hc", "control": "HC"}, "both name HC"),
        ({"group": ["MDD", "HC"], "dx": ["HC", "MDD"]}, {}, "group, dx.*--label-column"),
        ({"age": ["20", "30"]}, {}, "only age.*--label-column"),
    ],
)
def test_nothing_is_guessed(columns, flags, message):
    with pytest.raises(InputError, match=message):
        read_diagnoses(table(**columns), **flags)
