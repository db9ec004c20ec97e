# conda env create -f environment.yml && conda activate gguf-workbench
name: gguf-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - cupy>=14 # it stays unused where there is no NVIDIA driver
  - make
  - ml_dtypes
  - pip
  - pip:
      - -e .[dev,lab]
