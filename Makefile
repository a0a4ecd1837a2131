PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-fast test-ray lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/rayreplay run examples/traces/fsdp_tp/logs --backend cpu

# The two halves run side by side, and each prints its output when it ends.
test: install
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory test-fast test-ray

# On all cores, and at low priority, so that the other half meets its deadlines.
test-fast: install
	nice $(BIN)/python -m pytest -m "not ray and not gpu" --numprocesses=auto --dist=worksteal

test-ray: install
	$(BIN)/python -m pytest -m "ray or gpu" -o cache_dir=.pytest_cache/ray

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
