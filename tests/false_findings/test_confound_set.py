"""One set of confounds serves every test, whatever the columns are called."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import nulls
from benchmarks.timing import shared_tool
from bids_ecgcn import GroupSettings, InputError, cross_validate
from bids_ecgcn.cohort import confounds
from bids_ecgcn.cohort.phenotypes import families
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.inputs.phenotypes.columns import days
from tests.studies import Study, brains, ids

COUNT = 100
ILL = np.arange(COUNT) % 2 == 1
GROUP = np.where(ILL, "patient", "control")
NORTH = ILL ^ (np.arange(COUNT) % 7 == 0)  # One in seven is at the other group's site.


def scans(strengths, seed=0):
    """Three connections grow with each person's strength."""
    series = brains(len(strengths), 100, seed=seed)
    for each, strength in zip(series, strengths, strict=True):
        each[:, 1:6:2] += strength * each[:, 0:6:2]
    return series


def analyse(series, table, model="pearson+ridge", **settings):
    settings = GroupSettings(**{"folds": 5, "repeats": 1, "nprocs": 1} | settings)
    table = pd.DataFrame(table)
    return cross_validate(series, phenotypes=table, models=model, settings=settings)


def used(results):
    return results.tables["confounds"].query("used")["column"].tolist()


def verdict(results):
    return results.verdicts.loc[0, "verdict"]


def passing(results):
    return (results.tables["edges"]["q"] <= 0.05).sum()


@pytest.mark.parametrize(
    "column",
    [
        np.where(NORTH, "site02", "site17"),
        NORTH + 1,
        NORTH * 40.0 + np.linspace(0, 1, COUNT),
        np.where(NORTH, "2019-03-", "2021-06-") + (np.arange(COUNT) % 17 + 10).astype(str),
        (np.arange(COUNT) % 17 + 10).astype(str) + np.where(NORTH, ".03.2019", ".06.2021"),
        (np.arange(COUNT) % 17 + 10).astype(str) + np.where(NORTH, "-Mar-15", "-Jun-17"),
        np.where(NORTH, "x", None),
    ],
    ids=["words", "codes", "number", "date", "day first", "month by name", "ticked or blank"],
)
def test_a_site_under_any_name_and_coding_is_no_finding(column):
    series = scans(NORTH * 0.6)
    assert verdict(analyse(series, {"group": GROUP}, label_column="group")) == "shown"
    results = analyse(series, {"group": GROUP, "v17": column}, label_column="group")
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, ["v17"])
    assert "v17" in results.tables["demographics"]["variable"].tolist()
    named = analyse(series, {"group": GROUP, "v17": column}, label_column="group", confounds="v17")
    assert (verdict(named), passing(named)) == ("not shown", 0)


def test_many_numbered_sites_are_categories():
    rng = np.random.default_rng(0)
    site = np.arange(200) % 20
    effect = rng.permutation(20)[site] / 20
    table = {"score": effect + rng.normal(0, 0.2, 200), "v17": site}
    results = analyse(scans(effect), table, outcome="score")
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, ["v17"])


def test_a_batch_coded_in_numbers_is_read_as_one_in_letters():
    batch = np.arange(COUNT) % 3
    score = (batch == 1) + np.random.default_rng(0).normal(0, 0.5, COUNT)
    series = scans(0.6 * (batch == 1))
    by_number, by_letter = (
        analyse(series, {"score": score, "batch": codes}, outcome="score", covariates="batch")
        for codes in (batch + 1, np.array(list("abc"))[batch])
    )
    assert (verdict(by_number), passing(by_number)) == ("not shown", 0)
    pd.testing.assert_frame_equal(by_number.tables["edges"], by_letter.tables["edges"])


