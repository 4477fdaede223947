"""Assigning an option takes effect or is refused, and an overridden method is used."""

import inspect

import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_bits, call, load, normal, randomize
from support.backward import by_sot
from support.layers import each_copier

from paddle_moe import ExpertChoiceLayer, Experts, FusedEcMoe, MoELayer, Router, SharedExpert
from paddle_moe._dtypes import to_tensor

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_experts": 8}
MADE_WITH = {
    MoELayer: SIZES | {"top_k": 2, "num_groups": 4, "top_groups": 2, "shared_intermediate_size": 8},
    ExpertChoiceLayer: SIZES,
    Experts: SIZES,
    Router: {"hidden_size": 16, "num_experts": 8, "top_k": 2},
    SharedExpert: {"hidden_size": 16, "intermediate_size": 8},
    FusedEcMoe: {"hidden_size": 16, "inter_size": 8, "num_experts": 8, "act_type": "gelu"},
}
CHANGES = {
    "top_k": 1,
    "scoring": "sigmoid",
    "renormalize": True,
    "num_groups": 2,
    "top_groups": 1,
    "group_score": "max",
    "scale": 2.5,
    "activation": "geglu",
    "capacity_factor": 1.0,
}
each_grad_mode = pytest.mark.parametrize("grad", [False, True], ids=["no_grad", "grad"])


def made(kind, random):
    layer = kind(**MADE_WITH[kind])
    return layer, randomize(layer, random), normal(random, "float32", 2, 40, 16)


@each_grad_mode
@pytest.mark.parametrize(
    ("kind", "name"),
    [(MoELayer, name) for name in CHANGES]
    + [(ExpertChoiceLayer, name) for name in ("activation", "capacity_factor")],
)
def test_an_assigned_option_gives_the_layer_made_with_it(random, kind, name, grad):
    layer, state, x = made(kind, random)
    expected = load(kind(**MADE_WITH[kind] | {name: CHANGES[name]}), state)
    with paddle.set_grad_enabled(grad):
        before = call(layer, x)
        setattr(layer, name, CHANGES[name])
        assert_same_bits(call(layer, x), call(expected, x))
        assert not np.array_equal(call(layer, x), before)
    assert getattr(layer, name) == CHANGES[name]


@pytest.mark.parametrize("name", ["top_k", "scale", "activation"])
def test_sot_sees_an_assigned_option(random, name):
    layer, state, x = made(MoELayer, random)
    expected = load(MoELayer(**MADE_WITH[MoELayer] | {name: CHANGES[name]}), state)
    static = by_sot(layer)
    call(static, x)
    setattr(layer, name, CHANGES[name])
    assert_same_bits(call(static, x), call(expected, x))


@each_copier
def test_a_copy_has_its_own_options(random, copier):
    layer, _, x = made(MoELayer, random)
    before = call(layer, x)
    other = copier(layer)
    assert_same_bits(call(other, x), before)
    other.top_k = 1
    assert not np.array_equal(call(other, x), before)
    assert_same_bits(call(layer, x), before)


def test_recompute_reaches_both_kinds_of_expert():
    layer = MoELayer(**MADE_WITH[MoELayer])
    layer.recompute = True
    assert layer.experts.recompute and layer.shared_expert.recompute
    layer.router.top_k = 3
    assert layer.top_k == 3


@pytest.mark.parametrize("kind", MADE_WITH)
def test_no_argument_of_a_constructor_takes_nonsense(kind):
    layer = kind(**MADE_WITH[kind])
    # The router's bias and the shared gate are tensors, which the next call checks.
    tensors = {Router: {"bias"}, SharedExpert: {"gate"}}.get(kind, set())
    for name in inspect.signature(kind.__init__).parameters.keys() - {"self"} - tensors:
        before = getattr(layer, name, None)
        with pytest.raises((AttributeError, TypeError, ValueError), match=name):
            setattr(layer, name, "nonsense")
        assert getattr(layer, name, None) == before


def test_a_size_can_only_be_set_to_that_of_the_weights():
    layer = MoELayer(**MADE_WITH[MoELayer])
    layer.num_experts = 8
    with pytest.raises(AttributeError, match="num_experts is fixed when a Router is made"):
        layer.router.num_experts = 4
    layer.router.weight = paddle.create_parameter([4, 16], "float32")
    layer.router.num_experts = 4
    assert layer.router.num_experts == 4


