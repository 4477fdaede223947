"""Compares a step of a layer that is spread over ranks with the same step in one process."""

import contextlib

import numpy as np
import paddle

from paddle_moe._dtypes import to_numpy, to_tensor
from support import assert_rows_close, forget_failed_launches, normal
from support.invariance import assert_invariant

EVERYTHING = {
    "bias": True,
    "router_bias": True,
    "selection_bias": True,
    "scoring": "sigmoid",
    "renormalize": True,
    "shared_intermediate_size": 12,
    "shared_gate": True,
}


@contextlib.contextmanager
def on_the_cpu():
    """For making layers, since Paddle may have no kernels for the GPU. Gives the rank's device."""
    device = paddle.get_device()
    paddle.set_device("cpu")
    yield device
    paddle.set_device(device)
    forget_failed_launches()


def step(layer, inputs, dy, frozen=(), forward=None):
    """y, and the gradients of the inputs and parameters, by name."""
    tensors = {name: to_tensor(array) for name, array in inputs.items()}
    for name in tensors.keys() & {"x", "weights"} - set(frozen):
        tensors[name].stop_gradient = False
    y = forward(layer, *tensors.values()) if forward else layer(*tensors.values())
    y.backward(to_tensor(dy))
    found = {"y": to_numpy(y)}
    for name, tensor in [*tensors.items(), *layer.named_parameters()]:
        if not tensor.stop_gradient:
            found[name] = to_numpy(tensor.grad if 0 not in tensor.shape else tensor)
    return found


def assert_batch_invariant(layer, rank, dtype):
    """A token keeps its bits in training and in inference, whatever each rank brings."""
    random = np.random.default_rng(rank)
    x = normal(random, dtype, 400, layer.router.weight.shape[1])
    sizes = [2 + 9 * rank, 1 if rank else 150, 400]
    assert_invariant(random, f"rank {rank}", lambda _, x: {"y": layer(x)}, {"x": x}, sizes)


def split(arrays, tokens):
    """For each rank, its run of each array's tokens."""
    ends = np.cumsum(tokens)
    return [
        {name: array[end - count : end] for name, array in arrays.items()}
        for count, end in zip(tokens, ends, strict=True)
    ]


def assert_joined(results, expected, dtype):
    """Tokens and experts are split between the ranks; other parameters' gradients add up."""
    for name, array in expected.items():
        parts = [each[name] for each in results]
        is_shared = name.startswith(("router.", "shared_expert."))
        actual = np.sum(parts, 0, np.float64) if is_shared else np.concatenate(parts)
        assert_rows_close(actual, array, dtype)
