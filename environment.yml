# What aerodet needs from conda-forge. `make env` builds .conda/ from this file. Where there is an
# NVIDIA GPU, it also takes the lines that begin with `# gpu:`.
name: aerodet
channels:
  - conda-forge
dependencies:
  - python>=3.13  # the newest that Detectron2 has a build for
  - pip
  - detectron2=0.6
  - pytorch>=2.9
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
  # Left to itself, the solver may prefer a newer CPU build.
  # gpu: - pytorch=*=cuda*
  # gpu: - detectron2=*=cuda*
  # Triton compiles a launcher for each kernel against cuda.h, and its package brings neither.
  # gpu: - cuda-cudart-dev
  # gpu: - gcc
  # gpu: - gxx
