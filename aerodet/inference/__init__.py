"""Running any detector over scenes of any size. Nothing here needs PyTorch."""

from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.prediction import Prediction
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings

__all__ = ["Backend", "Prediction", "Predictor", "RawDetections", "Settings"]
