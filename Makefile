# Each target makes the environment that it needs. These variables change how:
PYTHON ?= python3
VENV ?= .venv
# uv is used where it is present. `make UV=` uses pip, which reads pip.conf.
UV ?= $(shell command -v uv)
# `make LIBTPU=no` doesn't try to install libtpu.
LIBTPU ?= yes

BIN := $(VENV)/bin

.PHONY: lab lab-torch demo lint lint-js test-quick test test-all test-newest test-newest-jax test-oldest \
	test-colab test-torch test-trainers test-maxtext reference pictures bench stress

# $(call create,ENVIRONMENT,PYTHON) and $(call install,ENVIRONMENT)
create = test -x $(1)/bin/python || $(if $(UV),"$(UV)" venv --seed --python $(2),$(2) -m venv) $(1)
install = $(if $(UV),"$(UV)" pip install --compile-bytecode --python $(1)/bin/python,$(1)/bin/python -m pip install)
# libtpu has a step of its own, as some indexes refuse it. That is an error only on a machine with TPU chips.
add_libtpu = $(if $(filter no,$(LIBTPU)),,UV="$(UV)" $(1)/bin/tpunb install-libtpu --optional)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpunb needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(call create,$(VENV),$(PYTHON))

$(VENV)/.lab: pyproject.toml | $(BIN)/python
	$(call install,$(VENV)) -e '.[lab,train]'
	$(call add_libtpu,$(VENV))
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(call install,$(VENV)) -e '.[lab,train,test,dev]'
	$(call add_libtpu,$(VENV))
	@touch $@ $(VENV)/.lab

lab: $(VENV)/.lab
	$(BIN)/jupyter lab $(LAB_FLAGS) --ServerApp.root_dir=. notebooks/01-quickstart.ipynb

demo: $(VENV)/.lab
	TPUNB_WIDGETS=0 $(BIN)/jupyter nbconvert --execute --to html --output-dir build notebooks/01-quickstart.ipynb

node_modules/.ready: package.json
	npm install --no-package-lock --no-audit --no-fund
	@touch $@

lint-js: node_modules/.ready
	npm run --silent lint

# Without npm the JavaScript isn't linted, except in CI, where that is an error.
lint: $(VENV)/.dev $(if $(CI)$(shell command -v npm),lint-js)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: lint
	$(BIN)/pytest tests/unit $(PYTEST_FLAGS)

test: lint
	$(BIN)/pytest tests/unit tests/slice $(PYTEST_FLAGS)

# The training notebook with few steps, for Colab's environment.
SHORT_TRAINING := tests/system/test_notebooks.py::test_the_short_form_of_the_training_notebook

test-all: test
	$(BIN)/pytest tests/system --deselect $(SHORT_TRAINING) $(PYTEST_FLAGS)

# The tests that require every hook into another library to be on. The first needs no cluster.
HOOK_TESTS := tests/unit/process/test_hooks.py tests/slice/test_hooks.py

# The tests that rest on JAX's private names. A version between those of `make test` and the latest runs the first list.
SOME_JAX_TESTS := tests/unit/backends tests/unit/protection tests/unit/planning/test_hlo.py \
	tests/unit/planning/test_estimates.py $(HOOK_TESTS) tests/slice/test_guard.py \
	tests/slice/test_profiles.py::test_a_healthy_run_has_no_finding_goes_on_and_is_saved
JAX_TESTS := $(SOME_JAX_TESTS) tests/system/test_planning.py \
	$(addprefix tests/slice/test_,collectives.py comms.py guard_arguments.py guard_waits.py lone_launches.py scripts.py \
		simulated_chips.py)

# Those that need Flax or Orbax, which the latest JAX may not have.
TRAIN_EXTRA_TESTS := $(addprefix tests/slice/test_,comms.py full_devices.py guard_arguments.py protection.py \
	protected_scopes.py)

# The tests that rest on Python's frames and bytecode, its signals, its pickles and its TLS.
FRAME_TESTS := tests/unit/protection/test_following.py tests/unit/runtime tests/unit/training/test_breaking.py \
	tests/unit/training/test_steps.py tests/unit/files/test_pinning.py
PYTHON_TESTS := $(FRAME_TESTS) tests/unit/guard tests/unit/process tests/unit/transport \
	$(addprefix tests/slice/test_,interrupts.py pausing.py planning.py)

# What a user of the newest Python gets with the `train` extra today.
NEWEST_PYTHON ?= python3.13
.venv-newest/.ready: pyproject.toml
	$(call create,$(@D),$(NEWEST_PYTHON))
	$(call install,$(@D)) --upgrade -e '.[train,test]'
	$(call add_libtpu,$(@D))
	@touch $@

