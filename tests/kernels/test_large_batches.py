"""Every op on tensors past 2³¹ elements: a small case at the end of a long run of filler.

The filler is made on the GPU, and only the end of each result is read, so these tests are quick.
"""

import math

import numpy as np
import paddle
import pytest
from support import assert_rows_close
from support.backward import assert_gradients_close, experts_step, forward_and_backward, upload
from support.catalogue import NAMES, TRAINABLE, as_rows, assert_right, draw, like
from support.losses import WEIGHTS, loss_and_gradient, skewed_case
from support.quantized import FORMATS, assert_experts_close, round_trip

from paddle_moe import ops, reference, reference_gradients
from paddle_moe._bench import driver
from paddle_moe._bench.data import read_rows
from paddle_moe._dtypes import FLOATS, float_name, to_numpy, to_tensor

pytestmark = [pytest.mark.gpu, pytest.mark.large]

FILLER = 2**31  # elements before the small case


@pytest.fixture(autouse=True)
def enough_memory(device):
    if paddle.device.cuda.get_device_properties().total_memory < 75e9:
        pytest.skip("needs 80 GB of GPU memory")


def after_filler(array, count):
    """A tensor of `count` copies of array[0], and then the array."""
    small, size = to_tensor(array), array[:1].nbytes
    tensor = paddle.empty([count + len(array), *array.shape[1:]], small.dtype)
    start, filled = tensor.data_ptr(), 1
    paddle.device.synchronize()
    driver.copy(start, small.data_ptr(), size)
    while filled < count:
        more = min(filled, count - filled)
        driver.copy(start + filled * size, start, more * size)
        filled += more
    driver.copy(start + count * size, small.data_ptr(), array.nbytes)
    paddle.device.synchronize()
    return tensor


def end_of(tensor, shape):
    """The last elements of a tensor, in `shape`."""
    rows = math.prod(tensor.shape[:-1])
    last = read_rows(tensor, np.arange(rows - math.prod(shape[:-1]), rows))
    return last.reshape(shape).astype(FLOATS[float_name(tensor.dtype)])


def long_batch(random, name):
    """A small case, the number of filler entries, and the tensors with that filler."""
    sizes = {"experts": 4096} if name == "route" else {"hidden": 4096, "experts": 2, "top_k": 1}
    case = draw(name, random, tokens=40, inner=64, skew=0, dropped=0, **sizes)
    count = -(-FILLER // next(iter(case.batch().values()))[0].size)
    given, leaves = upload(case.arguments)
    given |= {key: after_filler(array, count) for key, array in case.batch().items()}
    return case, count, given, {key: given[key] for key in leaves}


@pytest.mark.parametrize("name", NAMES)
def test_fault_token_offsets(device, random, name):
    case, _, given, _ = long_batch(random, name)
    expected = case.expected()
    with paddle.no_grad():
        assert_right(device, end_of(case.function(**given), expected[0].shape), expected)


@pytest.mark.parametrize("name", TRAINABLE)
def test_fault_token_offsets_in_the_backward(device, random, name):
    """The filler's dy is zero, so it adds nothing to the weights' gradients."""
    case, count, given, leaves = long_batch(random, name)
    dy = like(random, case.forward())
    long_dy = after_filler(np.concatenate([np.zeros_like(dy[:1]), dy]), count - 1)
    found = forward_and_backward(case.function, long_dy, given, leaves)
    expected = case.reference_gradients(dy, **case.arguments)
    ends = {
        key: end_of(found[key], each.shape) if key in case.batch() else to_numpy(found[key])
        for key, each in expected.items()
    }
    assert_gradients_close(ends, expected, case.dtype)


def test_fault_token_offsets_in_the_loss(device, random):
    logits, ids, mask = skewed_case(random, "bfloat16", (3, 32, 4096), 2)
    count = -(-FILLER // logits[0].size)  # the first sequence is all padding
    tensors = [after_filler(array, count) for array in (logits, ids, mask)]
    tensors[0].stop_gradient = False
    loss = ops.router_loss(*tensors[:2], mask=tensors[2], **WEIGHTS)
    loss.backward(paddle.to_tensor(np.array(1, np.float32)))
    expected = reference.router_loss(logits, ids, mask=mask, **WEIGHTS)
    np.testing.assert_allclose(to_numpy(loss), expected, 1e-5)
    gradient = loss_and_gradient(logits, ids, mask, **WEIGHTS)[1]
    assert_rows_close(as_rows(end_of(tensors[0].grad, logits.shape)), as_rows(gradient))


def long_stacks(random, tokens):
    """dy, a case of two experts, and tensors in which they are the last two of many."""
    dy, case = experts_step(random, "bfloat16", tokens, 1024, 520, 2, 2, activation="silu")
    count = -(-FILLER // case["w_in"][0].size)
    given, leaves = upload({**case, "expert_ids": case["expert_ids"] + count})
    given |= {name: after_filler(case[name], count) for name in ("w_in", "w_out")}
    return dy, case, given, {name: given[name] for name in leaves}


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("tokens", [5, 270])
def test_fault_weight_offsets_in_the_experts(device, random, format, tokens):
    _, case, given, _ = long_stacks(random, tokens)
    with paddle.no_grad():
        for name in ("w_in", "w_out") if format else ():
            given[name] = ops.quantize_weight(given[name], format)
            case[name] = round_trip(case[name], format)
        assert_experts_close(device, format, to_numpy(ops.fused_experts(**given)), case)


def test_fault_weight_offsets_in_the_experts_backward(device, random):
    dy, case, given, leaves = long_stacks(random, 150)
    found = forward_and_backward(ops.fused_experts, to_tensor(dy), given, leaves)
    expected = reference_gradients.fused_experts(dy, **case)
    ends = {name: end_of(found[name], each.shape) for name, each in expected.items()}
    assert_gradients_close(ends, expected, "bfloat16")
