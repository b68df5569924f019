import shutil

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn.demo import simulate
from bids_ecgcn.group import run_group
from bids_ecgcn.participant.level import run_participant
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from tests.report.browser import CHROMIUM, chromium
from tests.report.pages import ODD
from tests.trees import Tree

QUICK = {"nprocs": 1, "folds": 4, "repeats": 2, "epochs": 20, "lasso_alpha": 0.02}
MODELS = ("ecgcn", "tangent+ridge", "demographics")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with chromium(tmp_path_factory.mktemp("chromium")) as opened:
        yield opened


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Both levels' outputs for a simulated study of images. One listed person has no data."""
    base = tmp_path_factory.mktemp("demo")
    study = simulate(base / "in", subjects=20, volumes=120)
    table = pd.read_csv(study.root / "participants.tsv", sep="\t")
    table.loc[len(table)] = table.iloc[1].to_dict() | {"participant_id": "sub-99"}
    table.to_csv(study.root / "participants.tsv", sep="\t", index=False)
    run_participant(study.root, base / "out", ParticipantSettings(atlas=study.atlas, nprocs=1))
    settings = GroupSettings(models=MODELS, permutations=3, post_hoc_power=True, **QUICK)
    run_group(study.root, base / "out", settings)
    return base / "out"


@pytest.fixture
def moved(demo, tmp_path):
    """A copy of the demo's outputs, far from their input."""
    return shutil.copytree(demo, tmp_path / "moved")


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """Parcellated noise, whose labels, sites and regions have markup or numbers for names."""
    tree, rng = Tree(tmp_path_factory.mktemp("odd")), np.random.default_rng(0)
    ids, regions = [f"sub-{n:02}" for n in range(16)], [ODD, "007", "1e3", "</script>", *"abcd"]
    for n, person in enumerate(ids):
        series = rng.normal(size=(80, 8))
        series[:, 1] += 2 * series[:, 0] * (n % 2)
        tree.add_series(f"{person}_task-rest_atlas-Toy", series, regions)
    columns = {"participant_id": ids, "group": ["01", ODD] * 8, "site": [ODD] * 8 + ["02"] * 8}
    table = pd.DataFrame(columns)
    table.to_csv(tree.root / "participants.tsv", sep="\t", index=False, encoding="utf-8-sig")
    tree.run(no_reports=False)
    settings = GroupSettings(
        models=("pearson+ridge",),
        case=ODD,
        control="01",
        participants_file=tree.root / "participants.tsv",
        **QUICK,
    )
    run_group(tree.root, tree.out, settings)
    return tree.out


@pytest.fixture(scope="session")
def identified(tmp_path_factory):
    """Six people scanned twice, of whom 0 and 1 have their second scans swapped; 6 has one scan."""
    tree, rng = Tree(tmp_path_factory.mktemp("identified")), np.random.default_rng(0)
    mixing = rng.normal(size=(7, 8, 8))
    scans = [(n, 1, n) for n in range(7)] + [(n, 2, [1, 0, 2, 3, 4, 5][n]) for n in range(6)]
    for person, session, source in scans:
        name = f"sub-{person}_ses-{session}_task-rest_atlas-Toy"
        tree.add_series(name, rng.normal(size=(120, 8)) @ mixing[source], "abcdefgh")
    tree.run(no_reports=False)
    models = ("likelihood", "fingerprint", "cgcn")
    options = {"frames": (1, 10, 500), "neighbours": 3, "identify_epochs": 2, "nprocs": 1}
    run_group(tree.root, tree.out, GroupSettings(analysis="identify", models=models, **options))
    return tree.out
