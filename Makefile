# Each target installs what it needs into .venv. Only Python 3.14 or later must be there.
PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: demo test test-bounds lint bench reference lock

demo: .venv/with-demo
	$(BIN)/yoda-stream demo $(ARGS)

# Compiling first keeps every test process from compiling the same kernels.
test: .venv/with-test
	$(BIN)/yoda-stream compile --all
	$(BIN)/pytest -q -m "not extra" -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# Kernels check no array bounds when serving. These are compiled with checks, and cached apart.
test-bounds: .venv/with-test
	NUMBA_BOUNDSCHECK=1 $(BIN)/yoda-stream compile --all
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q -m "not extra and not kafka" -n 2 --dist worksteal \
		tests/kernels tests/domain tests/engine tests/models $(ARGS)

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-test
	$(BIN)/python -m benchmarks $(ARGS)

reference: .venv/with-test
	$(BIN)/python -m docs.generate

# Keeps the versions that still fit pyproject.toml; ARGS=--upgrade moves them all.
lock: $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.14 \
		--no-header --no-annotate -o requirements.lock $(ARGS)

.venv/with-%: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "installing the dependencies into .venv" >&2
	@$(BIN)/pip install -q --disable-pip-version-check -c requirements.lock -e ".[demo,$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv .venv