@pytest.mark.parametrize("option", ["confounds", "covariates", "phenotypes", None])
def test_a_drug_is_allowed_for_however_it_is_named(option):
    dose = NORTH * np.random.default_rng(0).lognormal(4, 1, COUNT).round()
    table = {"group": GROUP, "dose": dose, "age": np.linspace(20, 60, COUNT)}
    named = {option: "dose"} if option else {}
    results = analyse(scans(0.6 * NORTH), table, label_column="group", **named)
    assert (verdict(results), passing(results)) == ("not shown", 0)
    assert used(results) == ["age", "dose"], "naming one never drops another"


def test_confounds_leaves_the_models_as_they_are():
    series, table = scans(0.3 * ILL), {"group": GROUP, "coffee": np.linspace(0, 1, COUNT)}
    plain = analyse(series, table, "ecgcn-plus", label_column="group", permutations=0)
    named = analyse(
        series, table, "ecgcn-plus", label_column="group", permutations=0, confounds="coffee"
    )
    assert (used(plain), used(named)) == ([], ["coffee"])
    pd.testing.assert_frame_equal(plain.predictions, named.predictions)


@pytest.mark.parametrize("name", ["group", "cohort"])
def test_a_symptom_score_is_judged_within_the_diagnoses(name):
    noise = np.random.default_rng(0).normal(size=COUNT)
    table = {name: GROUP, "hamd": (3 + 19 * ILL + 2 * noise).round(1)}
    results = analyse(scans(0.6 * ILL), table, outcome="hamd")
    assert results.verdicts.loc[0, "r"] > 0.7
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, [name])
    assert verdict(analyse(scans(0.6 * ILL + 0.2 * noise), table, outcome="hamd")) == "shown"


def test_bands_of_age_are_no_diagnosis():
    age = np.linspace(5, 40, COUNT)
    table = {"age": age, "group": np.where(age < 18, "child", "adult")}
    results = analyse(scans(age / 60), table, outcome="age")
    assert (verdict(results), used(results)) == ("shown", [])


def test_grades_of_a_number_are_no_confound_of_it():
    score = np.random.default_rng(0).uniform(size=COUNT)
    table = {"hamd": score, "grade": pd.qcut(score, 3, ["mild", "moderate", "severe"])}
    results = analyse(scans(score), table, outcome="hamd")
    assert (verdict(results), used(results)) == ("shown", [])


def test_measures_of_the_illness_leave_a_true_diagnosis_standing():
    rng = np.random.default_rng(0)
    severity = np.where(ILL, rng.normal(22, 4, COUNT), rng.normal(3, 2, COUNT)).round()
    table = {
        "group": GROUP,
        "hamd": severity,
        "anxiety": ILL + rng.normal(size=COUNT),
        "onset": np.where(ILL, rng.uniform(15, 30, COUNT), np.nan),
        "subtype": np.where(ILL, rng.choice(["a", "b"], COUNT), "none"),
        "dx_code": ILL + 1,
        "treatment_centre_visits": ILL * rng.integers(1, 5, COUNT),
        "notes": [f"note {n}" for n in range(COUNT)],
    }
    results = analyse(scans(0.5 * ILL), table, label_column="group")
    assert (verdict(results), used(results)) == ("shown", [])
    assert passing(results) >= 3
    assert results.tables["confounds"]["column"].isin(list(table)).sum() == 7


def test_curves_that_chance_supports_leave_a_small_study_its_degrees_of_freedom():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(36, 4)), columns=list("abcd"))
    labels = (TwoGroups(rng.permutation(36) % 2) for _ in range(20))
    widths = [Confounds(each, table, np.arange(36)).covariates.shape[1] for each in labels]
    assert 4 < max(widths) < 11


def test_the_tests_of_connections_follow_a_curve_as_the_verdict_does():
    found = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        log_motion = rng.normal(size=300)
        ill = 2 * log_motion > rng.logistic(size=300)
        table = {"group": np.where(ill, "patient", "control"), "mean_fd": np.exp(log_motion) / 10}
        results = analyse(scans(0.1 * log_motion, seed), table, label_column="group", folds=2)
        found += (results.tables["edges"]["p_fwe"] <= 0.05).any()
    assert found <= 1


