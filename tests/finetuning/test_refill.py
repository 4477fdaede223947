"""`refill` makes a quantised layer what `quantize` would, in the memory that it has."""

import numpy as np
import paddle
import pytest
from support import (
    Graph,
    assert_same_bits,
    assert_same_state,
    call,
    normal,
    random_layer,
    randomize,
    state_of,
)
from support.layers import EVERYTHING
from support.quantized import ALL_FORMATS

from paddle_moe import Experts, MoELayer, SharedExpert
from paddle_moe._dtypes import to_tensor

SIZES = HIDDEN, _, _, _ = 128, 64, 12, 3


def new_layer(random, dtype="bfloat16"):
    layer, _ = random_layer(random, SIZES, dtype=dtype, **EVERYTHING)
    return layer


def addresses(layer):
    weights = [
        getattr(b, w) for b in (layer.experts, layer.shared_expert) for w in ("w_in", "w_out")
    ]
    tensors = [part for each in weights for part in (each.values, each.scales)]
    return [each.data_ptr() for each in (*tensors, *layer.parameters(), *layer.buffers())]


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_it_equals_quantize_and_moves_nothing(device, random, format):
    small, source = new_layer(random).quantize(format), new_layer(random)
    before, expected = addresses(small), source.quantize(format)
    assert small.refill(source.state_dict()) is None
    assert addresses(small) == before
    assert all(each.stop_gradient for each in small.parameters())
    assert_same_state(state_of(small), state_of(expected))
    x = normal(random, "bfloat16", 7, HIDDEN)
    assert_same_bits(call(small, x), call(expected, x))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_cuda_graph_sees_the_new_weights(device, random, format):
    small, source = new_layer(random).quantize(format), new_layer(random)
    x = normal(random, "bfloat16", 7, HIDDEN)
    call(small, x)
    with Graph(small, x) as graph:
        small.refill(source.state_dict())
        assert_same_bits(graph.replay(x), call(source.quantize(format), x))


def test_a_traced_program_sees_the_new_weights(random):
    small, source = new_layer(random, "float32").quantize("int8"), new_layer(random, "float32")
    static, x = paddle.jit.to_static(small, full_graph=True), normal(random, "float32", 7, HIDDEN)
    with paddle.no_grad():
        call(static, x)
        small.refill(source.state_dict())
        assert_same_bits(call(static, x), call(source.quantize("int8"), x))


@pytest.mark.parametrize(
    "make", [lambda: Experts(16, 8, 4, bias=True), lambda: SharedExpert(16, 8)]
)
def test_a_block_that_is_still_empty_takes_arrays(device, random, make):
    with paddle.LazyGuard():
        lazy = make()
    small, source = lazy.quantize("int4"), make()
    small.refill(randomize(source, random))
    assert_same_state(state_of(small), state_of(source.quantize("int4")))


def test_adapters_are_refilled_and_never_dropped(device, random):
    small, source = new_layer(random).quantize("int8"), new_layer(random)
    source.add_lora(4)
    randomize(source, random)
    with pytest.raises(ValueError, match=r"no place for the state dict's experts\.lora_in_a"):
        small.refill(source.state_dict())
    small.add_lora(4)
    small.refill(source.state_dict())
    assert not small.experts.lora_in_b.stop_gradient
    assert_same_state(state_of(small), state_of(source.quantize("int8")))


def changed(key, change):
    return lambda state: state | {key: change(state[key])}


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda state: None, TypeError, "state_dict must be a dict of tensors, got NoneType"),
        (lambda state: dict([*state.items()][1:]), ValueError, "lacks router.weight"),
        (changed("experts.b_out", lambda a: a[:3]), ValueError, r"b_out must have shape \[12, 128"),
        (
            changed("experts.w_out", lambda a: a.tolist()),
            TypeError,
            "w_out must be a paddle.Tensor",
        ),
        (changed("router.bias", lambda a: a.astype(int)), ValueError, "router.bias must be"),
        (changed("experts.w_out", lambda a: a.astype("f")), ValueError, "int4_g32 scales are in"),
        (
            changed("shared_expert.w_out", lambda a: np.full_like(a, np.inf)),
            ValueError,
            "cannot quantise shared_expert.w_out: .*must be finite",
        ),
    ],
)
def test_a_bad_state_changes_nothing(device, random, spoil, error, message):
    small = new_layer(random).quantize("int4", group_size=32)
    before = state_of(small)
    with pytest.raises(error, match=message):
        small.refill(spoil(state_of(new_layer(random))))
    assert_same_state(state_of(small), before)


def test_only_a_quantised_layer_takes_only_unquantised_weights():
    layer = MoELayer(8, 8, 4, 2)
    small = layer.quantize("int8")
    with pytest.raises(ValueError, match="refill is for a quantised layer"):
        layer.refill(layer.state_dict())
    with pytest.raises(ValueError, match=r"experts\.w_in is quantised in the state dict"):
        small.refill(small.state_dict())


def refilled_shards(group):
    whole, state = random_layer(np.random.default_rng(0), (16, 8, 5, 2), bias=True)
    ours, other = (MoELayer(16, 8, 5, 2, bias=True, expert_group=group) for _ in range(2))
    ours.set_state_dict(state)
    for source in (whole, ours):
        small = other.quantize("int8")
        small.refill(source.state_dict())
        assert_same_state(state_of(small), state_of(ours.quantize("int8")))
    held = to_tensor(np.array(ours.experts.local_experts) + 1)
    with pytest.raises(ValueError, match="but this rank holds"):
        small.refill(ours.state_dict() | {"experts.local_experts": held})


def test_sharded_experts_take_all_experts_or_their_own(on_ranks):
    on_ranks(2, refilled_shards)
