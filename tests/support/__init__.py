"""Inputs and comparisons in NumPy alone, because Paddle may have no kernels for the GPU."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import paddle_moe  # noqa: F401  isort: skip  (before paddle: see its __init__)
import numpy as np
import paddle
import pytest

from paddle_moe import Activation, MoELayer, _gpu, ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.build._stamp import SOURCES
from paddle_moe.build._toolchain import find_cxx

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
# Unit-scale pre-activations lie on both sides of this limit.
LIMIT = 1.3125
GATED = [
    "swiglu",
    "geglu",
    "geglu_tanh",
    "clamped_swiglu",
    Activation("clamped_swiglu", alpha=0.75, limit=LIMIT),
    Activation("swiglu_limit_before", limit=LIMIT),
    Activation("swiglu_limit_after", limit=LIMIT),
]
ACTIVATIONS = [*GATED, "gelu", "gelu_tanh", "relu", "relu2", "silu", None]
TOLERANCES = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}

# The worked example of docs/switching.md: three tokens of width 1, three experts, two choices.
X = np.array([[10], [20], [30]], np.float32)
X_IDS = np.array([[2, 0], [0, 1], [2, 1]], np.int32)
X_WEIGHTS = np.array([[0.75, 0.25], [0.5, 0.5], [0.6, 0.2]], np.float32)
X_ROWS = np.array([[10], [20], [20], [30], [10], [30]], np.float32)
X_SLOTS = np.array([[4, 0], [1, 2], [5, 3]], np.int32)
X_OFFSETS = np.array([[0, 0], [1, 0], [1, 1]], np.int32)

each_dtype = pytest.mark.parametrize("dtype", list(FLOATS))
each_half_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
each_route = pytest.mark.parametrize("composed", [False, True], ids=["one_op", "composed"])


def normal(random, dtype, *shape, scale=1.0):
    return (scale * random.standard_normal(shape, np.float32)).astype(FLOATS[dtype])


def call(function, *args, **kwargs):
    """Calls an op or a layer with arrays for tensors, and returns arrays."""

    def upload(value):
        return to_tensor(value) if isinstance(value, np.ndarray) else value

    result = function(*map(upload, args), **{key: upload(value) for key, value in kwargs.items()})
    return tuple(map(to_numpy, result)) if isinstance(result, tuple) else to_numpy(result)


def gradients(function, inputs, dy):
    """The gradient of each of `inputs`, given that of function(*inputs)."""
    tensors = [to_tensor(array) for array in inputs]
    for tensor in tensors:
        tensor.stop_gradient = False
    function(*tensors).backward(to_tensor(dy))
    return [to_numpy(tensor.grad) for tensor in tensors]


def assert_rows_close(actual, expected, dtype=None):
    """Holds each row to its dtype's tolerance, so that one bad row cannot hide among good ones."""
    assert actual.shape == expected.shape
    if actual.size == 0:
        return
    tolerance = TOLERANCES[dtype or actual.dtype.name]
    actual, expected = (a.astype(np.float64).reshape(-1, a.shape[-1]) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    # Terms may cancel in a short row, so no row counts as smaller than the typical one.
    allowed = tolerance * np.maximum(sizes, np.sqrt(np.mean(sizes**2)))
    errors = np.linalg.norm(actual - expected, axis=1)
    bad = np.flatnonzero(~(errors <= allowed))
    assert not bad.size, (
        f"{bad.size} bad rows: {bad[:8]} off by {errors[bad[:8]]}, {allowed[bad[:8]]=}"
    )


def assert_matches_reference(name, *args, **kwargs):
    actual = call(getattr(ops, name), *args, **kwargs)
    assert_rows_close(actual, getattr(reference, name)(*args, **kwargs))
    return actual


def assert_same_bits(actual, expected):
    actual, expected = np.ascontiguousarray(actual), np.ascontiguousarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(actual.view(np.uint8), expected.view(np.uint8))


def random_routing(random, tokens, experts, top_k):
    logits = random.standard_normal((tokens, experts)) + random.standard_normal(experts)
    weights, expert_ids = reference.route(logits, top_k, "sigmoid", renormalize=True)
    return expert_ids, weights.astype(np.float32)


def experts_case(
    random, dtype, tokens, hidden, inner, experts, top_k, activation="swiglu", bias=False
):
    """Unit-scale arguments of `fused_experts`, by name."""
    columns = 2 * inner if activation in GATED else inner
    expert_ids, weights = random_routing(random, tokens, experts, top_k)
    return {
        "x": normal(random, dtype, tokens, hidden),
        "expert_ids": expert_ids,
        "weights": weights,
        "w_in": normal(random, dtype, experts, hidden, columns, scale=hidden**-0.5),
        "w_out": normal(random, dtype, experts, inner, hidden, scale=inner**-0.5),
        "b_in": normal(random, dtype, experts, columns) if bias else None,
        "b_out": normal(random, dtype, experts, 1, hidden) if bias else None,
        "activation": activation,
    }


def multiplying_experts(expert_ids, experts, hidden=64, dtype="bfloat16"):
    """Arguments where expert e multiplies by e + 1, x is all ones and every weight is 0.5."""
    expert_ids = np.asarray(expert_ids)
    identities = np.tile(np.eye(hidden), (experts, 1, 1))
    return {
        "x": np.ones((len(expert_ids), hidden), FLOATS[dtype]),
        "expert_ids": expert_ids,
        "weights": np.full(expert_ids.shape, 0.5, np.float32),
        "w_in": identities.astype(FLOATS[dtype]),
        "w_out": (identities * np.arange(1, experts + 1)[:, None, None]).astype(FLOATS[dtype]),
        "activation": None,
    }


def randomize(layer, random):
    """Gives a layer unit-scale state, and returns it as arrays by name."""
    state = {}
    for name, tensor in layer.state_dict().items():
        shape = list(tensor.shape)
        if name.endswith(("w_in", "w_out")):
            scale = shape[-2] ** -0.5
        else:
            scale = shape[-1] ** -0.5 if name.endswith(("weight", "gate")) else 0.3
        state[name] = normal(random, to_numpy(tensor).dtype.name, *shape, scale=scale)
        to_tensor(state[name])._share_buffer_to(tensor)
    return state


def random_layer(random, sizes, composed=False, **options):
    """An MoELayer of `sizes` (H, I, E, K) and its state. A hook makes it call its sublayers."""
    layer = MoELayer(*sizes, **options)
    state = randomize(layer, random)
    if composed:
        layer.router.register_forward_post_hook(lambda *_: None)
    return layer, state


def load(layer, state):
    """Loads arrays by name, which must be all of the layer's state."""
    missing, unexpected = layer.set_state_dict({k: to_tensor(v) for k, v in state.items()})
    assert not missing and not unexpected
    return layer


def state_of(layer):
    return {name: to_numpy(tensor) for name, tensor in layer.state_dict().items()}


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_bits(actual[name], array)


class Graph:
    """A CUDA graph of function(*inputs), to replay on new values."""

    def __init__(self, function, *arrays):
        from paddle.device.cuda.graphs import CUDAGraph

        self.function = function  # which may own tensors that the graph reads
        self.inputs = [to_tensor(array) for array in arrays]
        self.graph = CUDAGraph()
        self.graph.capture_begin()
        self.output = function(*self.inputs)
        self.graph.capture_end()

    def replay(self, *arrays):
        for tensor, array in zip(self.inputs, arrays, strict=True):
            tensor.copy_(to_tensor(array), True)
        self.graph.replay()
        paddle.device.synchronize()
        if isinstance(self.output, list):
            return [to_numpy(each) for each in self.output]
        return to_numpy(self.output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        del self.output
        self.graph.reset()


@contextlib.contextmanager
def busy_side_stream(warm_up):
    """Runs the body on a stream that is still at work when it ends, then waits for that stream."""
    source, target = paddle.empty([1 << 26], "float32"), paddle.empty([1 << 26], "float32")
    side = paddle.device.Stream()
    with paddle.device.stream_guard(side):
        warm_up()  # so that the body waits for no allocation
        for _ in range(400):
            target.copy_(source, False)
        yield
        assert not side.query(), "the copies were meant to be still running"
    side.synchronize()


def forget_failed_launches():
    """Where Paddle has no kernels for the GPU, `Layer.to` would raise an initialiser's error."""
    if _gpu.is_default_device():
        with contextlib.suppress(OSError):
            paddle.base.core.gpu_memory_available()


def compiled(source, folder):
    """Loads C++ that includes the kernels' headers, built to trap on integer overflow."""
    library = folder / "shim.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-ftrapv", f"-I{SOURCES}", "-o", library]
    subprocess.run([*find_cxx().command, *flags, "-xc++", "-"], input=source, text=True, check=True)
    return ctypes.CDLL(str(library))


def run_python(*arguments, **environment):
    """Runs a fresh interpreter that finds this checkout. A variable set to None is unset."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=600,
    )