def test_the_length_of_the_scans_is_allowed_for_in_the_tests_of_connections():
    series = [x[: 70 if north else 100] for x, north in zip(scans(0.6 * NORTH), NORTH, strict=True)]
    results = analyse(series, {"group": GROUP}, label_column="group")
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, ["volumes"])


def test_connectivity_that_adds_only_the_site_adds_nothing():
    rng = np.random.default_rng(0)
    site = np.arange(300) % 2
    ill = rng.random(300) < np.where(site, 0.85, 0.15)
    table = {"group": np.where(ill, "patient", "control"), "site": site}
    table["volume"] = ill + rng.normal(size=300)
    options = {"label_column": "group", "features": "volume", "folds": 10, "permutations": 0}
    row = analyse(scans(0.6 * site), table, "ecgcn-plus-nograph", **options).verdicts.loc[0]
    assert row["auc_over_features"] > 0 and row["p_over_features"] < 0.05, "the site does help"
    assert not row["beats_features"]
    row = analyse(scans(0.4 * ill), table, "ecgcn-plus-nograph", **options).verdicts.loc[0]
    assert row["beats_features"]


def test_a_small_study_at_two_balanced_sites_keeps_its_permutation_test():
    table = {"group": GROUP[:20], "site": np.repeat(["a", "b"], 10)}
    results = analyse(scans(0.8 * ILL[:20]), table, "ecgcn-plus", label_column="group", folds=10)
    assert results.verdicts.loc[0, "p_permutation"] < 0.02 and verdict(results) == "shown"


def test_a_true_effect_is_shown_with_two_sites_left_out_in_turn():
    table = {"group": GROUP, "site": np.repeat(["a", "b"], 50)}
    strengths = ILL * np.repeat([0.12, 0.6], 50)
    results = analyse(scans(strengths), table, label_column="group", fold_column="site")
    assert np.ptp(results.tables["folds"]["auc"]) > 0.08 and verdict(results) == "shown"


def test_options_that_contradict_or_name_nothing_are_refused():
    series, table = scans(ILL[:20]), {"group": GROUP[:20], "age": np.linspace(20, 60, 20)}
    with pytest.raises(InputError, match="both name Age"):
        analyse(series, table, label_column="group", confounds="Age", not_confounds="age")
    with pytest.raises(InputError, match=r"names agee, .* among age"):
        analyse(series, table, label_column="group", not_confounds="agee")
    with pytest.raises(InputError, match="It is the outcome"):
        analyse(series, table, label_column="group", confounds="group")
    with pytest.raises(InputError, match="Too few people share"):
        analyse(series, table | {"mrn": ids(20)}, label_column="group", confounds="mrn")
    with pytest.raises(InputError, match="no column 'dose'"):
        analyse(series, table, label_column="group", confounds="dose")


def test_children_against_adults_have_a_way_out(new_study, capsys):
    age = np.where(ILL, 8, 30) + np.linspace(0, 4, COUNT)
    study = new_study.extract(scans(0.6 * ILL)[:40])
    study.describe(group=GROUP[:40], age=age[:40], months=12 * age[:40])
    assert study.verdict()["verdict"] == "confounded"
    assert "--not-confounds age" in capsys.readouterr().err
    assert study.verdict("--not-confounds", "age")["verdict"] == "shown"
    assert not study.read("confounds")["used"].any()
    assert "age was not allowed for" in (study.folder / "methods.md").read_text()


def test_a_table_of_diagnoses_alone_says_that_confounds_were_not_checked(new_study, capsys):
    study = new_study.extract(scans(0.6 * ILL)[:40]).describe(group=GROUP[:40])
    assert "Confounds were not checked" in study.verdict()["statement"]
    assert "Confounds were not checked" in capsys.readouterr().err
    assert study.cli(study.tree.root, study.tree.out, "group", "--reports-only") == 0
    page = (study.tree.out / "group_main.html").read_text()
    assert "Shown, but confounds were not checked" in page
    assert "Beyond chance and confounds" not in page


