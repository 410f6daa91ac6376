ENV := $(CURDIR)/.conda
BIN := $(ENV)/bin
CONDA := $(or $(MAMBA_EXE),$(shell command -v micromamba || command -v mamba || command -v conda),$(CONDA_EXE))
export PYTHONNOUSERSITE := 1

.PHONY: demo test lint env

demo: env
	"$(BIN)/probdet" demo

test: lint
	"$(BIN)/python" -m pytest

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

env: .conda/.pip-done

.conda/.conda-done: environment.yml
	@test -n "$(CONDA)" || { \
	  echo "probdet needs micromamba, mamba or conda, since Detectron2 is not on PyPI." >&2; \
	  echo "Get one from https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2; \
	  exit 2; }
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix "$(ENV)" --file environment.yml
	touch $@

# Pinned to conda's own PyTorch, which Detectron2 was compiled against. Two dependencies bring two
# OpenCV builds that overwrite each other; the headless one stays, since it needs no libGL.
.conda/.pip-done: .conda/.conda-done pyproject.toml setup.py
	"$(BIN)/python" -m pip list --format freeze | grep -E '^(torch|torchvision)==' > .conda/constraints.txt
	"$(BIN)/python" -m pip install --quiet --constraint .conda/constraints.txt --editable ".[dev]"
	"$(BIN)/python" -m pip list --format freeze | grep '^opencv-python-headless==' > .conda/opencv.txt
	"$(BIN)/python" -m pip uninstall --quiet --yes opencv-python opencv-python-headless
	"$(BIN)/python" -m pip install --quiet --no-deps --requirement .conda/opencv.txt
	touch $@
