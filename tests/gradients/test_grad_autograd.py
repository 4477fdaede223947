"""What holds for every gradient: the same bits however it is asked for, and little memory."""

import gc
import itertools
from functools import partial

import numpy as np
import paddle
import pytest
from support import (
    Graph,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    gradients,
    normal,
    randomize,
)
from support.backward import (
    EVERYTHING,
    assert_same_gradients,
    backward,
    choice_step,
    each_tracer,
    experts_step,
    first_float,
    gemm_step,
    ragged_step,
    shared_step,
    take_gradients,
    trainable,
    upload,
)

from paddle_moe import MoELayer, ops
from paddle_moe._bench.memory import allocated_bytes
from paddle_moe._dtypes import to_numpy, to_tensor


def choice_with_residual(random, dtype):
    dy, case = choice_step(random, dtype, (3, 37), 72, 40, 5, bias=True)
    return dy, {**case, "capacity": 9, "residual": True}


def router_step(random, dtype):
    shapes = {"hidden_states": (211, 72), "router_weights": (24, 72), "bias": (24,)}
    case = {name: normal(random, dtype, *shape) for name, shape in shapes.items()}
    return normal(random, dtype, 211, 24), case


def selection_step(random, dtype, name, shape, result, **options):
    return normal(random, "float32", *result), {name: normal(random, dtype, *shape), **options}


GEMM = {"counts": [19, 0, 70], "depth": 72, "columns": 48, "activation": "swiglu"}
TOP_THREE = partial(selection_step, name="logits", shape=(19, 12), result=(19, 3), top_k=3)
STEPS = {
    "fused_experts": lambda *given: experts_step(*given, 211, 72, 40, 6, 2, bias=True),
    "shared_expert": lambda *given: shared_step(*given, 211, 72, 40),
    "expert_choice": choice_with_residual,
    "grouped_gemm": partial(gemm_step, rows=[100], **GEMM),
    "masked_grouped_gemm": partial(gemm_step, rows=[3, 75], **GEMM),
    "router_gemm": router_step,
    "route": TOP_THREE,
    "top_k_gating": TOP_THREE,
    "expert_choice_route": partial(
        selection_step, name="gate", shape=(2, 19, 4), result=(2, 4, 3), capacity=3
    ),
}
RECOMPUTING = ["fused_experts", "shared_expert", "expert_choice"]
each_op = pytest.mark.parametrize("name", STEPS)


def layer_step(random, dtype, tokens=271):
    """Too many tokens for the decode path, which rounds differently."""
    layer = MoELayer(72, 40, 12, 3, dtype, **EVERYTHING)
    randomize(layer, random)
    x, dy = normal(random, dtype, 2, tokens, 72)
    return layer, dy, {"x": x}


def step_of(name, random, dtype):
    """The op or the layer, dy, and the arguments."""
    if name == "layer":
        return layer_step(random, dtype)
    return getattr(ops, name), *STEPS[name](random, dtype)


@pytest.mark.parametrize("name", [*STEPS, "layer"])
def test_backward_twice_on_a_retained_graph(device, random, name):
    function, dy, case = step_of(name, random, "bfloat16")
    given, leaves = upload(case)
    y, d_y, passes = first_float(function(**given)), to_tensor(dy), []
    for _ in range(2):
        y.backward(d_y, retain_graph=True)
        passes.append(take_gradients(leaves | trainable(function)))
    assert_same_gradients(*passes)
    assert_same_bits(to_numpy(d_y), dy)


@each_dtype
@pytest.mark.parametrize("name", RECOMPUTING)
def test_recompute_gives_the_same_bits(device, random, name, dtype):
    op, dy, case = step_of(name, random, dtype)
    assert_same_gradients(backward(op, dy, {**case, "recompute": True}), backward(op, dy, case))


@pytest.mark.parametrize("factor", [None, 1.5])
def test_recompute_with_ragged_experts(device, random, factor):
    dy, case = ragged_step(random, "bfloat16", 200, 136)
    run = partial(ops.fused_experts, capacity_factor=factor)
    assert_same_gradients(backward(run, dy, {**case, "recompute": True}), backward(run, dy, case))


@pytest.mark.parametrize("name", [*RECOMPUTING, "layer"])
def test_training_gives_the_result_of_inference(device, random, name):
    function, _, case = step_of(name, random, "bfloat16")
    y = to_numpy(function(**upload(case)[0]))
    with paddle.no_grad():
        assert_same_bits(y, call(function, **case))


@each_op
def test_any_inputs_may_be_frozen_and_unfrozen(device, random, name):
    op, dy, case = step_of(name, random, "bfloat16")
    everything, (given, leaves), d_y = backward(op, dy, case), upload(case), to_tensor(dy)
    for count in range(1, len(leaves) + 1):
        for wanted in itertools.combinations(leaves, count):
            for key, leaf in leaves.items():
                leaf.stop_gradient = key not in wanted
            first_float(op(**given)).backward(d_y)
            found = take_gradients({key: leaves[key] for key in wanted})
            assert_same_gradients(found, {key: everything[key] for key in wanted})
            assert all(leaf.grad is None for leaf in leaves.values())


@pytest.mark.parametrize("late", ["x", "w_in", "w_out", "b_in"])
def test_unfreezing_between_forward_and_backward_gives_no_wrong_gradient(device, random, late):
    op, dy, case = step_of("fused_experts", random, "bfloat16")
    everything, (given, leaves) = backward(op, dy, case), upload(case, [late])
    y = op(**given)
    given[late].stop_gradient = False
    y.backward(to_tensor(dy))
    found = take_gradients(leaves if given[late].grad is None else {**leaves, late: given[late]})
    assert_same_gradients(found, {name: everything[name] for name in found})


