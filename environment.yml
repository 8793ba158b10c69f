# What aerodet needs from conda-forge. `make env` builds .conda/ from this file. The solver takes
# the CUDA builds of PyTorch and Detectron2 where it finds a driver, and the CPU builds elsewhere.
name: aerodet
channels:
  - conda-forge
dependencies:
  - python>=3.13  # the newest that Detectron2 has a build for
  - pip
  - detectron2=0.6
  - pytorch>=2.7
  - timm>=1.0.15
  - safetensors
  - scipy
  - shapely>=2.1
  - py-opencv
  - rasterio>=1.4
  - libgdal-jp2openjpeg>=3.12
  - affine>=3
  - pyogrio
  - pyproj
  - matplotlib-base
  - pycocotools
  - tensorboard
  - click>=8.2
  - rich
