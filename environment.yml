# conda env create -f environment.yml && conda activate tpunb && jupyter lab notebooks/01-quickstart.ipynb
name: tpunb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cloudpickle
  - ipython
  - ipywidgets
  - jupyterlab
  - matplotlib-base
  - nbconvert
  - numpy
  - psutil
  - scikit-learn
  - tqdm
  - pip
  - pip:
      # Ray and JAX come with it, at the versions that TPU hosts get from pip.
      - -e .
