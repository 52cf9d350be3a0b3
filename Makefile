# Every target sets up what it needs in .venv. The machine needs Python 3.11+, make and a C compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard tsckpt/*.pyx tsckpt/*.pxd tsckpt/*.h)
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test lint bench clean

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

test: $(VENV)/built $(VENV)/group-test $(VENV)/oracle
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/built $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint tsckpt/*.pyx tsckpt/*.pxd
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/built $(VENV)/group-test $(VENV)/group-bench $(VENV)/oracle
	$(BIN)/pytest bench --benchmark-quiet $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info tsckpt/*.so

$(VENV)/made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	touch $@

$(VENV)/built: pyproject.toml setup.py $(KERNELS) | $(VENV)/made
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/group-%: pyproject.toml | $(VENV)/made
	$(BIN)/pip install --quiet --group $*
	touch $@

# Only a missing wheel is excused. Any other failure must not turn into skipped tests.
$(VENV)/oracle: pyproject.toml | $(VENV)/made
	$(BIN)/pip install --quiet --only-binary :all: --group oracle 2> $@.log \
	    || { grep "No matching distribution found for tensorflow" $@.log \
	         && echo "The tests that compare with TensorFlow will be skipped."; } \
	    || { cat $@.log; false; }
	touch $@
