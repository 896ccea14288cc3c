# .python-version names 3.14, since lz4 and the peers of `make bench` have no wheel for 3.15.
PYTHON ?= $(shell for p in python$$(cat .python-version) python3 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
SHELL_SCRIPTS := .ci/run deploy/image/leafwise-cli tests/containers/stand-ins/kafka/run \
	$(wildcard tests/containers/stand-ins/*/*.sh)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

# The tests start hundreds of processes. Each module is compiled once, when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-containers drill bench programs lint compile install constraints

demo: install
	$(BIN)/leafwise demo --exit

# Three workers fill two cores, since the tests on Kafka mostly wait.
test: .venv/has-dev
	$(MAKE) --no-print-directory --jobs 2 lint compile
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# The images, the compose stack and testcontainers: see docs/containers.md. ONLY goes to pytest.
test-containers: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m containers $(ONLY)

# The peers get an environment of their own, so that `make constraints` does not pin them.
bench: .venv/bench/has-peers
	.venv/bench/bin/python benchmarks/speed $(ONLY)

.venv/bench/has-peers: pyproject.toml constraints.txt | $(BIN)/pip
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/python -m pip install --quiet -c constraints.txt -e '.[bench]'
	@touch $@

# The fault drill, with 25 times the traffic that `make test` gives it, and with three brokers.
drill: .venv/has-dev
	DRILL_UNITS=10000 $(BIN)/pytest tests/deployed/test_faults.py tests/deployed/test_replication.py

# Some tests need these. Where they cannot be installed, those tests say that they were skipped.
programs:
	@for program in haproxy chromium shellcheck; do \
		PATH="$$PATH:/usr/sbin" command -v $$program >/dev/null || [ "$$(id -u)" != 0 ] || \
		! command -v apt-get >/dev/null || \
		{ apt-get update -qq && apt-get install -qq --no-install-recommends $$program >/dev/null; }; \
	done

lint: .venv/has-dev programs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@if command -v shellcheck >/dev/null; then shellcheck $(SHELL_SCRIPTS); \
		else echo "NOT LINTED: the shell scripts. Install shellcheck."; test -z "$$CI"; fi

compile: .venv/has-dev
	$(BIN)/python tests/support/compile_kernels.py

install: .venv/has-leafwise

# Pin what is installed now. Run it after changing a dependency.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude leafwise --exclude pip > constraints.txt

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "leafwise needs Python 3.14 or newer; set PYTHON to one" >&2; exit 2; }
	$(PYTHON) -m venv .venv

.venv/has-leafwise: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile -e '.[dev]'
	@touch $@ .venv/has-leafwise