def test_a_new_confound_from_the_scans_is_no_check_of_the_people(monkeypatch):
    def spikes(cohort):
        values = pd.Series(np.arange(len(cohort)) % 5, cohort.index, float, "spikes")
        yield confounds._Variable(values, "It is worked out from the scans.")

    monkeypatch.setattr(confounds, "_coverage", spikes)
    series = scans(0.6 * ILL)[:40]
    for more, warned in (({}, True), ({"age": np.arange(40.0) + 20}, False)):
        results = analyse(series, {"group": GROUP[:40]} | more, label_column="group")
        assert "spikes" in used(results) and verdict(results) == "shown"
        assert ("not checked" in results.verdicts.loc[0, "statement"]) == warned


def test_listed_sessions_without_outputs_are_accounted_for(new_study, capsys):
    rows = []
    for visit, group in enumerate(("control", "patient"), 1):
        for name, series in zip(ids(13), scans([0.5 * visit] * 13, visit), strict=True):
            rows.append((name, f"ses-{visit}", group))
            if name != "sub-012" and (name, visit) != ("sub-011", 2):
                new_study.add(f"{name}_ses-{visit}", series)
    rows.append(("sub-000", "ses-interview", "control"))  # Nobody was scanned then
    table = pd.DataFrame(rows, columns=["participant_id", "session_id", "group"])
    new_study.extract().describe(**table).verdict()
    left_out = new_study.read("cohort").query("not included")
    assert left_out[["participant_id", "session_id", "label", "reason"]].to_numpy().tolist() == [
        ["sub-011", "ses-2", "patient", "no usable run in this session"],
        ["sub-012", "ses-1", "control", "no participant outputs"],
        ["sub-012", "ses-2", "patient", "no participant outputs"],
    ]
    assert "3 left out" in capsys.readouterr().err


def test_session_names_that_mark_a_batch_are_a_confound(new_study):
    for name, series, ill in zip(ids(40), scans(0.6 * ILL), ILL, strict=False):
        new_study.add(f"{name}_ses-{'prisma' if ill else 'trio'}", series)
    found = new_study.extract().describe(group=GROUP[:40]).verdict()
    assert (found["verdict"], found["confounded_by"]) == ("confounded", "session")


def test_one_changed_label_does_not_excuse_the_protocol(new_study):
    rows = []
    for name, series, ill, north in zip(ids(COUNT), scans(0.6 * NORTH), ILL, NORTH, strict=True):
        new_study.add(f"{name}_ses-1_task-rest_acq-{'new' if north else 'old'}", series)
        rows.append((name, "ses-1", "patient" if ill else "control"))
    new_study.add("sub-001_ses-2_task-rest_acq-new", scans([0.6], seed=1)[0])
    rows.append(("sub-001", "ses-2", "control"))
    table = pd.DataFrame(rows, columns=["participant_id", "session_id", "group"])
    assert new_study.extract().describe(**table).verdict()["verdict"] == "not shown"
    assert "protocol" in new_study.record()["Resolved"]["Confounds"]


@pytest.mark.parametrize("age", ["age", "years_old"])
def test_age_does_not_stand_for_the_visit(new_study, age):
    rows = []
    for visit in (1, 2):
        for n, (name, series) in enumerate(
            zip(ids(30), scans([0.5 * visit] * 30, visit), strict=True)
        ):
            new_study.add(f"{name}_ses-{visit}", series)
            rows.append((name, f"ses-{visit}", 20 + n / 5 + visit * (2 + n % 3 / 50)))
    study = new_study.extract()
    options = ("--label-column", "session", "--case", 2, "--control", 1)
    table = pd.DataFrame(rows, columns=["participant_id", "session_id", age])
    assert study.describe(**table).verdict(*options)["verdict"] == "shown"
    with_age = study.read("edges")
    study.describe(**table.drop(columns=age)).verdict(*options)
    assert (with_age["q"] <= 0.05).sum() >= 3
    assert with_age["effect"].to_numpy() == pytest.approx(study.read("edges")["effect"], abs=1e-4)


