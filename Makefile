PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
PARALLEL ?= -n 2 --dist worksteal
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Only the modules in use get compiled, by their first import. Without that, each start takes 10 s longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-long test-deepspeed test-fp8-oracle test-matrix test-hpu recipe-hpu lint format

install: $(READY)

# A Gaudi image's torch must match its bridge, so the environment sees it and pip may not replace it.
$(READY): setup.py
	if $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(u.find_spec("habana_frameworks") is None)'; then \
		$(PYTHON) -m venv --system-site-packages $(VENV) && \
		$(PYTHON) -c 'from importlib.metadata import version; print("torch===" + version("torch"))' > $(VENV)/torch.txt; \
	else \
		$(PYTHON) -m venv $(VENV) && echo 'torch==2.13.0' > $(VENV)/torch.txt; \
	fi
	$(BIN)/python -m pip install --quiet --no-compile -r $(VENV)/torch.txt -e '.[$(EXTRAS)]' $(PINS)
	$(BIN)/python -c 'import optimum_gaudi.recipes.ctc'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo/run_demo.py

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m 'not slow and not long'

test-slow: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m 'slow and not long'

test-long: $(READY) $(VENV)/agents
	OPTIMUM_GAUDI_AGENTS=$(abspath $(VENV))/agents/bin/python $(BIN)/python -m pytest -m long

# The voice frameworks pin packages of their own.
$(VENV)/agents:
	$(PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet 'pipecat-ai[openai]' livekit-plugins-openai || { rm -rf $@; exit 1; }

# DeepSpeed compiles an extension on first use, and slows every start once it is installed.
test-deepspeed:
	$(MAKE) install VENV=$(VENV)/deepspeed EXTRAS=test PINS=deepspeed
	PATH="$(abspath $(VENV))/deepspeed/bin:$$PATH" python -m pytest tests/training/test_distributed.py

# Apart for the same reason: transformers imports Neural Compressor's torchao wherever it is installed.
test-fp8-oracle:
	$(MAKE) install VENV=$(VENV)/oracle EXTRAS=test PINS="neural-compressor-pt==3.10 'torchao==0.18.*'"
	$(VENV)/oracle/bin/python -m pytest tests/inference/test_fp8.py -k neural_compressor

# Each release gets an environment of its own: they need different Hub clients and tokenizers.
RELEASES ?= 4.55.4 4.57.6 5.0.0 newest
MATRIX_TESTS := tests/models tests/test_adapter.py tests/training tests/cli/test_finetune.py \
	tests/cli/test_finetune_options.py tests/cli/test_other_recipes.py tests/cli/test_whisper.py \
	tests/cli/test_text.py tests/cli/test_saved_models.py tests/cli/test_calibrate.py tests/cli/test_conformers.py \
	'tests/simulator/test_simulated_card.py::test_gaudi_2[lazy]'
PINS_newest := --upgrade 'transformers<6'
PINS_4.55.4 := transformers==4.55.4 accelerate==1.10.1

test-matrix: $(addprefix test-transformers-,$(RELEASES))

test-transformers-%:
	$(MAKE) install VENV=$(VENV)/matrix/$* EXTRAS=test PINS="$(or $(PINS_$*),transformers==$*)"
	$(if $(filter 4.55.%,$*),$(VENV)/matrix/$*/bin/python -m pip install --quiet --no-deps optimum-habana==1.21.2)
	$(VENV)/matrix/$*/bin/python -m pytest $(PARALLEL) -m 'not slow and not long' $(MATRIX_TESTS)

# The bridge's mode is fixed for a process, so the device tests run once in each.
HPU_MODES ?= lazy eager

test-hpu: $(READY)
	status=0; for mode in $(HPU_MODES); do \
		PT_HPU_LAZY_MODE=$$([ $$mode = lazy ] && echo 1 || echo 0) $(BIN)/python -m pytest -rfEsxX tests/hardware || status=1; \
	done; exit $$status

recipe-hpu: $(READY)
	$(if $(LIBRISPEECH),,$(error Name the corpus: make recipe-hpu LIBRISPEECH=/path/to/LibriSpeech))
	$(BIN)/python benchmarks/librispeech_recipe.py $(LIBRISPEECH) runs/librispeech-$(firstword $(HPU_MODES)) \
		--hpu_mode $(firstword $(HPU_MODES)) $(FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
