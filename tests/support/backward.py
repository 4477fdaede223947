"""Runs backward passes and compares them with the reference, never letting Paddle add."""

from functools import partial

import numpy as np
import paddle
import pytest

from paddle_moe import ops, reference_gradients
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from support import GATED, LIMIT, assert_same_bits, experts_case, normal

GRADIENT_TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}
ADAPTERS = ("lora_in_a", "lora_in_b", "lora_out_a", "lora_out_b")
STACKS = ("w_in", "w_out", "b_in", "b_out", "w", "bias", *ADAPTERS)
SMOOTH_ACTIVATIONS = ["swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu2", "silu", None]
# Experts that end before, on and past the edges of Hopper's tiles, and an empty one.
RAGGED_COUNTS = np.array([1, 15, 0, 17, 63, 65, 193, 400, 1100], np.int32)
# A layer with every option: first those that the reference takes, then those that add state.
ROUTING = {"scoring": "sigmoid", "renormalize": True, "num_groups": 4, "top_groups": 2}
MATHS = {**ROUTING, "scale": 2.5, "activation": "swiglu"}
EVERYTHING = {
    **MATHS,
    "bias": True,
    "router_bias": True,
    "selection_bias": True,
    "router_dtype": "float32",
    "shared_intermediate_size": 56,
    "shared_gate": True,
}


def _by_ast(function):
    return paddle.jit.to_static(function, full_graph=True)


def by_sot(function):
    if not hasattr(paddle.jit, "marker"):
        pytest.skip("SOT in one graph needs a Paddle later than 3.0")
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    OpcodeExecutorCache().clear()  # after 20 traces of a function, SOT stops tracing it
    static = paddle.jit.to_static(function, full_graph=False)

    def run(*args, **kwargs):
        # Left alone, SOT would run a small graph, or one that it fails on, eagerly.
        with min_graph_size_guard(0), strict_mode_guard(True):
            return static(*args, **kwargs)

    return run


each_tracer = pytest.mark.parametrize("to_static", [_by_ast, by_sot], ids=["ast", "sot"])


def upload(arguments, frozen=()):
    """The arguments with tensors for arrays, and the floating-point ones that want a gradient."""
    given, leaves = dict(arguments), {}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            given[name] = to_tensor(value)
            if value.dtype.name in FLOATS and name not in (*frozen, "selection_bias"):
                given[name].stop_gradient = False
                leaves[name] = given[name]
    return given, leaves


def first_float(result):
    results = result if isinstance(result, (tuple, list)) else [result]
    return next(each for each in results if each.dtype not in (paddle.int32, paddle.int64))


def take_gradients(leaves):
    """Each leaf's gradient as an array. The leaf is left with none, so that none is added to it."""
    found = {}
    for name, leaf in leaves.items():
        assert leaf.grad is not None, f"{name} got no gradient"
        assert (leaf.grad.dtype, leaf.grad.shape) == (leaf.dtype, leaf.shape), name
        found[name] = to_numpy(leaf.grad)
        leaf.clear_gradient(False)
    return found


def trainable(function):
    parameters = function.named_parameters() if isinstance(function, paddle.nn.Layer) else []
    return {name: each for name, each in parameters if not each.stop_gradient}


def backward(function, dy, arguments, frozen=(), layer=None):
    """The gradients of the arguments, and of the parameters of `function` or `layer`, by name."""
    given, leaves = upload(arguments, frozen)
    first_float(function(**given)).backward(to_tensor(dy))
    assert all(given[name].grad is None for name in frozen if name in given)
    return take_gradients(leaves | trainable(function if layer is None else layer))


def forward_and_backward(function, dy, given, leaves):
    """y and the gradients of `leaves`, by name, as tensors: it never waits for the GPU."""
    for leaf in leaves.values():
        leaf.stop_gradient = False
    y = function(**given)
    wanted = leaves | trainable(function)
    found = paddle.grad(y, list(wanted.values()), dy)
    for leaf in leaves.values():
        leaf.stop_gradient = True  # so that new values may be copied into it
    return {"y": y.detach(), **dict(zip(wanted, found, strict=True))}


def assert_parts_close(name, actual, expected, dtype, parts=1):
    """The relative error of each of `parts` equal parts. One that should be zero must be so."""
    actual, expected = (a.astype(np.float64).reshape(parts, -1) for a in (actual, expected))
    errors, sizes = (np.linalg.norm(a, axis=1) for a in (actual - expected, expected))
    bad = np.flatnonzero(~(errors <= GRADIENT_TOLERANCES[dtype] * sizes))
    assert not bad.size, f"{name}: parts {bad} of {parts} are off by {errors[bad]} in {sizes[bad]}"