class OpAsLayer(paddle.nn.Layer):
    """Paddle 2.6 cannot trace a closure."""

    def __init__(self, name, options):
        super().__init__()
        self.op, self.options = getattr(ops, name), options

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


@each_op
@each_tracer
def test_to_static_gives_the_same_bits(random, name, to_static):
    op, dy, case = step_of(name, random, "float32")
    keys = [key for key, value in case.items() if isinstance(value, np.ndarray)]
    options = {key: value for key, value in case.items() if key not in keys}
    arrays = {key: case[key] for key in keys}
    static, everything = to_static(OpAsLayer(name, options)), backward(op, dy, case)
    for frozen in [[], *([key] for key in everything if len(everything) > 1)]:
        found = backward(lambda **tensors: static(tensors), dy, arrays, frozen)
        assert_same_gradients(found, {k: v for k, v in everything.items() if k not in frozen})


class RoutedByPaddle(paddle.nn.Layer):
    def __init__(self, op, detach):
        super().__init__()
        self.op, self.detach = op, detach

    def forward(self, x, w_in, w_out):
        weights, ids = paddle.topk(x, 2)
        ids = ids.cast("int32").detach() if self.detach else ids
        if self.op == "fused_experts":
            return ops.fused_experts(x, ids, weights, w_in, w_out)
        rows, row_id_map = ops.permute(x, ids)
        return ops.unpermute(rows, row_id_map, weights) * (w_in.sum() + w_out.sum())


@pytest.mark.parametrize("op", ["fused_experts", "permute"])
@pytest.mark.parametrize("static", [False, True])
def test_ids_from_paddles_topk_do_not_stop_the_backward_pass(random, op, static):
    inputs = [normal(random, "float32", *shape) for shape in [(7, 4), (4, 4, 6), (4, 3, 4)]]
    dy, layer = normal(random, "float32", 7, 4), RoutedByPaddle(op, detach=False)
    found = gradients(paddle.jit.to_static(layer, full_graph=True) if static else layer, inputs, dy)
    expected = gradients(RoutedByPaddle(op, detach=True), inputs, dy)
    for actual, wanted in zip(found, expected, strict=True):
        assert_rows_close(actual, wanted)


def test_fault_gradients_repeat_bit_for_bit(device, random):
    layer = MoELayer(64, 32, 64, 8, "bfloat16", bias=True, router_bias=True)
    randomize(layer, random)
    x, dy = normal(random, "bfloat16", 2, 4096, 64)
    first = backward(layer, dy, {"x": x})
    for _ in range(2 if device == "cpu" else 49):
        assert_same_gradients(backward(layer, dy, {"x": x}), first)


@pytest.mark.gpu
@each_dtype
def test_a_graph_of_forward_and_backward_follows_new_routing(device, random, dtype):
    layer, dy, case = layer_step(random, dtype, 989)
    names = list(backward(layer, dy, case))

    def step(x, dy):
        x.stop_gradient = False
        gradients = paddle.grad(layer(x), [x, *trainable(layer).values()], dy)
        x.stop_gradient = True  # so that new values may be copied into it
        return gradients

    with Graph(step, case["x"], dy) as graph:
        for _ in range(3):
            x, dy = normal(random, dtype, 2, 989, 72)
            replayed = dict(zip(names, graph.replay(x, dy), strict=True))
            assert_same_gradients(replayed, backward(layer, dy, {"x": x}))


TOKENS, HIDDEN, INNER, EXPERTS, CHOICES = 1024, 256, 128, 8, 2
Z_BYTES = 4 * TOKENS * CHOICES * INNER
# Ids, weights and the plan at 32 bytes a pair, float32 logits, and the allocator's rounding.
ROUTING_BYTES = 32 * TOKENS * CHOICES + 4 * TOKENS * EXPERTS + (64 << 10)


def kept_bytes(function, arguments):
    """What a forward pass leaves allocated, x included and its result not."""
    given, _ = upload({**arguments, "x": None})
    gc.collect()
    before = allocated_bytes()
    x = to_tensor(arguments["x"])
    x.stop_gradient = False
    y = function(**{**given, "x": x})
    del x
    return allocated_bytes() - before - to_numpy(y).nbytes


def memory_case(name, random, recompute):
    """The op or the layer, and arguments that give it Z_BYTES of pre-activation."""
    sizes = HIDDEN, INNER, EXPERTS, CHOICES
    if name == "layer":
        layer = MoELayer(*sizes, "bfloat16", recompute=recompute)
        randomize(layer, random)
        return layer, {"x": normal(random, "bfloat16", TOKENS, HIDDEN)}
    if name == "shared_expert":
        _, case = shared_step(random, "bfloat16", TOKENS, HIDDEN, CHOICES * INNER, ["gate"])
    elif name == "expert_choice":
        _, case = choice_step(random, "bfloat16", (4, TOKENS // 4), *sizes[:3])
        case["capacity_factor"] = CHOICES
    else:
        _, case = experts_step(random, "bfloat16", TOKENS, *sizes)
    return getattr(ops, name), {**case, "recompute": recompute}


@pytest.mark.parametrize("name", [*RECOMPUTING, "layer"])
@pytest.mark.parametrize("recompute", [False, True])
def test_forward_keeps_only_what_backward_needs(device, random, name, recompute):
    function, case = memory_case(name, random, recompute)
    needed = 2 * TOKENS * HIDDEN + (0 if recompute else Z_BYTES)
    assert needed <= kept_bytes(function, case) <= needed + ROUTING_BYTES
    with paddle.no_grad():
        assert kept_bytes(function, case) == 0
