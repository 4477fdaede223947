"""Ranks that each hold a slice of the experts' width compute what one process would."""

import copy
import functools
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec
from support import call, load, normal, random_layer, state_of
from support.layers import auto_cast, decorate
from support.parallel import EVERYTHING, step
from support.ranks import own_group
from support.slices import assert_like_one_process, joined

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.distributed import _sums
from paddle_moe.layers import _moe

HIDDEN, INNER, EXPERTS = 24, 20, 6
SIZES = HIDDEN, INNER, EXPERTS, 3
each_size = pytest.mark.parametrize("size", [2, 4])


def on_layer(group, function, sizes, options, state, **arguments):
    return function(load(MoELayer(*sizes, **options, tensor_group=group), state), **arguments)


@pytest.fixture
def check(on_ranks, random):
    """Compares function(layer, inputs, dy), a dict of arrays, between ranks and one process."""

    def run(size, function=step, tokens=(11,), sizes=SIZES, more=None, rounding=None, **options):
        layer, state = random_layer(random, sizes, **options)
        dtype = options.get("dtype", "float32")
        x, dy = (normal(random, dtype, *tokens, sizes[0]) for _ in range(2))
        case = {"inputs": {"x": x} | (more or {}), "dy": dy}
        each = functools.partial(on_layer, function=function, **case)
        results = on_ranks(size, each, sizes=sizes, options=options, state=state)
        gated = options.get("activation") != "gelu"
        assert_like_one_process(results, function(layer, **case), rounding or dtype, gated)

    return run


def both_passes(layer, inputs, dy, **options):
    with paddle.no_grad():
        inferred = call(layer, *inputs.values())
    return step(layer, inputs, dy, **options) | {"inferred": inferred}


@each_size
@pytest.mark.parametrize("tokens", [(0,), (1,), (3, 9)], ids=str)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_outputs_and_gradients_match_one_process(check, size, tokens, options):
    check(size, both_passes, tokens, **options)


@each_size
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(check, size, dtype):
    check(size, both_passes, (40,), (64, 96, 4, 2), dtype=dtype, **EVERYTHING)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"capacity_factor": 0.6},
        {"recompute": True},
        {"weight_on_input": True},
    ],
    ids=str,
)
def test_options(check, options):
    check(2, both_passes, **EVERYTHING, **options)


def given_routing(layer, x, mask, expert_ids):
    return layer(x, mask, False, expert_ids)


def test_padding_and_given_ids(check, random):
    more = {"mask": random.random(11) < 0.7, "ids": random.integers(-1, EXPERTS, (11, 3))}
    check(2, functools.partial(step, forward=given_routing), more=more, **EVERYTHING)


def with_router_loss(layer, x):
    y, logits, expert_ids = layer(x, return_routing=True)
    return y + layer.router.loss(logits, expert_ids, balance=1.0, z=0.5)


def recomputed(layer, x):
    return recompute(layer, x, preserve_rng_state=False)


def twice(layer, x):
    return layer(layer(x) + x)


def with_experts_alone(layer, x):
    strided = (x.t() * 1).t()
    weights, expert_ids = layer.router(x)
    return layer.shared_expert(strided, add_to=layer.experts(strided, expert_ids, weights))


def traced(layer, x):
    return paddle.jit.to_static(lambda x: layer(x * 2) * 2, full_graph=False)(x)


needs_sot = pytest.mark.skipif(not hasattr(paddle.jit, "marker"), reason="SOT needs Paddle 3")


@pytest.mark.parametrize(
    "forward",
    [
        with_router_loss,
        recomputed,
        twice,
        with_experts_alone,
        pytest.param(traced, marks=needs_sot),
    ],
)
def test_in_a_model(check, forward):
    check(2, functools.partial(step, forward=forward), **EVERYTHING)


def partly_frozen(layer, inputs, dy, frozen):
    for name, parameter in layer.named_parameters():
        parameter.trainable = not name.startswith(frozen)
    return step(layer, inputs, dy, frozen)


@pytest.mark.parametrize(
    "frozen",
    [("x",), ("x", "router", "shared", "experts.w", "experts.b_in"), ("experts",)],
    ids=str,
)
def test_frozen_tensors(check, frozen):
    check(2, functools.partial(partly_frozen, frozen=frozen), **EVERYTHING)


def hooked(layer, inputs, dy, name):
    seen = {}

    def note(_layer, _inputs, result):
        seen["hook"] = to_numpy(result[0] if name == "router" else result)

    getattr(layer, name).register_forward_post_hook(note)
    return both_passes(layer, inputs, dy) | seen


@pytest.mark.parametrize(
    ("name", "tokens"), [("router", 11), ("experts", 11), ("experts", 0), ("shared_expert", 11)]
)
def test_a_hook_sees_the_whole_result(check, name, tokens):
    check(2, functools.partial(hooked, name=name), (tokens,), **EVERYTHING)


def mixed(layer, inputs, dy, level):
    if level == "O2":
        decorate(layer, "float16")
    with auto_cast(level, "float16"):
        return both_passes(layer, inputs, dy.astype(np.float16))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision(check, level):
    check(2, functools.partial(mixed, level=level), rounding="float16", **EVERYTHING)


def with_main_grads(layer, inputs, dy):
    for parameter in layer.parameters():
        parameter.main_grad = None
    layer(to_tensor(inputs["x"])).backward(to_tensor(dy))
    assert layer.experts.w_in.grad is None
    return {
        name: to_numpy(each.grad if each.main_grad is None else each.main_grad)
        for name, each in layer.named_parameters()
    }


def test_main_grads(check):
    check(2, with_main_grads, fuse_main_grad=True, **EVERYTHING)


