"""The one exception that aerodet raises on purpose."""


class AerodetError(Exception):
    """A problem that the user can fix. The commands print its message without a traceback."""


_TRAINING_PACKAGES = "detectron2", "fvcore", "safetensors", "scipy", "timm", "torch", "torchvision"


def missing_extra(error: ImportError) -> str | None:
    """Say how to install the training extra, if its absence is what made an import fail."""
    package = (error.name or "").partition(".")[0]
    if package not in _TRAINING_PACKAGES and "detectron2" not in (error.path or ""):
        return None
    return (
        f"Training, exporting and .safetensors models need PyTorch and Detectron2 ({error}). "
        "Run `make env` in a clone of aerodet's repository. For a conda environment of your own, "
        "run `conda install -c conda-forge detectron2`, and in that clone `pip install '.[train]'` "
        "or, to export too, `pip install '.[export]'`. An ONNX model needs neither."
    )