def _assert_no_stray_row(name, actual, expected, dtype):
    """One wrong row can hide in a large tensor's norm. A row's own error is noisier: allow 3×."""
    actual, expected = (a.astype(np.float64).reshape(-1, a.shape[-1]) for a in (actual, expected))
    errors, sizes = (np.linalg.norm(a, axis=1) for a in (actual - expected, expected))
    allowed = 3 * GRADIENT_TOLERANCES[dtype] * np.maximum(sizes, np.sqrt(np.mean(sizes**2)))
    bad = np.flatnonzero(~(errors <= allowed))[:8]
    assert not bad.size, f"{name}: rows {bad} are off by {errors[bad]}, {allowed[bad]=}"


def assert_gradients_close(actual, expected, dtype):
    """Holds each tensor, and each expert of a stacked one, to the dtype's tolerance."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        if wanted.size == 0:
            continue
        stacked = wanted.ndim > 1 and name.removeprefix("experts.") in STACKS
        if stacked or name.startswith("bmm"):
            assert_parts_close(name, actual[name], wanted, dtype, len(wanted))
        assert_parts_close(name, actual[name], wanted, dtype)
        _assert_no_stray_row(name, actual[name], wanted, dtype)


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        try:
            assert_same_bits(actual[name], expected[name])
        except AssertionError:
            raise AssertionError(f"the gradients of {name} differ") from None


def assert_gradients_match_reference(name, dtype, dy, arguments, **options):
    """`options` are for the op alone."""
    actual = backward(partial(getattr(ops, name), **options), dy, arguments)
    assert_gradients_close(actual, getattr(reference_gradients, name)(dy, **arguments), dtype)
    return actual


def _away_from_the_limit(case, matrix, bias):
    """Rounding a pre-activation across a limit would switch its gradient on or off.

    So this makes the pre-activations multiples of 1/8, which every dtype holds exactly.
    """
    if getattr(case["activation"], "limit", None) == LIMIT:
        for name, step in (("x", 1), (matrix, 1 / 8), (bias, 1 / 8)):
            if case[name] is not None:
                case[name][...] = np.rint(case[name] / step) * step
    return case


def experts_step(random, dtype, tokens, hidden, *sizes, **options):
    """dy, and the arguments of `fused_experts` with skewed routing."""
    case = experts_case(random, dtype, tokens, hidden, *sizes, **options)
    return normal(random, dtype, tokens, hidden), _away_from_the_limit(case, "w_in", "b_in")


def ragged_step(random, dtype, hidden, inner, **options):
    """The same with two choices, some of them dropped, and experts of RAGGED_COUNTS rows."""
    experts = len(RAGGED_COUNTS)
    ids = np.concatenate([np.repeat(np.arange(experts), RAGGED_COUNTS), [-1, experts] * 12])
    dy, case = experts_step(random, dtype, len(ids) // 2, hidden, inner, experts, 2, **options)
    return dy, {**case, "expert_ids": random.permutation(ids).reshape(-1, 2).astype(np.int32)}


def shared_step(random, dtype, tokens, hidden, inner, extras=("gate", "add_to"), **options):
    """dy, and the arguments of `shared_expert`."""
    dy, case = experts_step(random, dtype, tokens, hidden, inner, 1, 1, **options)
    optional = {
        "gate": normal(random, dtype, 1, hidden, scale=hidden**-0.5),
        "add_to": normal(random, dtype, tokens, hidden),
    }
    matrices = {"w_in": case["w_in"][0], "w_out": case["w_out"][0]}
    chosen = {name: optional[name] for name in extras}
    return dy, {"x": case["x"], **matrices, **chosen, "activation": case["activation"]}


def choice_step(random, dtype, batch, hidden, inner, experts, **options):
    """dy, and the tensors and activation of `expert_choice`, for a batch (B, S)."""
    _, case = experts_step(random, dtype, 0, hidden, inner, experts, 1, **options)
    del case["expert_ids"], case["weights"]
    dy, x, gate = (normal(random, dtype, *batch, width) for width in (hidden, hidden, experts))
    return dy, {**case, "x": x, "gate": gate}


def gemm_step(random, dtype, rows, counts, depth, columns, trans_b=False, activation=None):
    """dy, and the arguments of a grouped GEMM with a bias, for x [*rows, depth]."""
    matrix = (columns, depth) if trans_b else (depth, columns)
    width = columns // 2 if activation in GATED else columns
    dy = normal(random, dtype, *rows, width)
    case = {
        "x": normal(random, dtype, *rows, depth),
        "w": normal(random, dtype, len(counts), *matrix, scale=depth**-0.5),
        "counts": np.asarray(counts),
        "trans_b": trans_b,
        "bias": normal(random, dtype, len(counts), columns),
        "activation": activation,
    }
    return dy, _away_from_the_limit(case, "w", "bias")
