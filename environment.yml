# conda env create -f environment.yml && conda activate tpunb && jupyter lab notebooks/01-quickstart.ipynb
# To plan for a slice, or to run on TPU chips, also run `tpunb install-libtpu` in the environment.
name: tpunb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - anywidget
  - cloudpickle
  - cryptography
  - ipython
  - ipywidgets
  - jupyterlab
  - matplotlib-base
  - nbconvert
  - numpy
  - pillow
  - psutil
  - python-xxhash
  - scikit-learn
  - tqdm
  - pip
  - pip:
      # Ray and JAX come with it, at the versions that TPU hosts get from pip.
      - -e .