def adapted(layer, inputs, dy, format):
    layer = layer.quantize(format) if format else layer
    paddle.seed(3)
    layer.add_lora(4)
    state = {f"first.{name}": to_numpy(each) for name, each in layer.lora_state_dict().items()}
    random, shapes = np.random.default_rng(0), {"in_b": (4, 2 * INNER), "out_b": (4, HIDDEN)}
    whole = {
        f"experts.lora_{name}": normal(random, "float32", EXPERTS, *shape, scale=0.05)
        for name, shape in shapes.items()
    }
    layer.set_lora_state_dict(layer.lora_state_dict() | whole)
    found = state | both_passes(layer, inputs, dy)
    layer.merge_lora()
    return found | {f"merged.{name}": each for name, each in state_of(layer).items()}


@pytest.mark.parametrize("format", [None, "int8"])
def test_adapters_start_train_and_merge_as_in_one_process(check, format):
    check(2, functools.partial(adapted, format=format), **EVERYTHING)


def quantized(layer, inputs, dy, format):
    return both_passes(layer.quantize(format), inputs, dy)


@each_size
@pytest.mark.parametrize("tokens", [(0,), (9,)], ids=str)
@pytest.mark.parametrize(("format", "dtype"), [("fp8", "bfloat16"), ("int4_g32_zp", "float32")])
def test_quantised_outputs_and_gradients(check, size, tokens, format, dtype):
    options = EVERYTHING | {"shared_intermediate_size": 512, "dtype": dtype}
    check(size, functools.partial(quantized, format=format), tokens, (64, 512, 3, 2), **options)


def collectives(group):
    layer = MoELayer(*SIZES, **EVERYTHING, tensor_group=group)
    x = normal(np.random.default_rng(0), "float32", 5, HIDDEN)
    with (
        mock.patch.object(_sums, "_all_reduce", wraps=_sums._all_reduce) as all_reduce,
        mock.patch.object(_moe, "call_layer", wraps=_moe.call_layer) as one_op,
    ):
        with paddle.no_grad():
            call(layer, x)
        step(layer, {"x": x}, x)
        step(layer, {"x": x[:0]}, x[:0])
    return one_op.call_count, [each.args[1].shape for each in all_reduce.call_args_list]


def test_a_forward_pass_has_one_all_reduce_and_inference_one_op(on_ranks):
    y = [5, HIDDEN]
    assert on_ranks(2, collectives) == [(1, [y, y, y, [5, 3], [1, HIDDEN]])] * 2


def fresh(group):
    paddle.seed(5)
    layer = copy.deepcopy(MoELayer(HIDDEN, 64, 8, 2, **EVERYTHING, tensor_group=group))
    assert layer.experts.tensor_group is group and layer.experts.intermediate_size == 64
    marked = {n: p.split_axis for n, p in layer.named_parameters() if p.is_distributed}
    return state_of(layer), marked


def test_ranks_with_one_seed_start_as_slices_of_one_layer(on_ranks):
    states, marks = zip(*on_ranks(4, fresh), strict=True)
    state = joined(states)
    for name, fan_in in {"w_in": HIDDEN, "w_out": 64}.items():
        assert 0.99 < np.abs(state[f"experts.{name}"]).max() * fan_in**0.5 <= 1
        for block in ("experts", "shared_expert"):
            assert len({each[f"{block}.{name}"].tobytes() for each in states}) == 4
    axes = {"experts.w_in": 2, "experts.w_out": 1, "experts.b_in": 1}
    assert marks == (axes | {"shared_expert.w_in": 1, "shared_expert.w_out": 0},) * 4


def in_smaller_groups(group, partition, state, x):
    layer = MoELayer(*SIZES, **EVERYTHING, tensor_group=own_group(partition))
    return step(load(layer, state), {"x": x}, x)


@pytest.mark.parametrize("partition", [[[0, 2], [1, 3]], [[0], [1], [2], [3]]], ids=str)
def test_groups_within_the_world(on_ranks, random, partition):
    layer, state = random_layer(random, SIZES, **EVERYTHING)
    x = normal(random, "float32", 5, HIDDEN)
    results = on_ranks(4, in_smaller_groups, partition=partition, state=state, x=x)
    expected = step(layer, {"x": x}, x)
    for ranks in partition:
        assert_like_one_process([results[rank] for rank in ranks], expected)


def refusals(group, folder):
    new = functools.partial(MoELayer, tensor_group=group)
    with pytest.raises(
        ValueError, match="^intermediate_size must be a multiple of .* 2 ranks, got 7"
    ):
        new(8, 7, 4, 2)
    with pytest.raises(ValueError, match="^shared_intermediate_size must be a multiple of"):
        new(*SIZES, shared_intermediate_size=5)
    with pytest.raises(ValueError, match="an expert_group or a tensor_group, but not both"):
        new(*SIZES, expert_group=group)
    with pytest.raises(ValueError, match="batch_invariant cannot be combined with tensor_group"):
        new(*SIZES, batch_invariant=True)
    with pytest.raises(TypeError, match="tensor_group must be a group"):
        MoELayer(*SIZES, tensor_group=2)
    layer = new(*SIZES)
    with pytest.raises(ValueError, match="batch_invariant cannot be combined with tensor_group"):
        layer.batch_invariant = True
    assert not layer.router.batch_invariant
    with pytest.raises(AttributeError, match="tensor_group is fixed"):
        layer.tensor_group = None
    loss = layer(paddle.ones([2, HIDDEN])).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="one backward pass for each forward pass"):
        loss.backward()
    with pytest.raises(Exception, match="a layer with a tensor_group runs only in eager mode"):
        paddle.jit.save(layer, str(folder / "model"), [InputSpec([None, HIDDEN])])


def test_refusals(on_ranks, tmp_path):
    on_ranks(2, refusals, folder=tmp_path)
