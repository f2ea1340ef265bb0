# Each target makes a virtual environment and installs what it needs. With `VENV=` it uses
# $(PYTHON) as it is and installs nothing, for a machine with no network.
PYTHON ?= python3
VENV ?= .venv
# More requirements, such as PINS="jax[cuda12]" or PINS="jax==0.10.2".
PINS ?=
# Arguments for the demo, pytest or the benchmarks.
ARGS ?=
# Test processes.
JOBS ?= 2
# The extras for `bench`, which skips the rows of a missing peer. bench-torch takes several GB, and
# examples, for the training rows, needs JAX below 0.12. gpu-compiler is for the launch counts.
PEERS ?= bench bench-torch examples gpu-compiler
# XLA's GPU compiler pins JAX and takes 1.4 GB, so it has an environment of its own.
GPU_VENV ?= $(if $(VENV),$(VENV)-gpu)

RUN = $(if $(VENV),$(VENV)/bin/python,PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON))
needs = $(if $(VENV),$(addprefix $(VENV)/installed-,$(1)))
# The tests start many interpreters, and without bytecode each would compile the sources again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(RUN) -m pytest -q $(if $(VENV),-n $(JOBS) --dist worksteal)

.PHONY: demo test test-all test-portable test-without-posix test-gpu-compiler sanitize notebooks
.PHONY: test-ray lint bench bench-ray accelerator docs
.NOTPARALLEL:

demo: $(call needs,examples)
	$(RUN) examples/dqn_cartpole.py $(ARGS)

test: $(call needs,test-peers)
	$(PYTEST) -m "not notebook" $(ARGS)

test-all: $(call needs,test-peers)
	$(PYTEST) -m "not notebook" --full $(ARGS)

# Tests with the `path` fixture take both paths anyway. These others run again without the reader.
test-portable: $(call needs,test)
	JAXBUF_NATIVE=0 $(PYTEST) tests/step/test_dtypes.py tests/checkpoint/test_checkpoint.py \
		-k "host or disk" $(ARGS)

# Device and Host, with the modules and functions hidden that Windows lacks. The rest use Disk.
test-without-posix: $(call needs,test)
	$(PYTEST) -p tests.machines.without_posix tests/step/test_dtypes.py \
		tests/checkpoint/test_checkpoint.py tests/checkpoint/test_format.py \
		-k "(device or host) and not (disk or elsewhere or no_chunks or again or no_path)" $(ARGS)

IN_GPU_VENV = $(MAKE) --no-print-directory VENV=$(GPU_VENV) GPU_VENV=$(GPU_VENV) PINS=
GPU_INSTALLED = $(GPU_VENV)/installed-gpu-compiler
ifeq ($(VENV),$(GPU_VENV))
test-gpu-compiler: $(call needs,gpu-compiler)
	JAX_PLATFORMS=cpu $(PYTEST) -m gpu_compiler tests/xla $(ARGS)
else
test-gpu-compiler:
	$(IN_GPU_VENV) $@
endif

# At start-up Ray looks for a public address and asks cloud metadata addresses. So the two targets
# that start it run in a network namespace with no way out. The tests share one Ray instance.
OFFLINE = $(RUN) .ci/without_network.py $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
test-ray: $(call needs,test-ray)
	PYTHONDONTWRITEBYTECODE= $(OFFLINE) -m pytest -q -m ray tests/on_ray $(ARGS)

# test-ray brings Ray, and what the namespace needs.
bench-ray: $(call needs,bench-torch test-ray)
	$(OFFLINE) -m benchmarks.on_ray $(ARGS)

SANITIZED = $(RUN) -m pytest -q -s --full tests/offload/test_native.py tests/offload/test_offload.py \
	tests/offload/test_random_operations.py tests/offload/test_moved_directory.py \
	tests/offload/test_decoder.py tests/offload/test_hot_paths.py tests/offload/test_stacks.py \
	tests/offload/test_writable.py tests/cuda \
	-k "(race or any_numbers or warm or group or wrap or dropped or background or moved or 0-80 \
	or fuzzed or any_order or last or among_threads or half_written or test_faults or test_transfers \
	or draws_ahead or two_cards) and not (portable or 100)"
sanitize: $(call needs,test)
	JAXBUF_NATIVE=1 CC="gcc -g -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" $(SANITIZED)
	JAXBUF_NATIVE=1 CC="gcc -g -fsanitize=thread" TSAN_OPTIONS=ignore_noninstrumented_modules=1 \
		LD_PRELOAD="$$(gcc -print-file-name=libtsan.so)" setarch -R env $(SANITIZED)

notebooks: $(call needs,test-peers notebooks)
	$(PYTEST) -m notebook $(ARGS)

lint: $(call needs,lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as lint; lint()" --no-cache

# Where the GPU compiler cannot be installed, the launch counts are skipped.
COUNTS = $(and $(GPU_VENV),$(filter gpu-compiler,$(PEERS)))
bench: $(call needs,$(filter-out gpu-compiler,$(PEERS)))
	$(if $(COUNTS),-$(IN_GPU_VENV) $(GPU_INSTALLED))
	$(RUN) -m benchmarks $(if $(COUNTS),$$(test -e $(GPU_INSTALLED) && \
		echo --launches-python $(GPU_VENV)/bin/python)) $(ARGS)

# The main rows, then the core's tests, on JAX's default device. Both are chosen for ten minutes.
ROWS ?= loop/vector loop/vector-prioritized loop/vector-transitions loop/vector-slices \
	loop/samplers training/offloaded-pixel
CORE ?= tests/runtime/test_model.py tests/samplers/test_priorities.py tests/views/test_episodes.py \
	tests/runtime/test_draw.py tests/xla/test_transfers.py \
	tests/runtime/test_no_copy.py::test_a_training_loop_copies_nothing \
	tests/runtime/test_no_copy.py::test_offloading_copies_nothing
# Most of the tests' time goes to compiling, so they share the device if pytest-xdist is there.
WORKERS = $$($(RUN) -c "import os, xdist; print('-n', min(8, os.cpu_count()))" 2>/dev/null)
accelerator: $(call needs,test bench)
	$(RUN) -c "import jax; print(jax.devices()[0].device_kind, 'x', jax.device_count())"
	$(RUN) -m benchmarks $(ROWS) $(ARGS); rows=$$?; \
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(RUN) -m pytest -q --optimized $(WORKERS) $(CORE) && exit $$rows

# Builds the manual into site/. A broken link or a faulty docstring is an error.
docs: $(call needs,docs)
	NO_MKDOCS_2_WARNING=1 $(RUN) -m mkdocs build $(ARGS)

ifneq ($(VENV),)
$(VENV)/bin/python:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'jaxbuf needs Python 3.11 or later: set PYTHON=')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(RUN) -m pip install --quiet --disable-pip-version-check -e ".[$*]" $(foreach pin,$(PINS),"$(pin)")
	touch $@
endif
