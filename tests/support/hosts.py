"""What the stand-ins of both hosts, and their tests, have in common."""

import numpy as np
import pytest
from paddle.base.framework import EagerParamBase

from paddle_moe._dtypes import to_tensor

# A test that expects no warning must not pass on the host's own result.
FAIL_IF_LEFT = pytest.mark.filterwarnings("error:paddle_moe leaves")


def as_parameter(values):
    """Needs no initialiser, of which the CPU has none for bfloat16 or FP8."""
    tensor = to_tensor(values) if isinstance(values, np.ndarray) else values
    parameter = EagerParamBase(shape=tensor.shape, dtype=tensor.dtype)
    tensor._share_buffer_to(parameter)
    return parameter


def left_to_host(reason):
    return pytest.warns(RuntimeWarning, match=f"paddle_moe leaves .*{reason}")
