"""IGOFormer, a query-based detector of oriented objects.

Importing it registers the model, its model names and the benchmarks.
"""

import aerodet.data.catalog  # noqa: F401  (registers the benchmarks)
from aerodet.registry import register_detector
from igoformer.config import add_igoformer_config
from igoformer.detector import IGOFormer

__all__ = ["IGOFormer", "add_igoformer_config"]

register_detector(
    "IGOFormer",
    add_igoformer_config,
    {
        "igoformer": "igoformer/r50.yaml",
        "igoformer-plus": "igoformer/plus.yaml",
        "igoformer-small": "igoformer/small.yaml",
        "igoformer-nano": "igoformer/nano.yaml",
        "igoformer-tiny": "igoformer/tiny.yaml",
    },
)
