"""The docstrings' examples, and the recipes of docs/contributing.md, as they stand there."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import bids_ecgcn
from tests.cohorts import people, planted, write_parcellated

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")

PUBLIC = {name: getattr(bids_ecgcn, name) for name in bids_ecgcn.__all__}
SERIES, LABELS = planted(18, 6, volumes=60)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    table = people(18).assign(group=np.where(LABELS, "MDD", "control"))
    write_parcellated(root / "derivatives", SERIES, table)
    return root


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_objects_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bids_ecgcn.parallel.compute.cpu_count", lambda: 1)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_a_measure_and_a_classifier_are_added_as_the_docs_show(study, cli, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/contributing.md").read_text()
    blocks = re.findall(r"```python\n# (\S+)\.py(?:, in (\w+))?\n(.*?)```", page, re.DOTALL)
    assert [registry for _, registry, _ in blocks] == ["", "MEASURES", "", "CLASSIFIERS"]
    for (_, _, new_file), (path, registry, line) in zip(blocks[::2], blocks[1::2], strict=True):
        module, added = vars(import_module(path.replace("/", "."))), {}
        exec(new_file, added)
        assert len(line.splitlines()) == 1
        ((name, entry),) = eval(f"{{{line}}}", module | added).items()
        monkeypatch.setitem(module[registry], name, entry)

    ragged = SERIES[0].copy()
    ragged[:5], ragged[:, 5] = np.nan, np.nan
    matrices = bids_ecgcn.Connectivity("spearman").fit_transform([ragged, SERIES[1]])
    np.testing.assert_allclose(matrices[0, :5, :5], spearmanr(ragged[5:, :5])[0], atol=1e-12)

    call = study / "derivatives", study / "out", "--no-reports", "--nprocs", 1
    models = ["spearman+lda", "spearman+ridge", "pearson+lasso+lda"]
    assert cli(*call[:2], "participant", *call[2:]) == 0
    assert (
        cli(*call[:2], "group", *call[2:], "--folds", 3, "--repeats", 1, "--models", *models) == 0
    )
    verdicts = pd.read_csv(study / "out/group/main/verdicts.tsv", sep="\t")
    assert verdicts["model"].tolist() == models
    assert verdicts["auc"].min() > 0.9
