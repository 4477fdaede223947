import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_bits, call, each_dtype, normal, randomize
from support.layers import EVERYTHING, each_configuration, expected_output

from paddle_moe import Experts, MoELayer, Router
from paddle_moe._dtypes import FLOATS, to_numpy


@each_dtype
@each_configuration
@pytest.mark.parametrize("shape", [(1,), (3, 37), (0,)], ids=str)
def test_layer_matches_reference(device, random, dtype, options, shape):
    layer = MoELayer(72, 40, 12, 3, dtype, **options)
    state, x = randomize(layer, random), normal(random, dtype, *shape, 72)
    expected = expected_output(state, x.reshape(-1, 72), 3, options).reshape(x.shape)
    y = call(layer, x)
    assert y.dtype == x.dtype
    assert_rows_close(y, expected)


@each_dtype
@each_configuration
def test_one_op_equals_the_sublayers_composed(device, random, dtype, options):
    layer = MoELayer(72, 40, 12, 3, dtype, **options)
    state, x = randomize(layer, random), normal(random, dtype, 111, 72)
    mask = random.random(111) < 0.8
    fused = call(layer, x, mask=mask)
    assert_rows_close(fused, expected_output(state, x, 3, options, mask))
    hook_calls = []
    layer.router.register_forward_post_hook(lambda *_: hook_calls.append(1))
    composed = call(layer, x, mask=mask)
    assert hook_calls == [1]
    if options and dtype != "float32":  # the routed sum is rounded before the shared one joins it
        assert_rows_close(composed, fused)
    else:
        assert_same_bits(composed, fused)


def test_replaced_sublayers_are_called(device, random):
    class TopOne(Router):
        def forward(self, x):
            self.top_k = 1
            return super().forward(x)

    class Recording(Experts):
        def forward(self, x, expert_ids, weights):
            self.seen = list(expert_ids.shape)
            return super().forward(x, expert_ids, weights)

    layer = MoELayer(24, 16, 4, 2)
    layer.router, layer.experts = TopOne(24, 4, 2), Recording(24, 16, 4)
    state, x = randomize(layer, random), normal(random, "float32", 19, 24)
    assert_rows_close(call(layer, x), expected_output(state, x, 1, {}))
    assert layer.experts.seen == [19, 1]


def test_any_layer_can_be_the_shared_expert(random):
    layer, x = MoELayer(24, 16, 4, 2), normal(random, "float32", 19, 24)
    routed = call(layer, x)
    layer.shared_expert = paddle.nn.Identity()
    assert_same_bits(call(layer, x), routed + x)


@each_dtype
def test_parameters(dtype):
    state = MoELayer(64, 16, 4, 2, getattr(paddle, dtype)).state_dict()
    assert {name: list(tensor.shape) for name, tensor in state.items()} == {
        "router.weight": [4, 64],
        "experts.w_in": [4, 64, 32],
        "experts.w_out": [4, 16, 64],
    }
    for tensor, fan_in in zip(state.values(), (64, 64, 16), strict=True):
        values = to_numpy(tensor)
        assert values.dtype == FLOATS[dtype]
        assert values.astype(np.float32).std() == pytest.approx((3 * fan_in) ** -0.5, rel=0.15)


@each_dtype
def test_state_dict_round_trip(random, tmp_path, dtype):
    saved, loaded = (MoELayer(24, 16, 8, 2, dtype, **EVERYTHING) for _ in range(2))
    randomize(saved, random)
    paddle.save(saved.state_dict(), str(tmp_path / "layer.pdparams"))
    loaded.set_state_dict(paddle.load(str(tmp_path / "layer.pdparams")))
    x = normal(random, dtype, 19, 24)
    assert_same_bits(call(loaded, x), call(saved, x))
