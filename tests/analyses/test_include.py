"""`--include`, from its grammar to cohort.tsv."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.cohort.enrolment import not_included
from bids_ecgcn.core.data import Scan
from bids_ecgcn.core.errors import InputError
from tests.studies import brains

IDS = [f"sub-{n}" for n in range(1, 6)]
TABLE = pd.DataFrame(
    {
        "Age in months": ["120", "216", "300", "n/a", "600"],
        "Gender": ["female", "M", "F", "male", "f"],
        "SITE_ID": ["UM_1", "NYU", "Rock and Roll", "NYU", "UM_1"],
        "Full IQ": ["99,5", "70", "-9999", "120", "85"],
        "dx": ["Alzheimer's", "HC", "HC", "Parkinson's", "HC"],
        "func_mean_fd": ["0.9", "0.1", "0.9", "0.9", "0.9"],
    },
    IDS,
)
RECORDED = pd.DataFrame({"mean_fd": [0.2, np.nan, 0.21, 0.05, 0.3]}, IDS)
SCANS = {
    row: [Scan({}, np.arange(30.0 * n).reshape(-1, 3), 2.0, censored_volumes=10)]
    for n, row in enumerate(IDS, 1)
}


def kept(*texts):
    left_out = not_included(texts, TABLE, RECORDED, SCANS, {})
    return "".join(row[-1] for row in IDS if row not in left_out)


@pytest.mark.parametrize(
    ("text", "people"),
    [
        ("mean_fd <= 0.2", "124"),
        ("Mean FD\u22640,2", "124"),
        ("func_mean_fd < 0.5", "2"),
        ("age >= 18", "235"),
        ("18 <= age < 50", "23"),
        ("18 > AGE", "1"),
        ("age in months < 250", "12"),
        ("sex = Female", "135"),
        ("gender != f", "24"),
        ("site == um 1", "15"),
        ("site not in ['NYU', \"Rock and Roll\"]", "15"),
        ("site IN NYU,UM_1 and full_iq > 80", "145"),
        ("dx in Alzheimer's, Parkinson's", "14"),
        ("dx == HC or `Full IQ` > 100 & sex == M", "2345"),
        ("full iq != 70", "145"),
        ("full iq != n/a", "1245"),
        ("full iq in 70, n/a", "23"),
        ("participant_id not in 2, sub-3", "145"),
        ("volumes >= 30", "345"),
        ("seconds < 40", "1"),
        ("censored_percent <= 20%", "45"),
    ],
)
def test_conditions_as_people_type_them(text, people):
    assert kept(text) == people


def test_everyone_must_meet_all_conditions_and_is_told_the_first_they_fail():
    left_out = not_included(["age > 12", "sex == F"], TABLE, RECORDED, SCANS, {})
    assert {row: reason for row, (_, reason) in left_out.items()} == {
        "sub-1": 'Excluded by --include "age > 12": age is 10 years.',
        "sub-4": 'Excluded by --include "age > 12": age is not known.',
        "sub-2": 'Excluded by --include "sex == F": sex is M.',
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("handedness == R", "no column 'handedness'.*Full IQ.*mean_fd"),
        ("site != UM1x", "no value 'UM1x'; it has NYU"),
        ("site == NYU, UM_1", "no value"),
        ("participant_id != 9", "no value 'sub-9'"),
        ("site > 2", "holds labels"),
        ("mean_fd < low", "holds numbers"),
        ("mean_fd < 0.1 + 0.1", "holds numbers"),
        ("age", "in quotes"),
        ("age => 18", "=> is not a comparison; write >=.$"),
        ("mean_fd =< 0.2", "=< is not a comparison; write <=.$"),
        ("sex == M, mean_fd < .2", "A comma cannot join"),
        ("age <", "and a value"),
        ("site == NYU or UM_1", "cannot read"),
        ("(sex == F or age < 9) and age > 3", "brackets"),
        ("len(site) > 2", "no column"),
    ],
)
def test_what_cannot_be_meant_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        kept(text)


@given(st.lists(st.sampled_from([*"<>=!(),'& ", "age", "sex", " in ", " or ", "18", "F", "n/a"])))
def test_any_text_selects_or_gets_one_line(words):
    try:
        assert set(kept("".join(words))) <= set("12345")
    except InputError as error:
        assert "\n" not in str(error)


def test_the_reason_is_in_the_cohort_table_and_the_methods(new_study):
    study = new_study.extract(brains(24)).describe(group=["MDD", "HC"] * 12, age=range(10, 34))
    assert study.group("--models", "pearson+ridge", "--include", "age >= 14", "runs == 1") == 0
    cohort = study.read("cohort")
    assert cohort["included"].tolist() == [False] * 4 + [True] * 20
    assert cohort.at[0, "reason"] == 'Excluded by --include "age >= 14": age is 10 years.'
    assert set(study.read("predictions")["participant_id"]) == set(cohort["participant_id"][4:])
    assert "age >= 14" in (study.folder / "methods.md").read_text().partition("## Commands")[0]
    assert study.group("--include", "age > 90") == 2
