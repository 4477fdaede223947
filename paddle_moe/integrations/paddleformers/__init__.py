"""Our experts in PaddleFormers' models. Importing this package does not import PaddleFormers."""

from ._paddlefleet import stand_in_if_missing as _stand_in_if_missing
from ._patch import patch

__all__ = ["patch"]

_stand_in_if_missing()
