PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(CURDIR)/.tools/bin:$(PATH)
# The environments install with --no-compile, and cache the bytecode of only the modules that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint export docs bench bench-gpu kaggle latest dist setup

demo: setup
	proteinkappa demo

test: lint pytest

pytest: setup
	pytest -n auto --maxprocesses 4 --dist worksteal

lint: setup
	ruff check .
	ruff format --check .
	mypy

setup: $(VENV)/.installed

$(VENV)/.installed: settings.ini setup.py pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --editable '.[dev]'
	for name in test export clean docs readme; do ln -sf nbdev-$$name $(VENV)/bin/nbdev_$$name; done
	echo "$(CURDIR)/tools" > "$$($(VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/proteinkappa-tools.pth"
	$(VENV)/bin/python -c 'import fastai.vision.all'  # Caches the bytecode once, before parallel jobs each compile it
	touch $@

export: setup
	ruff format .
	nbdev-export
	nbdev-clean

dist: setup
	python -m build

# The site goes to _docs/, and README.md is written from nbs/index.ipynb.
docs: setup
	command -v quarto || $(MAKE) .tools/bin/quarto
	rm -rf _proc index_files
	nbdev-docs
	nbdev-readme
	sed -E -i.bak 's#\]\(([a-z0-9_/]+\.(ipynb|md))\)#](nbs/\1)#g' README.md && rm README.md.bak
	python tests/check_site.py _docs

.tools/bin/quarto:
	@command -v micromamba || { echo "Install Quarto (quarto.org) or micromamba to build the docs."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/quarto --channel conda-forge quarto
	mkdir -p $(@D)
	printf '#!/bin/sh\nexec micromamba run --prefix "%s" quarto "$$@"\n' "$(CURDIR)/.tools/quarto" > $@
	chmod +x $@

# DATA is a folder of real data, laid out as the figures page says. Without it, only synthetic files are measured.
bench: setup
	$(if $(DATA),python -m benchmarks.rules $(DATA)/scores)
	$(if $(DATA),python -m benchmarks.commands $(DATA))
	$(if $(DATA),python -m benchmarks.recipes $(DATA))
	$(if $(DATA),python -m benchmarks.adaptation $(DATA))
	python -m benchmarks.pipeline
	python -m benchmarks.patches
	python -m benchmarks.scaling

bench-gpu: setup
	pytest tests/test_gpu.py
	python -m benchmarks.pipeline --device cuda

# Kaggle's versions, with the wheel installed as an offline kernel does it. The variable lets pyenv's shim find 3.12.
KAGGLE_PYTHON ?= PYENV_VERSION=3.12 python3.12

.venv-kaggle/.installed: tests/kaggle/requirements.txt
	$(KAGGLE_PYTHON) -m venv --clear .venv-kaggle
	.venv-kaggle/bin/pip install --quiet --no-compile --requirement $<
	touch $@

kaggle: setup .venv-kaggle/.installed
	python tests/check_environment.py .venv-kaggle --offline

# What a user gets today from a plain `pip install .`, with no development pins.
# torch and its CUDA libraries take 5 GB, so they start as hard links. pip still upgrades them.
latest: setup
	rm -rf build
	$(PYTHON) -m venv --clear .venv-latest
	find $(VENV)/lib/*/site-packages/* -prune \( -name '*torch*' -o -name 'nvidia*' -o -name 'triton*' \) \
		-exec sh -c 'cp -Rl "$$@" .venv-latest/lib/*/site-packages' sh {} +
	.venv-latest/bin/pip install --quiet --no-compile --upgrade --upgrade-strategy eager .
	python tests/check_environment.py .venv-latest
