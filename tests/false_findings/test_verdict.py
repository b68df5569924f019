"""Something else passes for the diagnosis, or one person is on both sides of a split."""

import numpy as np
import pytest

from tests.studies import brains, ids

ILL = np.arange(40) % 2 == 1
GROUP = np.where(ILL, "patient", "control")


def linked(series, strengths):
    """Region 1 drives region 4, by each person's strength."""
    for each, strength in zip(series, strengths, strict=True):
        each[:, 4] += strength * each[:, 1]
    return series


def test_shorter_scans_are_confounded_everywhere(new_study, capsys):
    series = [each[:60] if ill else each for each, ill in zip(brains(40, 400), ILL, strict=True)]
    study = new_study.extract(series).describe(group=GROUP)
    assert study.group("--models", "ecgcn-plus", "tangent+ridge", "demographics") == 0
    verdicts = study.read("verdicts").set_index("model")
    assert verdicts.loc["tangent+ridge", "auc"] > 0.8, "the scan's length does fool this model"
    assert verdicts.loc["demographics", "auc"] == 1
    assert set(verdicts["verdict"]) == {"confounded"} and set(verdicts["confounded_by"]) == {
        "volumes"
    }
    assert not verdicts[["beats_chance", "beats_demographics"]].fillna(False).any(axis=None)
    assert not study.read("relevance")["discriminant"].any()
    assert study.read("demographics").set_index("variable").loc["volumes", "case_mean"] == 60
    saved = study.record("model/model.json")
    assert (saved["Verdict"], saved["BeatsChance"]) == ("confounded", False)
    assert "Verdict on ecgcn-plus: confounded" in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["repetition_time", "runs", "protocol", "missing_regions"])
def test_any_difference_in_acquisition_is_named(new_study, variable):
    for name, series, ill in zip(ids(40), linked(brains(40, 240), ILL), ILL, strict=True):
        if variable == "repetition_time":
            new_study.add(name, series, tr=4.0 if ill else 2.0)
        elif variable == "runs" and ill:
            new_study.add(f"{name}_task-rest_run-1", series[:120])
            new_study.add(f"{name}_task-rest_run-2", series[120:])
        elif variable == "protocol":
            new_study.add(f"{name}_task-rest_acq-{'mb' if ill else 'sb'}", series)
        else:  # As many are missing in both groups, but not the same ones.
            series[:, 7 + ill] *= variable != "missing_regions"
            new_study.add(name, series)
    verdict = new_study.extract().describe(group=GROUP).verdict()
    assert verdict["auc"] > 0.9
    assert (verdict["verdict"], verdict["confounded_by"]) == ("confounded", variable)


def test_a_site_for_each_diagnosis_or_a_phenotype_for_one(new_study):
    study, age = new_study.extract(linked(brains(40), ILL)), np.linspace(20, 60, 40)
    assert study.describe(group=GROUP, age=age).verdict()["verdict"] == "shown"
    verdict = study.describe(group=GROUP, site=np.where(ILL, "clinic", "campus")).verdict()
    assert (verdict["verdict"], verdict["confounded_by"]) == ("confounded", "site")
    assert "site" in verdict["statement"]


def test_age_and_sex_of_patients_alone_stay_out_of_the_graph(new_study):
    age, sex = np.where(ILL, 30 + np.arange(40) / 20, np.nan), np.where(ILL, "F", None)
    study = new_study.extract(brains(40)).describe(group=GROUP, age=age, sex=sex)
    verdict = study.verdict(model="ecgcn")
    assert verdict["auc"] < 0.8 and study.record()["Resolved"]["Phenotypes"] == []
    assert (verdict["verdict"], verdict["confounded_by"]) == ("confounded", "age sex")


def test_a_partial_confound_is_told_from_a_real_effect(new_study):
    count = 120
    north = np.arange(count) < count / 2
    ill = north ^ (np.arange(count) % 7 == 0)
    study = new_study.extract(linked(brains(count, 80), north))
    site, group = np.where(north, "north", "south"), np.where(ill, "patient", "control")
    verdict = study.describe(group=group, site=site).verdict()
    assert verdict["ci_low"] > 0.5 and verdict["verdict"] == "not shown"
    assert verdict["auc_adjusted"] == pytest.approx(0.5, abs=0.15)
    # The same scans, where the label is the real effect and the site only goes with it.
    site, group = np.where(ill, "north", "south"), np.where(north, "patient", "control")
    assert study.describe(group=group, site=site).verdict()["verdict"] == "shown"


