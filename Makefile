PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRANSFORMERS := $(VENV)/transformers
OLDEST ?= .venv-oldest
OLDEST_PYTHON ?= python3.10

# Under PYTHONDONTWRITEBYTECODE, each of many processes would otherwise compile the source again.
COMPILE := -m compileall -q lightning_qdaq callbacks datamodules hydra_plugins tests
# Tests often wait for a process, so it takes four workers to keep two cores busy.
PYTEST := pytest -n 4 --dist loadfile --no-loadscope-reorder --disable-warnings $(ARGS)

.PHONY: demo test test-quick test-oldest lint docs bench

demo: $(VENV)/.base
	$(BIN)/qdaq demo $(ARGS)

test: $(VENV)/.test $(TRANSFORMERS)
	$(BIN)/python $(COMPILE)
	QDAQ_TEST_TRANSFORMERS=$(abspath $(TRANSFORMERS)) $(BIN)/$(PYTEST)

# Leaves out every test that starts a process or a Trainer.
test-quick: $(VENV)/.test
	$(BIN)/pytest -n 2 --disable-warnings --quick $(ARGS)

# uv resolves each direct requirement in pyproject.toml to its lower bound.
test-oldest: $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --allow-existing --seed --no-python-downloads --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) --compile-bytecode --resolution lowest-direct --editable '.[test]'
	$(OLDEST)/bin/python $(COMPILE)
	$(OLDEST)/bin/$(PYTEST)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site is written to build/site. Any warning fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python $(COMPILE)
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

# Kept apart for the one test that needs it: where Lightning finds transformers, it imports it.
$(TRANSFORMERS): | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target $@.partial transformers
	$(BIN)/pip install --quiet --upgrade --target $@.partial --no-deps accelerate
	mv $@.partial $@

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	@touch $@