def test_a_validation_allows_for_a_batch_that_the_model_was_harmonised_by(tmp_path, cli):
    first, second = (Study(tmp_path / name, cli) for name in "ab")
    for seed, study in enumerate((first, second)):
        study.extract(scans(0.6 * NORTH, seed)).describe(group=GROUP, v17=NORTH + 1)
    first.describe(group=np.where(NORTH, "patient", "control"), v17=np.arange(COUNT) // 50 + 1)
    first.verdict("--harmonize", "v17", "--permutations", 0, model="ecgcn-plus")
    model = first.folder / "model"
    assert cli(second.tree.root, second.tree.out, "group", "--no-reports", "--model", model) == 0
    found = second.read("verdicts").iloc[0]
    assert found["auc"] > 0.7 and found["verdict"] == "not shown"


@pytest.mark.slow
def test_a_sample_of_the_null_studies_gives_next_to_no_finding(shared):
    data = shared_tool("cohorts").load("abide")
    models = ["pearson+ridge"]
    rows = [nulls.run_null(nulls.null_study(data, seed), models, seed) for seed in range(16)]
    table = pd.DataFrame(rows).query("not refused")
    assert table["above chance"].sum() >= 4, "these confounds do fool the model"
    assert table[[*models, "connection by q"]].any(axis=1).sum() <= 2


def test_a_column_named_like_age_stands_in_for_it_though_the_scans_do_not_show_it():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(60, 40, 5))
    labels = np.arange(60) % 2
    years = 40 + 8 * labels + rng.normal(0, 8, 60)
    table = pd.DataFrame({"PTAGE": years, "age_at_onset": np.where(labels, years - 9, np.nan)})

    def used(table):
        settings = GroupSettings(folds=2, repeats=1, nprocs=1)
        results = cross_validate(series, labels, table, models="pearson+ridge", settings=settings)
        return results.tables["confounds"].query("used")["column"].tolist()

    assert used(table) == ["PTAGE"] and used(table.assign(age=years)) == ["age"]


@pytest.mark.parametrize(
    "style",
    ["%B %d, %Y", "%d %B %Y", "%d%b%Y", "%d%b%Y:%H:%M:%S", "%Y-%b-%d", "%Y-%m", "%m/%Y", "%b-%y"],
)
def test_dates_are_read_however_they_are_written(style):
    dates = pd.Series(pd.date_range("2015-01-01", periods=40, freq="2MS"))
    expected = (dates - dates[0]).dt.days.astype(float)
    pd.testing.assert_series_equal(days(dates.dt.strftime(style)), expected)


@pytest.mark.parametrize("name", ["site", "v17"])
def test_people_whose_site_is_blank_do_not_count_as_alike(name):
    blank = np.arange(COUNT) % 10 < 6
    site = np.where(blank, None, np.where(NORTH, "north", "south"))
    results = analyse(scans(NORTH * 0.6), {"group": GROUP, name: site}, label_column="group")
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, [name])
    reason = results.tables["confounds"].set_index("column").loc[name, "reason"]
    assert "for the 60 who lack it, it is imputed from the scans" in reason


def test_people_whose_age_is_blank_do_not_count_as_alike():
    age = 30 + 20 * NORTH + np.linspace(0, 5, COUNT)
    table = {"group": GROUP, "age": np.where(np.arange(COUNT) % 10 < 6, np.nan, age)}
    assert verdict(analyse(scans(NORTH * 0.6), table, label_column="group")) == "not shown"


def test_blanks_leave_a_true_diagnosis_standing():
    known = np.arange(COUNT) % 10 < 6
    site = np.where(known, np.where(np.arange(COUNT) < 50, "north", "south"), None)
    table = {"group": GROUP, "site": site, "age": np.where(known, np.arange(COUNT) % 37, np.nan)}
    assert verdict(analyse(scans(ILL * 0.4), table, label_column="group")) == "shown"


