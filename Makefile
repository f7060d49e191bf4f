PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PEERS := ultralytics==8.4.190 sahi~=0.12.8
# The other files in benchmarks/ are helpers, and scripts that run in the peer's environment.
BENCHMARKS ?= $(shell grep -l __main__ $(filter-out benchmarks/peer_% benchmarks/gpu_check.py,$(wildcard benchmarks/*.py)))
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo test test-full lint bench gpu-check .venv .venv-peer

demo: $(INSTALLED)
	$(BIN)/tomatodet demo

test: lint
	$(BIN)/pytest

test-full: lint
	$(BIN)/pytest -m ""

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv-peer
	@set -e; for script in $(BENCHMARKS); do printf '\n## %s\n' $$script; PYTHONPATH=. $(BIN)/python $$script; done

gpu-check: .venv-peer
	PYTHONPATH=. $(BIN)/python benchmarks/gpu_check.py

.venv: $(INSTALLED)
.venv-peer: .venv-peer/.installed

# Our dependencies bring both OpenCV wheels, which share one directory. pip writes the GUI one last, and
# it cannot load without libGL and glib: then the headless one goes back on top.
$(INSTALLED): pyproject.toml setup.py projects/tomatodet.pth $(wildcard requirements/*.txt)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/python -c 'import cv2' 2>/dev/null || \
		$(BIN)/pip install --force-reinstall --no-deps $$($(BIN)/pip freeze | grep ^opencv-python-headless)
	touch $@

# .venv-peer imports from .venv, so both sides run the same torch and runtimes; .venv is not affected.
.venv-peer/.installed: Makefile | $(INSTALLED)
	$(BIN)/python -m venv .venv-peer
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$(.venv-peer/bin/python $(SITE_PACKAGES))/shared.pth"
	.venv-peer/bin/pip install $(PEERS)
	touch $@
