"""IGOFormer, a query-based detector of oriented objects. Importing it registers the model."""

from igoformer.config import add_igoformer_config
from igoformer.detector import IGOFormer

__all__ = ["IGOFormer", "add_igoformer_config"]
