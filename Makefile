PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo test test-slow lint format

install: $(READY)

# A Gaudi image's torch must match its bridge, so the environment sees it and pip may not replace it.
$(READY): setup.py
	if $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(u.find_spec("habana_frameworks") is None)'; then \
		$(PYTHON) -m venv --system-site-packages $(VENV) && \
		$(PYTHON) -c 'from importlib.metadata import version; print("torch===" + version("torch"))' > $(VENV)/torch.txt; \
	else \
		$(PYTHON) -m venv $(VENV) && echo 'torch==2.13.0' > $(VENV)/torch.txt; \
	fi
	$(BIN)/python -m pip install --quiet -r $(VENV)/torch.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo/run_demo.py

test: $(READY)
	$(BIN)/python -m pytest -m 'not slow'

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
