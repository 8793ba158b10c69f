"""QO-DETR, a query-based detector with horizontal boxes.

Importing it registers the model, its model names and the benchmarks.
"""

import aerodet.data.catalog  # noqa: F401  (registers the benchmarks)
from aerodet.registry import register_detector
from qodetr.config import add_qodetr_config
from qodetr.detector import QODETR

__all__ = ["QODETR", "add_qodetr_config"]

register_detector(
    "QODETR",
    add_qodetr_config,
    {
        "qodetr": "qodetr/r50.yaml",
        "qodetr-plus": "qodetr/plus.yaml",
        "qodetr-small": "qodetr/small.yaml",
    },
)
