"""The files that ship the app agree with their schemas, and with each other."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bids_ecgcn import __version__
from bids_ecgcn.cli.manual import REPOSITORY, descriptor

ROOT = Path(__file__).parents[1]


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "schema"),
    [(".circleci/config.yml", "circle-ci"), ("CITATION.cff", "citation-file-format")],
)
def test_schemas(name, schema):
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}"]
    done = subprocess.run([*command, ROOT / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_circleci_calls_targets_that_exist():
    called = set(re.findall(r"\bmake ([\w-]+)", text(".circleci/config.yml")))
    targets = set(re.findall(r"^([\w-]+):", text("Makefile"), re.MULTILINE))
    assert {"test-all", "image", "image-test"} <= called <= targets
    assert f"REPOSITORY ?= {REPOSITORY}\n" in text("Makefile")


def test_the_lock_satisfies_the_dependencies():
    project = tomllib.loads(text("pyproject.toml"))["project"]
    pins = text("requirements.lock") + text("constraints.txt")
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", pins, re.MULTILINE))
    for each in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["dask"]
    ):
        version = locked.get(canonicalize_name(each.name))
        assert version and version in each.specifier, f"{each} is not locked; run make lock."


def test_versions_agree():
    assert yaml.safe_load(text("CITATION.cff"))["version"] == __version__
    assert json.loads(text("recipes/nipoppy/config.json"))["VERSION"] == __version__
    zipped = yaml.safe_load(text("recipes/babs.yaml"))["zip_foldernames"]
    assert zipped == {"bids_ecgcn": __version__.replace(".", "-")}


def test_recipes_name_options_that_exist():
    inputs = descriptor()["inputs"]
    for level in ("participant", "group"):
        invocation = json.loads(text(f"recipes/nipoppy/invocation-{level}.json"))
        assert set(invocation) <= {each["id"] for each in inputs}
    arguments = yaml.safe_load(text("recipes/babs.yaml"))["bids_app_args"]
    flags = {arguments.pop("$SUBJECT_SELECTION_FLAG"), *arguments}
    assert flags <= {each.get("command-line-flag") for each in inputs}
