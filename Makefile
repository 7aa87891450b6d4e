# Works with GNU Make 3.81, which macOS ships.
PYTHON ?= python3
VENV ?= .venv
DATA ?= scenes
ARGS ?=
PHOTO ?= captioning/demo/photos/photographer.jpg

BIN = "$(VENV)/bin"
NEW_ENOUGH = -c "import sys; sys.exit(sys.version_info < (3, 11))"
CPU_WHEELS = https://download.pytorch.org/whl/cpu
# pip's other sources are shut out, or a CPU torch may be paired with a CUDA torchvision.
ONE_INDEX = PIP_CONFIG_FILE=/dev/null PIP_EXTRA_INDEX_URL= PIP_FIND_LINKS=

.PHONY: help demo explore train-soft train-hard compare study test lint bench environment install install-dev

help:
	@echo "make demo         caption a photograph with the two demo models, and draw their attention"
	@echo "make explore      a local page on which to steer and force them"
	@echo "make train-soft   train with soft attention, score the test split, draw overlays"
	@echo "make train-hard   the same with hard attention"
	@echo "make compare      soft against hard, with controls, in one HTML report"
	@echo "make study        the README's study on coco-wide: trains what its results lack"
	@echo "make test         run the tests"
	@echo "make lint         ruff, mypy and import-linter"
	@echo "make bench        speed against the plain form of the model"
	@echo ""
	@echo "DATA=scenes (built in), coco-1k, coco-5k, coco, a folder or an annotation file"
	@echo "PHOTO=mine.jpg is for make demo"
	@echo 'ARGS="--epochs 3" passes flags on; ARGS=--help lists them'
	@echo "VENV=.venv and PYTHON=python3 say where to install, and with which Python"

demo: install
	@exec $(BIN)/python -m captioning figure demo-soft demo-hard --photo "$(PHOTO)" \
	  --out overlays/demo.png --columns 6 $(ARGS)

explore: install
	@exec $(BIN)/python -m captioning explore $(ARGS)

train-soft train-hard: install
	@exec $(BIN)/python -m captioning train $(@:train-%=%) --data "$(DATA)" $(ARGS)

compare: install
	@exec $(BIN)/python -m captioning compare --data "$(DATA)" $(ARGS)

study: DATA = coco-wide
study: install
	@exec $(BIN)/python -m experiments.soft_vs_hard --data "$(DATA)" $(ARGS)

test: install-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-dev
	@exec $(BIN)/python -m benchmarks.bench $(ARGS)

# One that is too old is made again if it is ours, and left alone if the user named it.
environment:
	@{ test -x $(BIN)/pip && $(BIN)/python $(NEW_ENOUGH); } 2>/dev/null || { \
	  "$(PYTHON)" $(NEW_ENOUGH) || { \
	    echo "$(PYTHON) is not Python 3.11 or later. Name one that is: make PYTHON=python3.12 ..."; exit 1; }; \
	  if [ "$(VENV)" = .venv ]; then "$(PYTHON)" -m venv --clear .venv; \
	  elif $(BIN)/python -c "" 2>/dev/null && ! $(BIN)/python $(NEW_ENOUGH); then \
	    echo "$(VENV) has a Python before 3.11. Delete it, or give another VENV."; exit 1; \
	  else "$(PYTHON)" -m venv "$(VENV)"; fi; }

# A stamp is a copy of setup.cfg, so a changed dependency is installed on the next use.
install:
	@cmp -s setup.cfg "$(VENV)/.installed" || { \
	  $(MAKE) --no-print-directory environment && \
	  if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
	    echo "No NVIDIA GPU: trying torch's small CPU wheels first."; \
	    $(ONE_INDEX) $(BIN)/python -m pip install --retries 0 --timeout 10 --index-url $(CPU_WHEELS) \
	      torch torchvision 2>/dev/null || echo "Their index cannot be reached: using PyPI's."; \
	  fi && \
	  $(BIN)/python -m pip install -e . && cp setup.cfg "$(VENV)/.installed"; } >&2

install-dev: install
	@cmp -s setup.cfg "$(VENV)/.installed-dev" || { \
	  $(BIN)/python -m pip install -e ".[dev]" && cp setup.cfg "$(VENV)/.installed-dev"; } >&2
