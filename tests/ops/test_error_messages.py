"""A native error ends with its cause, not with the C++ file and line that threw it."""

import re

import numpy as np
import paddle
import pytest

from paddle_moe import ops
from paddle_moe._dtypes import to_tensor

CAUSE = "selection_bias must have shape [E] = [8], got [7]"


def ones(*shape, trainable=False):
    tensor = to_tensor(np.ones(shape, np.float32))
    tensor.stop_gradient = not trainable
    return tensor


def route(logits, bias):
    return ops.route(logits, 2, selection_bias=bias)[0]


@pytest.mark.parametrize("trainable", [False, True], ids=["direct", "dispatched"])
def test_in_an_eager_call(device, trainable):
    with pytest.raises(ValueError, match=re.escape(CAUSE) + "$"):
        route(ones(3, 8, trainable=trainable), ones(7))


def test_in_a_backward_pass(monkeypatch):
    weights = route(ones(3, 8, trainable=True), None)
    monkeypatch.setenv("PADDLE_MOE_THREADS", "none")
    with pytest.raises(ValueError, match="from 1 to 1024, got none$"):
        weights.backward(ones(3, 2))


def test_in_a_static_graph():
    with pytest.raises(ValueError, match=re.escape(CAUSE)) as caught:
        paddle.jit.to_static(route, full_graph=True)(ones(3, 8), ones(7))
    assert "checks.h" not in str(caught.value)
