# What pip cannot provide. `make` adds probdet and its other dependencies from pyproject.toml.
# Build strings are left open, so that the solver picks CUDA builds where there is a driver.
name: probdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10,<3
  - torchvision
  - mongodb>=8
  - pip
