import os
from pathlib import Path

import pytest
from hypothesis import settings

from bids_ecgcn.cli.app import main

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def local_atlases(tmp_path_factory):
    """Keep every test away from the network and the user's caches."""
    os.environ["BIDS_ECGCN_OFFLINE"] = "1"
    os.environ["BIDS_ECGCN_ATLASES"] = str(tmp_path_factory.mktemp("atlases"))
    os.environ["TEMPLATEFLOW_HOME"] = str(tmp_path_factory.mktemp("templateflow"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def cli():
    """Run bids-ecgcn in this process, and return its exit code."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return stop.value.code

    return run


@pytest.fixture
def new_study(tmp_path, cli):
    from tests.studies import Study

    return Study(tmp_path, cli)