test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest $(sort $(SOME_JAX_TESTS) $(PYTHON_TESTS) $(TRAIN_EXTRA_TESTS)) $(PYTEST_FLAGS)

# The latest JAX, which needs Python 3.12. Flax may not support it yet, so this environment has none.
NEWER_PYTHON ?= python3.12
.venv-jax/.ready: pyproject.toml
	$(call create,$(@D),$(NEWER_PYTHON))
	$(call install,$(@D)) --upgrade -e '.[test]' jax
	$(call add_libtpu,$(@D))
	@touch $@

test-newest-jax: .venv-jax/.ready
	.venv-jax/bin/pytest $(sort $(JAX_TESTS) $(FRAME_TESTS)) $(PYTEST_FLAGS)

# The floors in pyproject.toml, always without libtpu. IPython, ipykernel and ipywidgets are those that Colab has.
.venv-oldest/.ready: pyproject.toml
	$(call create,$(@D),$(PYTHON))
	$(call install,$(@D)) -e '.[test]' flax 'ray==2.52.0' 'jax==0.10.0' \
		'ipython==7.34.0' 'ipykernel==6.17.1' 'ipywidgets==7.7.1' 'matplotlib==3.8.4' 'numpy==2.0.2' \
		'pillow==10.1.0' 'anywidget==0.9.13'
	@touch $@

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest $(HOOK_TESTS) \
		$(addprefix tests/slice/test_,cells.py guard.py guard_arguments.py lone_launches.py ray_node.py inspection.py transfer.py dashboards.py) $(PYTEST_FLAGS)

# The documented install, on top of the versions that a TPU runtime of Colab has had.
.venv-colab/.ready: pyproject.toml
	$(call create,$(@D),$(NEWEST_PYTHON))
	$(call install,$(@D)) 'jax==0.7.2' 'jaxlib==0.7.2' 'flax==0.11.2' 'optax==0.2.8' 'orbax-checkpoint==0.12.8' \
		'numpy==2.1.3' 'ipython==7.34.0' 'ipykernel==6.17.1' 'ipywidgets==7.7.1'
	$(call install,$(@D)) -e '.[train,test]'
	@touch $@

test-colab: .venv-colab/.ready
	.venv-colab/bin/pytest $(firstword $(HOOK_TESTS)) $(SHORT_TRAINING) $(PYTEST_FLAGS)

# torch_xla and current JAX need different versions of libtpu, and so an environment each.
.venv-torch/.ready: pyproject.toml
	$(call create,$(@D),$(PYTHON))
	$(call install,$(@D)) -e '.[lab,torch,test]'
	@touch $@

lab-torch: .venv-torch/.ready
	.venv-torch/bin/jupyter lab $(LAB_FLAGS) --ServerApp.root_dir=. notebooks/06-pytorch.ipynb

test-torch: .venv-torch/.ready
	.venv-torch/bin/pytest $(firstword $(HOOK_TESTS)) tests/torch_xla $(PYTEST_FLAGS)

# The bound on Numba keeps the resolver from a release that is older than this Python.
.venv-trainers/.ready: pyproject.toml
	$(call create,$(@D),$(PYTHON))
	$(call install,$(@D)) -e '.[train,test]' brax equinox google-tunix keras 'numba>=0.60' tensorboard wandb
	@touch $@

test-trainers: .venv-trainers/.ready
	.venv-trainers/bin/pytest $(firstword $(HOOK_TESTS)) tests/trainers $(PYTEST_FLAGS)

# MaxText has no extra for CPUs, so this takes what it needs on a TPU, without libtpu.
.venv-maxtext/.ready: pyproject.toml
	$(call create,$(@D),$(NEWER_PYTHON))
	$(call install,$(@D)) --no-deps maxtext
	$(@D)/bin/python tests/maxtext/requirements.py > $(@D)/requirements.txt
	$(call install,$(@D)) -r $(@D)/requirements.txt -e '.[train,test]' clu tensorboard tensorflow-cpu
	@touch $@

test-maxtext: .venv-maxtext/.ready
	.venv-maxtext/bin/pytest $(firstword $(HOOK_TESTS)) tests/maxtext $(PYTEST_FLAGS)

reference: $(VENV)/.dev
	$(BIN)/python docs/make_reference.py

pictures: $(VENV)/.dev
	PATH=$(abspath $(BIN)):$$PATH $(BIN)/python -m docs.make_pictures

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

stress: $(VENV)/.dev
	$(BIN)/python -m benchmarks.stress_mixed
	$(BIN)/python -m benchmarks.stress_interrupts
	$(BIN)/python -m benchmarks.stress_guard
	$(BIN)/python -m benchmarks.stress_copies
	$(BIN)/python -m benchmarks.stress_weights
