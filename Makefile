PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: lab lab-torch demo test test-quick test-newest-jax test-oldest test-torch bench stress

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpunb needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[lab,train,tpu]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[lab,train,tpu,test,dev]'
	touch $@ $(VENV)/.lab

lab: $(VENV)/.lab
	$(BIN)/jupyter lab $(LAB_FLAGS) --ServerApp.root_dir=. notebooks/01-quickstart.ipynb

demo: $(VENV)/.lab
	TPUNB_WIDGETS=0 $(BIN)/jupyter nbconvert --execute --to html --output-dir build notebooks/01-quickstart.ipynb

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(PYTEST_FLAGS)

test-quick:
	$(MAKE) test PYTEST_FLAGS='$(foreach name,browser connect jobs notebooks up,--ignore tests/test_$(name).py)'

# The newest JAX needs Python 3.12, and the guard rests on JAX's private names.
NEWER_PYTHON ?= python3.12
.venv-newest/.ready: pyproject.toml
	test -x .venv-newest/bin/python || $(NEWER_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade -e '.[train,tpu,test]' jax
	touch $@

test-newest-jax: .venv-newest/.ready
	.venv-newest/bin/python -m pip install --quiet --upgrade 'jax[tpu]'
	.venv-newest/bin/pytest tests/test_guard.py tests/test_interrupts.py tests/test_hlo.py tests/test_collectives.py

# The floors in pyproject.toml. IPython, ipykernel and ipywidgets are those that Colab has.
.venv-oldest/.ready: pyproject.toml
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -e '.[test]' flax 'ray==2.52.0' 'jax==0.10.0' \
		'ipython==7.34.0' 'ipykernel==6.17.1' 'ipywidgets==7.7.1' 'matplotlib==3.8.4' 'numpy==2.0.2'
	touch $@

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest tests/test_cells.py tests/test_guard.py tests/test_seeing.py tests/test_transfer.py

# torch_xla and current JAX need different versions of libtpu, and so an environment each.
.venv-torch/.ready: pyproject.toml
	test -x .venv-torch/bin/python || $(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet -e '.[lab,torch,test]'
	touch $@

lab-torch: .venv-torch/.ready
	.venv-torch/bin/jupyter lab $(LAB_FLAGS) --ServerApp.root_dir=. notebooks/06-pytorch.ipynb

test-torch: .venv-torch/.ready
	.venv-torch/bin/pytest tests/torch_xla

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

stress: $(VENV)/.dev
	$(BIN)/python -m benchmarks.stress_mixed
	$(BIN)/python -m benchmarks.stress_interrupts
