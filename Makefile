VENV ?= .venv
BIN := $(VENV)/bin
# The GPU targets use the machine's own environment, and install nothing.
PYTHON ?= python3

.PHONY: setup demo test lint benchmark test-te-releases test-consumers test-hosts test-gpu

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml scripts/setup_venv.sh lora_bridge/rehearsal/install.py
	scripts/setup_venv.sh $(VENV)
	touch $@

demo: setup
	$(BIN)/torchrun scripts/train_lora.py --recipe granite-moe-cpu

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m scripts.benchmark

test-te-releases: setup
	$(BIN)/python scripts/check_te_releases.py

test-consumers: setup
	$(BIN)/python scripts/check_consumers.py

test-hosts: setup
	$(BIN)/python scripts/check_hosts.py

test-gpu:
	$(PYTHON) -m pytest -m gpu tests/adapters tests/ops tests/models tests/engines/test_logprobs.py \
		tests/engines/test_transformers_engine.py tests/vendors/test_backends.py