def test_a_scanner_column_of_ids_does_not_hide_the_others():
    table = {"group": GROUP, "Manufacturer": np.where(NORTH, "GE", "Siemens")}
    table["scanner_id"] = [f"scan{n}" for n in range(COUNT)]
    results = analyse(scans(NORTH * 0.6), table, label_column="group")
    assert (verdict(results), passing(results), used(results)) == ("not shown", 0, ["scanner"])


@pytest.mark.parametrize(("name", "expected"), [("HAMD_17", "shown"), ("dose", "confounded")])
def test_only_its_name_tells_a_symptom_that_shows_in_the_scans_from_a_drug(name, expected):
    score = np.random.default_rng(0).normal(4 + 17 * ILL, 4)
    results = analyse(scans(score / 25), {"group": GROUP, name: score}, label_column="group")
    assert verdict(results) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("hospital", "confounded"), ("ScanCentre", "confounded"), ("pain_site", "shown")],
)
def test_a_column_that_equals_the_label_goes_by_its_name(name, expected):
    table = {"group": GROUP, name: np.where(ILL, "a", "b")}
    assert verdict(analyse(scans(ILL * 0.4), table, label_column="group")) == expected


@pytest.mark.parametrize("name", ["FDG_SUVR", "motion_sickness", "treatment_center"])
def test_a_name_that_only_resembles_a_nuisance_takes_no_finding_away(name):
    rng = np.random.default_rng(0)
    values = rng.normal(4 * ILL)
    if name == "treatment_center":
        values = np.where(ILL, rng.choice(["a", "b"], COUNT), None)
    results = analyse(scans(ILL * 0.4), {"group": GROUP, name: values}, label_column="group")
    assert (verdict(results), used(results)) == ("shown", [])


def test_a_state_called_nc_is_no_diagnosis():
    states = np.resize(["NC", "NY", "CA", "TX", "OH", "PA", "WA", "OR", "MA", "VA"], COUNT)
    table = {"score": np.random.default_rng(0).normal(size=COUNT), "state": states}
    assert used(analyse(scans(ILL * 0), table, outcome="score")) == []


def test_a_capital_letter_makes_no_second_site():
    table = {"group": GROUP, "Site": np.where(np.arange(COUNT) < 50, "north", "south")}
    results = analyse(scans(ILL * 0.4), table, label_column="group", harmonize="Site")
    assert used(results) == ["site"]


def test_twin_ids_are_families_and_a_birth_order_is_not():
    table = pd.DataFrame({"twin_id": np.arange(40) // 2, "twin": np.arange(40) % 2}).astype("str")
    assert list(families(table, None)) == ["twin_id"]


@pytest.mark.parametrize("lengths_differ", [True, False])
def test_matrices_of_shorter_scans_are_no_finding(new_study, lengths_differ):
    study = new_study
    for name, ill, series in zip(ids(60), ILL, brains(60, 300, regions=30), strict=False):
        if not lengths_differ:
            series[:, 1:6:2] += 0.5 * ill * series[:, 0:6:2]
        matrix = np.corrcoef(series[: 90 if ill and lengths_differ else None].T)
        np.savetxt(study.tree.root / f"{name}.txt", matrix)
    study.extract(pattern="{subject}.txt").describe(group=GROUP[:60])
    found = study.verdict(model="multiview+ridge")
    assert found["auc"] > 0.8
    assert found["verdict"] == ("confounded" if lengths_differ else "shown")


def test_groups_in_different_templates_are_confounded(new_study):
    study = new_study
    for name, ill, series in zip(ids(40), ILL, scans(ILL * 0.6), strict=False):
        study.add(f"{name}_task-rest_space-{'MNI152NLin6Asym' if ill else 'MNI152Lin'}", series)
    study.extract().describe(group=GROUP[:40])
    assert study.verdict()["verdict"] == "confounded"
    assert study.record()["Resolved"]["ConfoundedBy"] == ["preprocessing"]
