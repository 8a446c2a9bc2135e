PYTHON ?= python3
CLUSTER ?= cluster.yaml
RESULTS ?= gpu-results.txt
BIN := .venv/bin

.PHONY: install demo weights test quick lint wheel-check faults bench gpu docs tutorials dist cluster-up cluster-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/longtail demo

# The published weights of the default backbones, about 600 MB. Tests say so if they lack one.
weights: install
	$(BIN)/python -m tests.published_weights

# Two processes share the cores, so torch's idle threads must sleep and not spin.
test: lint weights
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

# The tests that need no Ray, no browser and no download, without those that walk through whole commands many times.
quick: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 -m 'not ray and not slow' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel in $(WHEEL_DIR), by default a new one, and runs a study with it outside the checkout.
wheel-check: install
	$(BIN)/python -m tests.wheel_check $(WHEEL_DIR)

faults: install
	LONGTAIL_ALL_FAULTS=1 $(BIN)/pytest tests/orchestrator/test_damage.py
	$(BIN)/python -m tests.faults_in_process $(ARGS)
	$(BIN)/python -m tests.faults_on_ray $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(if $(COLLECTION),--collection '$(COLLECTION)') $(ARGS)

# Needs only $(PYTHON) with the training libraries and pytest and hypothesis: no Ray, and no download.
gpu:
	$(PYTHON) -m benchmarks.gpu $(RESULTS)

docs: install
	$(BIN)/python -m docs.generate

tutorials: install
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m docs.tutorials

dist: install
	rm -rf build dist
	$(BIN)/python -m build --wheel --outdir dist
	cp constraints.txt dist/

cluster-up: dist
	$(BIN)/ray up $(CLUSTER) $(ARGS)

# Launches real clusters on test hosts inside this machine. It says what it needs if that is missing.
cluster-check: weights
	COLLECTION='$(COLLECTION)' $(BIN)/python -m tests.cluster $(ARGS)
