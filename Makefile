# Every target sets up what it needs in .venv. The machine needs Python 3.11+, make and a C compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(shell find tsckpt -name "*.pyx" -o -name "*.px[di]" -o -name "*.h")
SECONDS ?= 900
KERNEL_TESTS := tests/kernels tests/formats tests/transfer tests/api
# Python's own allocator would hide overruns, and Python frees little at exit.
SANITIZER_OPTIONS := PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo check test lint bench gpu sanitize fuzz dist clean

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

check: lint $(VENV)/group-test
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal --ignore tests/frameworks \
	    -m "not framework and not exhaustive" $(ARGS)

test: $(VENV)/built $(VENV)/group-test $(VENV)/group-frameworks $(VENV)/oracle $(VENV)/transformers-4
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/built $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter-out %.h,$(KERNELS))
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

bench: $(VENV)/built $(VENV)/group-test $(VENV)/group-frameworks $(VENV)/group-bench $(VENV)/oracle
	.ci/with-seaweedfs $(BIN)/pytest bench -p no:logging $(ARGS)

gpu: $(VENV)/built $(VENV)/group-gpu
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU.')"
	$(BIN)/pytest --quiet tests/frameworks/test_pytorch_devices.py $(ARGS)
	$(BIN)/python -m bench.gpu

# ASan must find C++'s library at its start, or it aborts when TensorStore throws.
sanitize: $(VENV)/built $(VENV)/group-test $(VENV)/group-build
	$(call instrumented_copy,gcc,address$(comma)undefined)
	cd build/$@ && $(SANITIZER_OPTIONS) LD_PRELOAD="$$(gcc -print-file-name=libasan.so) libstdc++.so.6" \
	    $(abspath $(BIN))/pytest --capture=sys $(KERNEL_TESTS)

fuzz: $(VENV)/built $(VENV)/group-fuzz
	$(call instrumented_copy,clang,address$(comma)undefined$(comma)fuzzer-no-link)
	cd build/$@ && $(SANITIZER_OPTIONS) \
	    LD_PRELOAD=$$($(abspath $(BIN))/python -c "import atheris; print(atheris.path())")/asan_with_fuzzer.so \
	    $(abspath $(BIN))/python -m fuzz.run -max_total_time=$(SECONDS) $(ARGS)

# Builds a copy of the project in build/<target>, with compiler $(1) and sanitizers $(2).
comma := ,
define instrumented_copy
	mkdir -p build/$@
	tar c --exclude "*.so" pyproject.toml setup.py README.md LICENSE tsckpt tests fuzz | tar x -C build/$@
	cd build/$@ && CC=$(1) LDSHARED="$(1) -shared" \
	    CFLAGS="-O1 -g -fsanitize=$(2) -fno-sanitize-recover=all" \
	    $(abspath $(BIN))/python setup.py --quiet build_ext --inplace --parallel 2
endef

dist: $(VENV)/group-dist
	rm -rf build/dist dist
	$(BIN)/python -m build --quiet --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir build/dist/repaired build/dist/*.whl
	$(BIN)/python .ci/shrink-wheel.py build/dist/repaired/*.whl dist
	$(BIN)/abi3audit --strict --summary dist/*.whl
	mv build/dist/*.tar.gz dist

clean:
	rm -rf $(VENV) build dist *.egg-info
	find tsckpt -name "*.so" -delete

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

# It cannot share an environment with today's transformers, so its test builds one from this folder.
$(VENV)/transformers-4: pyproject.toml | $(VENV)/made
	rm -rf $@ $@.new
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@.new --group transformers-4
	mv $@.new $@

# Only a missing wheel is excused. Any other failure must not turn into skipped tests.
$(VENV)/oracle: pyproject.toml | $(VENV)/made
	$(BIN)/pip install --quiet --only-binary :all: --group oracle 2> $@.log \
	    || { grep "No matching distribution found for tensorflow" $@.log \
	         && echo "The tests that compare with TensorFlow will be skipped."; } \
	    || { cat $@.log; false; }
	touch $@
