PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test test-fast check docs bench bench-questions bench-gpu test-long test-nodes test-large test-slurm test-gpu test-trainium

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -I orchestrator/core/requirements.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable ".[dev]"
	touch $@

runs/demo.txt:
	mkdir -p runs
	$(PYTHON) -c "from pydoc_data.topics import topics; open('$@', 'w', encoding='utf-8').writelines(topics.values())"

demo: $(READY) runs/demo.txt
	$(BIN)/sweep run sweeps/demo.yaml

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The S3 tests need SeaweedFS's `weed`. Without it, and without micromamba to fetch it, they skip.
.tools/bin/weed:
	if ! command -v weed >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge seaweedfs; fi

test: $(READY) .tools/bin/weed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-fast: $(READY)
	$(BIN)/pytest --numprocesses 2 -m "not slow" $(ARGS)

test-long: $(READY) .tools/bin/weed
	SWEEP_TEST_LONG=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m long $(ARGS)

test-nodes: $(READY) .tools/bin/weed
	SWEEP_TEST_NODES=1 $(BIN)/pytest tests/cluster/test_jobs.py tests/cluster/test_nodes.py tests/cluster/test_drains.py

test-large: $(READY)
	SWEEP_TEST_LARGE=1 $(BIN)/pytest tests/training/test_memory.py

test-slurm: $(READY)
	SWEEP_TEST_SLURM=1 $(BIN)/pytest tests/cluster/test_slurm.py

# GPU_PYTHON=python3 takes the machine's own torch, and installs nothing.
test-gpu: $(if $(GPU_PYTHON),,$(READY))
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -m gpu tests/training/test_devices.py

bench-gpu: $(if $(GPU_PYTHON),,$(READY))
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

test-trainium: $(READY)
	$(BIN)/pytest -m trainium tests/training/test_devices.py

docs: $(READY)
	$(BIN)/python -m orchestrator.spec.key_docs > docs/keys.md

bench: $(READY)
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-questions: $(READY)
	$(BIN)/python -m benchmarks.questions $(ARGS)
