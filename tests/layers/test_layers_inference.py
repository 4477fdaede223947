"""The shortcut for eager inference does whatever the general route would."""

import inspect
from pathlib import Path

import numpy as np
import paddle
import pytest
from support import assert_same_bits, call, normal, randomize
from support.layers import auto_cast, each_configuration

from paddle_moe import ExpertChoiceLayer, MoELayer, SharedExpert
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.layers import _amp
from paddle_moe.ops import _dispatch


@each_configuration
@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_taken_and_equals_the_general_route(device, random, monkeypatch, options, frozen):
    layer = MoELayer(72, 40, 12, 3, "bfloat16", **options)
    randomize(layer, random)
    x, mask = normal(random, "bfloat16", 19, 72), random.random(19) < 0.8
    layer.eval()  # a pass that keeps the pre-activation does not take Hopper's decode path
    expected = call(layer, x, mask, True)
    monkeypatch.delattr(_dispatch, "call_op")
    for parameter in layer.parameters():
        parameter.stop_gradient = frozen
    with paddle.set_grad_enabled(frozen):
        for actual, wanted in zip(call(layer, x, mask, True), expected, strict=True):
            assert_same_bits(actual, wanted)
        assert_same_bits(call(layer, x, mask), expected[0])


@pytest.mark.parametrize("format", [None, "int4"])
def test_only_the_layer_and_the_dispatcher_are_on_the_stack(monkeypatch, format):
    layer, files = MoELayer(16, 8, 4, 2, shared_intermediate_size=8), []
    op = _dispatch.registered("quantized_layer" if format else "layer")

    def direct(*arguments, run=op.direct):
        files.extend(Path(each.filename) for each in inspect.stack(0)[1:3])
        return run(*arguments)

    layer = layer.quantize(format) if format else layer
    monkeypatch.setattr(op, "direct", direct)
    with paddle.no_grad():
        layer(to_tensor(np.ones((3, 16), np.float32)))
    assert [each.parts[-2:] for each in files] == [("ops", "_dispatch.py"), ("layers", "_moe.py")]


def parameter(*shape):
    return paddle.create_parameter(shape, "float32")


def doubled(_layer, _inputs, y):
    return 2 * y


CHANGES = {
    "top_k": lambda layer: setattr(layer.router, "top_k", 3),
    "scale": lambda layer: setattr(layer.router, "scale", 2),
    "activation": lambda layer: setattr(layer.experts, "activation", "geglu"),
    "shared_activation": lambda layer: setattr(layer.shared_expert, "activation", "geglu"),
    "capacity": lambda layer: setattr(layer.experts, "capacity_factor", 0.5),
    "weight": lambda layer: setattr(layer.experts, "w_out", parameter(4, 8, 16)),
    "bias": lambda layer: setattr(layer.experts, "b_out", parameter(4, 16)),
    "bias_as_buffer": lambda layer: setattr(layer.experts, "b_out", paddle.ones([4, 16])),
    "selection_as_parameter": lambda layer: setattr(layer.router, "selection_bias", parameter(4)),
    "hook": lambda layer: layer.experts.register_forward_post_hook(doubled),
    "shared_hook": lambda layer: layer.shared_expert.register_forward_post_hook(doubled),
    "forward": lambda layer: setattr(layer.experts, "forward", lambda x, *_: x),
    "no_shared": lambda layer: setattr(layer, "shared_expert", None),
    "new_shared": lambda layer: setattr(layer, "shared_expert", SharedExpert(16, 4, gate=True)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_sees_changes_between_calls(random, change):
    paddle.seed(0)
    layer, x = MoELayer(16, 8, 4, 2, shared_intermediate_size=8), normal(random, "float32", 19, 16)
    with paddle.no_grad():
        before = call(layer, x)
        CHANGES[change](layer)
        after = call(layer, x)
    assert not np.array_equal(after, before)
    assert_same_bits(after, call(layer, x))


def unfilled():
    with paddle.LazyGuard():
        return parameter(4, 16)


@pytest.mark.parametrize(
    ("sublayer", "name", "value", "error", "message"),
    [
        ("router", "top_k", 2.0, TypeError, "top_k must be an int, got float"),
        ("router", "top_k", [2], TypeError, "top_k must be an int, got list"),
        ("router", "scoring", "tanh", ValueError, "scoring must be one of"),
        ("experts", "w_in", None, TypeError, "w_in must be a paddle.Tensor, got NoneType"),
        ("experts", "b_out", np.ones((4, 16)), TypeError, "b_out must be a paddle.Tensor"),
        ("experts", "b_out", unfilled, ValueError, "b_out holds no data"),
    ],
)
def test_it_refuses_alike(sublayer, name, value, error, message):
    layer, x = MoELayer(16, 8, 4, 2), np.ones((3, 16), np.float32)
    with paddle.no_grad():
        call(layer, x)
        with pytest.raises(error, match=message):
            setattr(getattr(layer, sublayer), name, value() if callable(value) else value)
            call(layer, x)


def test_it_counts_the_load_in_training_mode(device):
    layer = MoELayer(16, 8, 4, 2, count_load=True)
    with paddle.no_grad():
        call(layer, np.ones((3, 16), np.float32))
    assert to_numpy(layer.router.expert_load).sum() == 6


def test_it_obeys_amp():
    with paddle.no_grad(), auto_cast("O1", "float16"):
        assert call(MoELayer(16, 8, 4, 2), np.ones((3, 16), np.float32)).dtype == np.float16


@pytest.mark.parametrize("kind", [MoELayer, ExpertChoiceLayer])
def test_unmodified_sublayers_share_one_cast_of_x(monkeypatch, kind):
    x, cast, seen, hooked = to_tensor(np.ones((1, 3, 16), np.float32)), _amp._cast, [], []
    monkeypatch.setattr(_amp, "_cast", lambda each, dtype: seen.append(each) or cast(each, dtype))
    layer = kind(16, 8, 4, 2)
    if kind is MoELayer:
        layer.shared_expert = paddle.nn.Identity()
        layer.shared_expert.forward = lambda given: hooked.append(given) or given.astype("float16")
        monkeypatch.setattr(paddle.Tensor, "__add__", lambda a, b: a)  # the CPU has none in float16
    with auto_cast("O1", "float16"):
        layer(x)
    assert sum(each is x for each in seen) == 1
    assert [each is x for each in hooked] == [True] * (kind is MoELayer)
