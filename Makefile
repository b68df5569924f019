PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

IMAGE ?= bids_ecgcn
REPOSITORY ?= bids/bids_ecgcn
export IMAGE PYTHON

.PHONY: demo test test-all lint docs examples package-test image image-test container-test image-push descriptor lock

demo: .venv/installed
	$(BIN)/bids-ecgcn-tools demo demo

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/doctrees docs build/manual
	@echo "The manual: $(CURDIR)/build/manual/index.html"

# After a change to what the app prints or draws. Needs Chromium, for the pictures of pages.
examples: .venv/installed
	$(BIN)/python -m docs.examples

package-test:
	container/install-test.sh

# These take the Dockerfile's arguments, and the settings in container/common.sh. Also
# RESULTS, a folder to keep the test's outputs in, and without Docker DEBIAN_MIRROR.
image:
	container/build.sh

image-test:
	container/test.sh

container-test: image
	container/test.sh

image-push:
	docker tag $(IMAGE) "$(REPOSITORY):$${TAG:?Give TAG}"
	docker push "$(REPOSITORY):$$TAG"
	docker tag $(IMAGE) $(REPOSITORY):latest
	docker push $(REPOSITORY):latest

# After a change to any option.
descriptor: .venv/installed
	$(BIN)/bids-ecgcn-tools descriptor > boutiques/descriptor.json

# After a change to the dependencies. Needs uv; add UV_FLAGS=--upgrade for newer versions.
UV_TORCH ?= --torch-backend cpu
lock:
	uv pip compile pyproject.toml --quiet --extra dask --constraint constraints.txt $(UV_TORCH) \
		--python-version 3.11 --python-platform x86_64-manylinux_2_28 --no-emit-package torch \
		--generate-hashes --no-annotate --custom-compile-command "make lock" $(UV_FLAGS) \
		--output-file requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@ .venv/installed .venv/installed-docs

.venv/installed-docs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	touch $@ .venv/installed
