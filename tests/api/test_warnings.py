"""Python's users get real warnings at their own line, however they have set up logging."""

import logging
import subprocess
import sys

import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

import bids_ecgcn as app
from tests.cohorts import planted

SCRIPT = """\
import logging, logging.config
import numpy as np
import bids_ecgcn as app
series = np.random.default_rng(0).normal(size=(20, 100, 4))
labels, settings = [None, 1, 0, 1] + [0, 1] * 8, app.GroupSettings(folds=2, repeats=1, nprocs=1)
logging.basicConfig(level=logging.ERROR)
app.cross_validate(series, labels, models="pearson+ridge", settings=settings)
logging.disable()
app.cross_validate(series, labels, models="pearson+ridge", settings=settings)
logging.config.dictConfig({"version": 1})
app.cross_validate(series, labels, models="pearson+ridge", settings=settings)
"""


def test_turning_logging_down_silences_the_log_and_no_warning():
    """In a new process, where most of the package is first imported during the call."""
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    said = [line for line in done.stderr.splitlines() if "left out" in line]
    warning = "AnalysisWarning: 1 of 20 rows were left out: 0 (no label)."
    assert said == [f"<string>:{line}: {warning}" for line in (7, 9, 11)]


@pytest.mark.parametrize("level", [logging.WARNING, logging.ERROR])
def test_a_warning_from_inside_a_pipeline_points_at_its_caller(level, caplog):
    caplog.set_level(level)
    pipeline = make_pipeline(app.GroupSparseEC(max_iter=1, tol=1e-12))
    with pytest.warns(ConvergenceWarning) as caught:
        pipeline.fit_transform(planted(6)[0])
    assert {each.filename for each in caught} == {__file__}
    assert bool(caplog.records) == (level == logging.WARNING)
