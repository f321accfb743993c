# Each target sets up what it needs in $(VENV). Pass more to pytest with PYTEST_ARGS='-k layer'.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# A worker holds a whole framework, and some tests start more processes.
MAX_WORKERS ?= 4
# The oldest Keras that we support, and the one that KerasHub needs.
HUB_KERAS := 3.15.1
OLDER_KERAS ?= 3.12.0 $(HUB_KERAS)

bin := $(VENV)/bin
library_sources := pyproject.toml CMakeLists.txt $(shell find keras_fastnorm/csrc -type f)
workers := -n auto --maxprocesses $(MAX_WORKERS)

.PHONY: demo test test-slow test-releases lint bench test-cpp test-sanitizers test-cross
# The installs share one environment, and each tool already uses every core.
.NOTPARALLEL:

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(bin)/python examples/resnet50_fit.py --train_steps=300 --model_dir=runs/demo

define on_each_backend
	KERAS_BACKEND=tensorflow $(bin)/python -m pytest tests $(1) $(PYTEST_ARGS)
	KERAS_BACKEND=jax $(bin)/python -m pytest tests $(1) $(PYTEST_ARGS)
	KERAS_BACKEND=torch $(bin)/python -m pytest tests $(1) $(PYTEST_ARGS)
endef

test: $(VENV)/.installed-dev
	$(call on_each_backend,$(workers))

# One at a time: some of these take gigabytes. oneDNN's allocator reserves twice what the largest
# touches, and by default stops at the machine's memory.
test-slow: export TF_MKL_ALLOC_MAX_BYTES = 68719476736
test-slow: $(VENV)/.installed-dev
	$(call on_each_backend,-m slow)

# Every layer that we convert, against each release's own stock, and KerasHub's models. The quick
# slice is in `make test` for the newest release, and `SWEEP=` runs that slice on the older ones.
SWEEP ?= -o addopts=--strict-markers
in_full := $(addprefix tests/contract/test_,attention.py dropout.py transformer_blocks.py head.py \
	recurrent.py predictor.py)
sweep := tests/contract/test_every_layer.py $(if $(SWEEP),$(in_full)) $(SWEEP) $(PYTEST_ARGS)
hub := build/keras-$(HUB_KERAS)
test-releases: $(VENV)/.installed-dev $(OLDER_KERAS:%=build/keras-%) build/hub
	for backend in tensorflow jax torch; do \
		run="KERAS_BACKEND=$$backend $(bin)/python -m pytest"; \
		echo PYTHONPATH=$(CURDIR)/$(hub):$(CURDIR)/build/hub $$run tests/hub $(sweep); \
		for path in $(filter-out $(hub),$(OLDER_KERAS:%=build/keras-%)) $(if $(SWEEP),.); do \
			echo PYTHONPATH=$$path $$run $(sweep); \
		done; \
	done | sed 's/ *$$//' | xargs -L 1 -P 2 env

build/keras-%: | $(bin)/python
	$(bin)/python -m pip install --no-deps --target $@ keras==$*

# Kept apart, since KerasHub's own requirements would replace Keras and TensorFlow.
build/hub: | $(bin)/python
	$(bin)/python -m pip install --no-deps --target $@ keras-hub==0.32.0 tensorflow-text \
		kagglehub kagglesdk regex sentencepiece 'tokenizers<1'

lint: $(VENV)/.installed-dev
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy

# Version 2 needs a newer C library than Debian 12 has.
build/libxsmm:
	micromamba create --yes --prefix $(CURDIR)/$@ --channel conda-forge libxsmm=1.17

# Without its dependencies, OpenVINO comes without its telemetry.
bench: $(VENV)/.installed-bench $(hub) build/hub build/libxsmm
	$(bin)/python -m pip install --no-deps openvino
	$(bin)/python benchmarks/run.py

# Builds in build/$(1) with the options $(2), and runs the C++ tests.
define cpp_tests
	$(bin)/cmake -S . -B build/$(1) -DFASTNORM_TESTS=ON -DFASTNORM_WERROR=ON $(2)
	$(bin)/cmake --build build/$(1) --parallel $(JOBS)
	$(bin)/ctest --test-dir build/$(1) --parallel $(JOBS) --output-on-failure --no-tests=error
endef

sanitize = -DCMAKE_BUILD_TYPE=None $(foreach language,C CXX, \
	-DCMAKE_$(language)_FLAGS='-O1 -g1 -fno-sanitize-recover=all $(addprefix -fsanitize=,$(1))')

test-cpp: | $(bin)/cmake
	$(call cpp_tests,cpp)

test-sanitizers: | $(bin)/cmake
	$(call cpp_tests,address,$(call sanitize,address undefined))
	$(call cpp_tests,thread,$(call sanitize,thread))

# Needs qemu-user, and g++-aarch64-linux-gnu or g++-x86-64-linux-gnu (Debian's names).
test-cross: | $(bin)/cmake
	$(call cpp_tests,cross,--toolchain $(CURDIR)/tests/cpp/other_architecture.cmake)

$(bin)/python:
	$(PYTHON) -m venv $(VENV)

$(bin)/cmake: | $(bin)/python
	$(bin)/python -m pip install cmake

# Python sources are used in place. Installing again is what rebuilds the library.
$(VENV)/.installed: $(library_sources) | $(bin)/python
	$(bin)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: $(library_sources) | $(bin)/python
	$(bin)/python -m pip install --editable '.[$*]'
	touch $(VENV)/.installed $@