def test_sessions_are_pooled_only_on_request(new_study, capsys):
    before, after = brains(40), linked(brains(40, seed=1), 2 * ILL)
    for n, name in enumerate(ids(40)):
        new_study.add(f"{name}_ses-pre", before[n])
        if ILL[n]:
            new_study.add(f"{name}_ses-post", after[n])
    study = new_study.extract().describe(group=GROUP)
    assert study.group() == 2
    assert "--session-label post pre" in capsys.readouterr().err
    assert study.verdict("--session-label", "pre")["verdict"] == "not shown"
    pooled = study.verdict("--session-label", "pre", "post")
    assert pooled["verdict"] == "confounded" and "runs" in pooled["confounded_by"]


def test_near_copies_share_a_fold_or_are_left_out(new_study):
    series = brains(24)
    series[2], series[4], series[5] = series[0][1:], series[0].round(1), series[6][:-3]
    study = new_study.extract(series).describe(group=GROUP[:24])
    study.verdict("--repeats", 4)
    cohort = study.read("cohort").set_index("participant_id")
    assert cohort["identical_to"].dropna().to_dict() == {
        "sub-000": "sub-002 sub-004",
        "sub-002": "sub-000 sub-004",
        "sub-004": "sub-000 sub-002",
        "sub-005": "sub-006",
        "sub-006": "sub-005",
    }
    assert cohort.index[~cohort["included"]].tolist() == ["sub-005", "sub-006"]
    assert cohort.loc["sub-005", "reason"] == "the same scan as sub-006, whose group differs"
    assert (study.folds[["sub-000", "sub-002", "sub-004"]].nunique(axis=1) == 1).all()


def test_rescans_under_new_ids_share_a_fold(new_study):
    series = [each for seed in (0, 1) for each in brains(20, 300, 24, seed, individual=1)]
    study = new_study.extract(series).describe(group=GROUP)
    assert study.verdict()["verdict"] == "not shown"
    folds = study.folds.to_numpy()
    assert (folds[:, :20] == folds[:, 20:]).all()
    assert study.read("cohort")["identical_to"].tolist() == ids(40)[20:] + ids(20)


def test_a_family_column_counts_unasked(new_study, capsys):
    study, family = new_study.extract(brains(40)), np.arange(40) % 20
    study.describe(group=GROUP, Family_ID=family, family_history=np.resize(["yes", "no", "no"], 40))
    study.verdict("--repeats", 3)
    assert (study.folds.to_numpy()[:, :20] == study.folds.to_numpy()[:, 20:]).all()
    study.verdict("--keep-together", "none")
    assert (study.folds.to_numpy()[:, :20] != study.folds.to_numpy()[:, 20:]).any()
    assert study.describe(group=GROUP, family=np.resize(["yes", "no", "no"], 40)).group() == 2
    assert "--keep-together none" in capsys.readouterr().err


def test_the_motion_limit_applies_to_motion_in_the_table(new_study):
    motion = np.where(np.arange(40) < 4, 0.3, 0.1)
    study = new_study.extract(brains(40), max_mean_fd=0.2).describe(group=GROUP, mean_fd=motion)
    study.verdict()
    left_out = study.read("cohort").query("not included")
    assert left_out["participant_id"].tolist() == ids(4)
    assert left_out["reason"].str.contains("0.3 mm .* --max-mean-fd 0.2").all()


def test_repeated_labels_are_pooled(new_study):
    study = new_study.extract(brains(40)).describe(dx=np.arange(40) % 4)
    study.verdict("--case", 1, "--case", 3, "--control", 0)
    assert study.read("cohort")["truth"].fillna(-1).tolist() == [0, 1, -1, 1] * 10
    assert study.record()["Resolved"]["Case"] == "1 or 3"


def test_a_column_named_for_the_scanner_is_a_confound(new_study):
    study = new_study.extract(linked(brains(40, 120), ILL))
    for machine in ({"Scanner": GROUP}, {"field_strength": 1.5 + 1.5 * ILL, "coil": "32ch"}):
        verdict = study.describe(group=GROUP, **machine).verdict()
        assert (verdict["verdict"], verdict["confounded_by"]) == ("confounded", "scanner")
    assert study.describe(group=GROUP, scanner=["a", "a", "b", "b"] * 10).verdict()["beats_chance"]
