import re
import shlex
import subprocess
import sys

import pytest

from bids_ecgcn.cli import app
from bids_ecgcn.connectivity.measures import MEASURES, Measure
from bids_ecgcn.core.tables import read_json
from bids_ecgcn.models import registry
from bids_ecgcn.report.methods import commands, methods_of
from bids_ecgcn.report.results import read_results
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.group import recorded
from bids_ecgcn.store.runs import read_status
from tests.report.pages import amend_settings


def methods(out):
    return methods_of(read_results(out, "main"))


def prose(out):
    return " ".join(methods(out).paragraphs)


def test_no_plotting_library_is_loaded(moved):
    script = (
        "import sys; from pathlib import Path; "
        "from bids_ecgcn.report.group import write_methods; "
        "write_methods(Path(sys.argv[1]), 'main'); "
        "print({'matplotlib', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, moved], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("section", "values", "said", "unsaid"),
    [
        ("Participant", {"fd_threshold": 0.2}, "above 0.2 mm were censored", "0.5 mm were"),
        ("Participant", {"fd_threshold": 0}, "No volume was censored", "were censored"),
        ("Participant", {"dummy_scans": 10}, "first 10 volumes", "steady state"),
        ("Participant", {"band_pass": [0.008, 0]}, "above 0.008 Hz", "band from"),
        ("Participant", {"denoise": "none"}, "not denoised", "these confounds"),
        ("Participant", {"denoise": "acompcor", "gsr": True}, "and the global signal", "CSF"),
        ("Participant", {"atlas": "Yeo114"}, "(Yeo et al., 2011)", "Schaefer"),
        ("Participant", {"atlas": "Schaefer400"}, "400 parcels", "Yeo"),
        ("Group", {"sigma": 1.0}, "= 1)", "mean distance"),
        ("Group", {"gamma": ["age=5"]}, "less than 5 (age)", "less than 2"),
        ("Group", {"lasso_alpha": "auto"}, "chosen by 5-fold", "fixed penalty"),
        ("Group", {"grid_search": True}, "learning rate were chosen", "dropout of"),
        ("Group", {"fold_column": "site"}, "site was held out in turn", "stratified"),
        ("Group", {"harmonize": "site"}, "ComBat", "regressed out"),
        ("Group", {"covariates": ["age"]}, "age were regressed out", "ComBat"),
        ("Resolved", {"Spaces": ["fsLR", "fsaverage"]}, "in fsLR or fsaverage space", "MNI"),
        ("Resolved", {"Tasks": ["movie"]}, "of task movie", "task rest"),
        ("Resolved", {"Sessions": ["post"]}, "from session post", "session pre"),
        ("Resolved", {"RepetitionTimes": [0.8, 2]}, "was 0.8 to 2 s", "Nyquist"),
        ("Resolved", {"RepetitionTimes": [6]}, "Nyquist frequency was under 0.1", "6 to"),
        ("Resolved", {"Phenotypes": []}, "no phenotype was used", "were alike"),
        ("Resolved", {"Models": {"svm": "inductive"}}, "All results are ind", "transductive"),
        ("Resolved", {"Families": ["family_id"]}, "same family_id were never split", "copies"),
        ("Resolved", {"Confounds": []}, "none could be allowed for", "regressed on the conf"),
        ("Resolved", {"ModelMethods": ["A forest grew."] * 2}, "A forest grew.", "grew. A forest"),
    ],
)
def test_the_text_follows_the_settings(moved, section, values, said, unsaid):
    amend_settings(moved, **{section: values})
    assert said in prose(moved) and unsaid not in prose(moved)


def test_only_a_permutation_test_that_was_done_is_described(moved):
    assert "permutations of" in prose(moved)
    (moved / "group/main/permutations.tsv").unlink()
    assert "permutations of" not in prose(moved)


def test_every_model_is_described(moved, monkeypatch):
    def described(parts):
        amend_settings(moved, Resolved={"ModelParts": {"model": parts}})
        return prose(moved)

    measures = [name for name, each in MEASURES.items() if each.modelled]
    names = [f"{each}+lasso+{kind}" for each in measures for kind in registry.CLASSIFIERS]
    parts = {
        part for name in (*names, *registry.NAMED) for part in registry.model_named(name).parts
    }
    bare = described([])
    for part in parts - {"demographics", "features"}:  # Those follow what is known of people
        if part.startswith("plus-"):
            assert described(["plus", part]) != described(["plus"]), part
        else:
            assert described([part]) != bare, part
    monkeypatch.setitem(MEASURES, "new", Measure("Coherence", "It is taken at 0.05 Hz."))
    assert "Coherence (new) was used. It is taken at 0.05 Hz." in described(["new"])


@pytest.mark.parametrize("study", ["demo", "odd", "identified"])
def test_the_references_are_those_cited(request, study):
    found = methods(request.getfixturevalue(study))
    cited = re.findall(
        r"(\w+)(?: et al\.| and \w+)?(?:, | \()(\d{4})\)", " ".join(found.paragraphs)
    )
    listed = [re.match(r"(\w+) .*?\((\d{4})\)", each).groups() for each in found.references]
    assert cited and set(cited) == set(listed)


def test_users_words_are_not_markdown(odd):
    text = (odd / "group" / "main" / "methods.md").read_text(encoding="utf-8")
    assert r"\<b id=odd>\_a\$x^\$&'" + r'"\[l\](u)' in text and "bids_ecgcn" in text


@pytest.mark.parametrize("study", ["demo", "odd", "identified"])
def test_the_command_gives_the_same_settings_again(request, study, cli, monkeypatch):
    out, parsed = request.getfixturevalue(study), []
    monkeypatch.setattr(app, "run_level", lambda *args: parsed.append(args[2]))
    for command in commands(read_results(out, "main")):
        assert str(out.parent) not in command
        assert cli(*shlex.split(command)[1:]) == 0
    record = read_json(out / "group" / "main" / "settings.json")
    assert recorded(parsed[1]) == recorded(GroupSettings(**record["Group"]))
    assert parsed[0].atlas[0] == ("ATLAS_FILE" if study == "demo" else "Toy")
    read = {run.quality.space for run in read_status(out, min(out.glob("sub-*/")).name).runs}
    assert {parsed[0].space} == read and parsed[0].task_id == ("rest",)