def test_an_option_that_nothing_would_read_is_refused(random):
    layer = MoELayer(**MADE_WITH[MoELayer])
    with pytest.raises(AttributeError, match="selection_bias is fixed"):
        layer.selection_bias = paddle.ones([8])
    layer.router = paddle.nn.Identity()
    with pytest.raises(AttributeError, match="top_k would have no effect: router is a Identity"):
        layer.top_k = 1
    layer, _, x = made(ExpertChoiceLayer, random)
    layer.experts.capacity_factor = 1.0
    with pytest.raises(ValueError, match="set the layer's capacity_factor"):
        call(layer, x)


def test_a_subclass_keeps_members_that_have_an_options_name():
    class Block(MoELayer):
        def __init__(self):
            self.top_k = 2
            super().__init__(16, 8, 4, self.top_k)
            self.hidden_size, self.bias = 16, False
            self.activation = paddle.nn.ReLU()
            self.scale = self.create_parameter([1])

    block = Block()
    assert isinstance(block.activation, paddle.nn.ReLU) and block.experts.activation == "swiglu"
    assert block.scale.shape == [1] and block.router.scale == 1.0
    block.top_k = 1
    assert block.top_k == block.router.top_k == 1


def test_an_assigned_load_is_counted_into():
    layer = MoELayer(16, 8, 4, 2, count_load=True)
    layer.router.expert_load = counts = to_tensor(np.zeros(4, np.int64))
    call(layer, np.ones((3, 16), np.float32))
    assert counts.numpy().sum() == 6


def override(how, sublayer, method, monkeypatch):
    """Doubles what the method returns, or the first of its results."""
    kind = type(sublayer)
    original = getattr(kind, method)

    def doubled(result):
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    def replacement(self, *args, **kwargs):
        return doubled(original(self, *args, **kwargs))

    if how == "instance":
        setattr(sublayer, method, replacement.__get__(sublayer))
    elif how == "class":
        monkeypatch.setattr(kind, method, replacement)
    elif how == "subclass":
        sublayer.__class__ = type("Mine", (kind,), {method: replacement})
    else:
        sublayer.register_forward_post_hook(lambda _layer, _inputs, result: doubled(result))


@each_grad_mode
@pytest.mark.parametrize(
    ("kind", "sublayer", "method", "same_as_doubling", "how"),
    [
        (*case, how)
        for case in [
            (MoELayer, "router", "logits", "router.weight"),
            (MoELayer, "router", "forward", "experts.w_out"),
            (MoELayer, "experts", "forward", "experts.w_out"),
            (MoELayer, "shared_expert", "forward", "shared_expert.w_out"),
            (ExpertChoiceLayer, "router", "forward", "router.weight"),
            (ExpertChoiceLayer, "experts", "forward", "experts.w_out"),
        ]
        for how in ("instance", "class", "subclass", "hook")
        if how != "hook" or case[2] == "forward"
    ],
)
def test_an_overridden_method_is_used(
    random, monkeypatch, kind, sublayer, method, same_as_doubling, how, grad
):
    layer, state, x = made(kind, random)
    mask = random.random((2, 40)) < np.array([[0.9], [0.1]])
    doubled = state | {same_as_doubling: 2 * state[same_as_doubling]}
    expected = call(load(kind(**MADE_WITH[kind]), doubled), x, mask)
    override(how, getattr(layer, sublayer), method, monkeypatch)
    with paddle.set_grad_enabled(grad):
        assert_rows_close(call(layer, x, mask), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_expert_choice_trains_alike_through_hooked_experts(random, dtype):
    layer, calls = ExpertChoiceLayer(16, 8, 130, 9.0, dtype, bias=True), []
    randomize(layer, random)
    x, dy = (to_tensor(normal(random, dtype, 2, 40, 16)) for _ in range(2))
    x.stop_gradient = False

    def results():
        y = layer(x)
        return y, *paddle.grad(y, [x, *layer.parameters()], dy)

    expected = call(results)
    layer.experts.register_forward_post_hook(lambda *_: calls.append(1))
    for actual, wanted in zip(call(results), expected, strict=True):
        assert_rows_close(actual.reshape(1, -1), wanted.reshape(1, -1))
    assert calls == [1]
