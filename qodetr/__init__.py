"""QO-DETR, a query-based detector of upright objects. Importing it registers the model."""

from qodetr.config import add_qodetr_config
from qodetr.detector import QODETR

__all__ = ["QODETR", "add_qodetr_config"]
