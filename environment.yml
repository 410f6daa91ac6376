name: probdet
channels: [conda-forge]
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10
  - torchvision
  - mongodb
  - pip
