VENV ?= .venv
BIN := $(VENV)/bin
# The GPU targets use the machine's own environment, and install nothing.
PYTHON ?= python3
# The tests use tiny models, so two processes of one thread each are faster than one of two. Each needs about 6 GB.
TEST_PROCESSES ?= 2
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(TEST_PROCESSES) --dist loadfile

.PHONY: setup demo test test-slow lint benchmark test-te-releases test-consumers test-servers test-hosts test-gguf test-nodes test-gpu gpu-report

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml scripts/setup_venv.sh lora_bridge/rehearsal/install.py
	scripts/setup_venv.sh $(VENV)
	touch $@

demo: setup
	$(BIN)/torchrun scripts/train_lora.py --recipe granite-moe-cpu

test: setup
	$(PYTEST_IN_PARALLEL) -m "not slow"

test-slow: setup
	$(PYTEST_IN_PARALLEL) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m scripts.benchmark

test-te-releases: setup
	$(BIN)/pytest tests/external/test_te_releases.py

test-consumers: setup
	$(BIN)/pytest tests/external/test_consumers.py

test-servers: setup
	$(BIN)/pytest tests/external/test_live_servers.py

test-hosts: setup
	$(BIN)/pytest tests/external/test_hosts.py

test-gguf: setup
	$(BIN)/pytest -s tests/external/test_llama_cpp.py

# It needs root, to make network namespaces.
test-nodes: setup
	$(BIN)/pytest tests/external/test_two_nodes.py

test-gpu:
	$(PYTHON) -m pytest -m gpu tests/adapters tests/ops tests/models tests/sampling \
		tests/engines/test_logprobs.py tests/engines/test_transformers_engine.py

gpu-report:
	$(PYTHON) -m scripts.gpu_report
