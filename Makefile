# Works with GNU Make 3.81, which macOS ships.
PYTHON ?= python3
VENV ?= .venv
TORCH_BUILD ?=
DATA ?= scenes
ARGS ?=
PHOTO ?= captioning/demo/photos/photographer.jpg

# A notebook sets this for its own Python, and in any other matplotlib would refuse to load.
unexport MPLBACKEND

# RUN is the Python that the project is installed in.
ifeq ($(VENV),none)
RUN = "$(PYTHON)"
CURRENT = --current
else
RUN = "$(VENV)/bin/python"
endif
INSTALL = $(RUN) tools/install.py $(CURRENT) --torch-build "$(TORCH_BUILD)"
NEW_ENOUGH = -c "import sys; sys.exit(sys.version_info < (3, 11))"
CHECK_PYTHON = "$(PYTHON)" $(NEW_ENOUGH) || { \
  echo "$(PYTHON) is not Python 3.11 or later. Name one that is: make PYTHON=python3.12 ..."; exit 1; }

.PHONY: help demo explore train-soft train-hard compare study test lint bench check-gpu environment install install-dev

help:
	@echo "make demo         caption a photograph with the two small demo models, and draw their attention"
	@echo "make explore      open a local web page on which to steer the models' attention"
	@echo "make train-soft   train with soft attention, score the test split, and draw overlays"
	@echo "make train-hard   do the same with hard attention"
	@echo "make compare      train soft, hard and two controls, and write one HTML report"
	@echo "make study        train the runs that the README's study on coco-wide still lacks"
	@echo "make test         run the tests"
	@echo "make lint         run ruff, mypy and import-linter"
	@echo "make bench        time the default run's steps, and compare with a plain implementation"
	@echo "make check-gpu    train briefly on the GPU, and check the results against the CPU's"
	@echo "make install      only install; every target above does this first"
	@echo ""
	@echo "DATA=scenes       the data: scenes (built in), coco-1k, coco-5k, coco, a folder or a file"
	@echo "PHOTO=mine.jpg    the photograph for make demo"
	@echo 'ARGS="--epochs 3" flags for the command; ARGS=--help lists them'
	@echo "VENV=.venv        the virtual environment to make and install into"
	@echo "VENV=none         install into the current environment, and use the torch that it has"
	@echo "PYTHON=python3    the Python to use, 3.11 or later"
	@echo "TORCH_BUILD=cu126 install this build of torch: pypi, cpu, or one of PyTorch's CUDA builds"

demo: install
	@exec $(RUN) -m captioning figure demo-soft demo-hard --photo "$(PHOTO)" \
	  --out overlays/demo.png --columns 6 $(ARGS)

explore: install
	@exec $(RUN) -m captioning explore $(ARGS)

train-soft train-hard: install
	@exec $(RUN) -m captioning train $(@:train-%=%) --data "$(DATA)" $(ARGS)

compare: install
	@exec $(RUN) -m captioning compare --data "$(DATA)" $(ARGS)

study: DATA = coco-wide
study: install
	@exec $(RUN) -m experiments.soft_vs_hard --data "$(DATA)" $(ARGS)

test: install-dev
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as main; main()"

bench: install-dev
	@exec $(RUN) -m benchmarks.bench $(ARGS)

check-gpu: install
	@exec $(RUN) -m tools.check_gpu $(ARGS)

install: environment
	@$(INSTALL) >&2

install-dev: install
	@$(INSTALL) --dev >&2

ifeq ($(VENV),none)
environment:
	@{ $(CHECK_PYTHON); } >&2
else
# Makes the virtual environment, unless a usable one is there. An unusable .venv is made again, but
# a folder that the user named is never cleared. Colab and Debian leave ensurepip out of Python,
# and there the outer Python's pip installs pip into the new environment.
environment:
	@{ test -x "$(VENV)/bin/pip" && $(RUN) $(NEW_ENOUGH); } 2>/dev/null || { \
	  $(CHECK_PYTHON); \
	  if [ "$(VENV)" = .venv ]; then "$(PYTHON)" -m venv --without-pip --clear .venv; \
	  elif $(RUN) -c "" 2>/dev/null && ! $(RUN) $(NEW_ENOUGH); then \
	    echo "$(VENV) has a Python before 3.11. Delete it, or give another VENV."; exit 1; \
	  else "$(PYTHON)" -m venv --without-pip "$(VENV)"; fi || exit 1; \
	  $(RUN) -m ensurepip --default-pip >/dev/null 2>&1 || \
	  "$(PYTHON)" -m pip --python $(RUN) install --quiet --ignore-installed pip || { \
	    echo "pip could not be put into $(VENV). That needs ensurepip, or pip 22.3 or later and a network."; \
	    echo "On Debian or Ubuntu, run: sudo apt install python3-venv"; \
	    echo "To use $(PYTHON)'s own environment instead, add VENV=none."; exit 1; }; } >&2
endif
