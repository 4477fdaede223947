"""Layers inside Paddle's training machinery. These need Paddle's arithmetic, so run on the CPU."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional
from support import (
    assert_rows_close,
    assert_same_bits,
    call,
    each_half_dtype,
    each_route,
    normal,
    random_layer,
)
from support.layers import auto_cast, decorate

from paddle_moe import (
    ExpertChoiceLayer,
    FusedEcMoe,
    MoELayer,
    Router,
    reference,
    update_selection_bias,
)
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

EVERYTHING = {
    "scoring": "sigmoid",
    "bias": True,
    "router_bias": True,
    "selection_bias": True,
    "shared_intermediate_size": 8,
    "shared_gate": True,
}
IS_PADDLE_2 = paddle.__version__.startswith("2.")


def new_layer(random, composed=False, **options):
    return random_layer(random, (16, 8, 6, 2), composed, **{**EVERYTHING, **options})[0]


def trainable(array):
    tensor = to_tensor(array)
    tensor.stop_gradient = False
    return tensor


def take_gradients(layer, x):
    gradients = [to_numpy(each.grad) for each in (x, *layer.parameters())]
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    return gradients


class Block(paddle.nn.Layer):
    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, x, mask):
        y, logits, expert_ids = self.moe(x, mask=mask, return_routing=True)
        return y, self.moe.router.loss(logits, expert_ids, balance=0.1, sequence=0.2, z=0.01)


class PlainBlock(Block):
    """The same maths in Paddle's own ops, with every expert run on every token."""

    def __init__(self, moe):
        super().__init__(copy.deepcopy(moe))
        self.bias = paddle.zeros([moe.router.num_experts])

    def forward(self, x, mask):
        router, experts, shared = self.moe.router, self.moe.experts, self.moe.shared_expert
        count, top_k, real = router.num_experts, router.top_k, mask.astype("float32")[..., None]
        logits = x @ router.weight.T
        is_softmax = router.scoring == "softmax"
        scores = functional.softmax(logits) if is_softmax else functional.sigmoid(logits)
        chosen = functional.one_hot((scores + self.bias).topk(top_k)[1], count).sum(2) * real
        weights = scores * chosen / ((scores * chosen).sum(-1, keepdim=True) + 1 - real)
        y = self.swiglu(x, shared.w_in, shared.w_out)
        for e in range(count):
            y = y + weights[..., e : e + 1] * self.swiglu(x, experts.w_in[e], experts.w_out[e])

        shares = scores / scores.sum(-1, keepdim=True) * real
        self.load = chosen.sum([0, 1]).detach()
        balance = count * (shares.sum([0, 1]) * self.load).sum() / real.sum() ** 2
        products = (shares.sum(1) * chosen.sum(1) / real.sum(1) ** 2).sum(-1)
        z = (logits.logsumexp(-1, keepdim=True) ** 2 * real).sum() / real.sum()
        return y, 0.1 * balance + 0.2 * count / top_k * products.mean() + 0.01 * z

    @staticmethod
    def swiglu(x, w_in, w_out):
        gate, up = (x @ w_in).chunk(2, axis=-1)
        return (functional.silu(gate) * up) @ w_out

    def balance(self, rate):
        self.bias = self.bias + rate * (self.load.mean() - self.load).sign()


@each_route
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_fifty_steps_follow_plain_paddle(random, composed, scoring):
    paddle.seed(0)
    options = {"renormalize": True, "selection_bias": True, "shared_intermediate_size": 8}
    ours = paddle.nn.LayerList(
        [Block(MoELayer(16, 24, 6, 2, scoring=scoring, **options)) for _ in range(2)]
    )
    plain = paddle.nn.LayerList([PlainBlock(block.moe) for block in ours])
    if composed:
        for block in ours:
            block.moe.router.register_forward_post_hook(lambda *_: None)
    batches, masks = normal(random, "float32", 50, 4, 19, 16), random.random((50, 4, 19)) < 0.8

    def train(blocks, balance):
        optimizer = paddle.optimizer.AdamW(0.01, parameters=blocks.parameters())
        for batch, mask in zip(batches, masks, strict=True):
            x, loss = to_tensor(batch), 0
            for block in blocks:
                y, auxiliary = block(x, to_tensor(mask))
                x, loss = x + y, loss + auxiliary
            loss = loss + functional.mse_loss(x, to_tensor(np.abs(batch)))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            balance()
            yield float(loss)

    losses = list(train(ours, lambda: update_selection_bias(ours, 0.01)))
    expected = list(train(plain, lambda: [block.balance(0.01) for block in plain]))
    assert losses[-1] < 0.7 * losses[0]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)


def run_block(block, run, x, mask):
    """One forward and backward pass: the results, the gradients and the load."""
    block.moe.router.reset_load()
    x = trainable(x)
    y, loss = run(x, to_tensor(mask))
    (y.square().sum() + loss).backward()
    outputs = [to_numpy(y), to_numpy(loss).reshape(1)]
    return outputs + take_gradients(block, x), to_numpy(block.moe.router.expert_load)


def assert_same_step(block, run, random):
    x, mask = normal(random, "float32", 3, 7, 16), random.random((3, 7)) < 0.7
    expected, expected_load = run_block(block, block.forward, x, mask)
    assert expected_load.sum() == 2 * mask.sum()
    run = run(block)
    for _ in range(2):
        results, load = run_block(block, run, x, mask)
        assert_same_bits(load, expected_load)
        for actual, wanted in zip(results, expected, strict=True):
            assert_rows_close(actual, wanted)


def recomputed(function, reentrant):
    # Paddle 2.6 can keep the random state only of a GPU.
    options = {"use_reentrant": reentrant, "preserve_rng_state": not IS_PADDLE_2}
    return lambda *inputs: recompute(function, *inputs, **options)


@each_route
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_gives_the_same_step(random, composed, reentrant):
    block = Block(new_layer(random, composed))
    assert_same_step(block, lambda block: recomputed(block, reentrant), random)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("middle", [MoELayer, ExpertChoiceLayer])
def test_recompute_takes_the_layers_themselves(random, reentrant, middle):
    layers = [new_layer(random), middle(16, 8, 4, 2), new_layer(random)]
    model, x = paddle.nn.LayerList(layers), normal(random, "float32", 3, 7, 16)
    results = []
    for functions in (layers, [recomputed(layer, reentrant) for layer in layers]):
        y = tensor = trainable(x)
        for function in functions:
            y = function(y)
        y.sum().backward()
        results.append(take_gradients(model, tensor))
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)
    assert [int(layer.router.expert_load.sum()) for layer in layers[::2]] == [2 * 21 * 2] * 2


@each_route
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_gives_the_same_step(random, monkeypatch, composed, full_graph):
    monkeypatch.setenv("MIN_GRAPH_SIZE", "0")
    block = Block(new_layer(random, composed))
    assert_same_step(
        block, lambda block: paddle.jit.to_static(block, full_graph=full_graph), random
    )


def test_to_static_sees_the_updated_bias_and_stops_counting_in_eval(random):
    eager, x = new_layer(random), normal(random, "float32", 19, 16)
    static = paddle.jit.to_static(copy.deepcopy(eager), full_graph=True)
    for training in (True, True, False, True):
        for layer in (eager, static):
            layer.train() if training else layer.eval()
        assert_same_bits(call(static, x), call(eager, x))
        assert int(static.router.expert_load.sum()) == 38 * training
        for layer in (eager, static):
            update_selection_bias(layer, 0.3)


def test_a_counting_layer_exports_in_training_mode(random, tmp_path):
    model, x = paddle.nn.Sequential(new_layer(random)), normal(random, "float32", 19, 16)
    expected, path = call(model, x), str(tmp_path / "model")
    paddle.jit.save(model, path, input_spec=[paddle.static.InputSpec([None, 16])])
    with paddle.no_grad():
        assert_same_bits(call(paddle.jit.load(path), x), expected)


@each_half_dtype
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [MoELayer, ExpertChoiceLayer, FusedEcMoe])
def test_amp_equals_the_half_precision_layer(random, dtype, level, kind):
    inputs = [normal(random, dtype, 2, 32, 16).astype(np.float32)]  # so that no cast rounds it
    if kind is FusedEcMoe:
        layer = FusedEcMoe(16, 8, 4, "gelu")
        inputs.append(normal(random, "float32", 2, 32, 4))
    else:
        layer = new_layer(random) if kind is MoELayer else ExpertChoiceLayer(16, 8, 4, bias=True)
    half = copy.deepcopy(layer).to(dtype=dtype)
    if level == "O2":
        decorate(layer, dtype)
    x, others = trainable(inputs[0]), list(map(to_tensor, inputs[1:]))
    with auto_cast(level, dtype):
        y = layer(x, *others)
    expected = half(trainable(inputs[0].astype(FLOATS[dtype])), *others)
    assert_same_bits(to_numpy(y), to_numpy(expected))

    dy = to_tensor(normal(random, dtype, 2, 32, 16))
    y.backward(dy)
    expected.backward(dy)
    assert x.grad.dtype == paddle.float32
    for ours, theirs in zip(layer.parameters(), half.parameters(), strict=True):
        gradient = to_numpy(ours.grad)
        assert gradient.dtype.name == ("float32" if level == "O1" else dtype)
        assert_same_bits(gradient.astype(FLOATS[dtype]), to_numpy(theirs.grad))


@each_route
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_float32_router_stays_float32_under_amp(random, composed, level):
    layer, x = (
        new_layer(random, composed, router_dtype="float32"),
        normal(random, "bfloat16", 9, 16),
    )
    weight, bias = to_numpy(layer.router.weight), to_numpy(layer.router.bias)
    if level == "O2":
        decorate(layer, "bfloat16")
    with auto_cast(level, "bfloat16"):
        y, logits, _ = call(layer, x.astype(np.float32), return_routing=True)
    assert y.dtype == x.dtype
    assert_rows_close(logits, reference.router_gemm(x, weight, bias=bias), "float32")


@pytest.mark.parametrize(
    "cast",
    [
        decorate,
        lambda model, dtype: model.to(dtype=dtype),
        lambda model, dtype: model.to("cpu", dtype),
    ],
    ids=["decorate", "to", "to_device"],
)
@each_half_dtype
def test_casting_a_parent_leaves_the_bias_and_the_load_exact(random, cast, dtype):
    layer = new_layer(random)
    call(layer, normal(random, "float32", 9999, 16))
    bias, load = to_numpy(layer.router.selection_bias), to_numpy(layer.router.expert_load)
    cast(paddle.nn.Sequential(layer), dtype)
    assert {to_numpy(each).dtype.name for each in layer.parameters()} == {dtype}
    assert_same_bits(to_numpy(layer.router.selection_bias), bias)
    assert_same_bits(to_numpy(layer.router.expert_load), load)


def test_astype_leaves_the_load_exact(random):
    layer = new_layer(random).astype("float16")
    call(layer, normal(random, to_numpy(layer.experts.w_in).dtype.name, 4097, 16))
    assert to_numpy(layer.router.expert_load).sum() == 8194


@each_route
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_fault_counts_are_exact_and_counted_once(composed, reentrant):
    layer = MoELayer(2, 8, 2, 1, selection_bias=True)
    layer.router.weight.set_value(np.eye(2, dtype=np.float32))
    if composed:
        layer.router.register_forward_post_hook(lambda *_: None)
    model = paddle.nn.Sequential(layer)
    decorate(model, "bfloat16")
    # The padding would go to the second expert, and make it the busier one.
    x = trainable(np.repeat(np.eye(2), [1025, 1023 + 7], axis=0).astype(FLOATS["bfloat16"]))

    def forward(x):
        with auto_cast("O2", "bfloat16"):
            return layer(x, mask=to_tensor(np.arange(2055) < 2048))

    y = (forward if reentrant is None else recomputed(forward, reentrant))(x)
    y.backward(x.detach())
    assert to_numpy(layer.router.expert_load).tolist() == [1025, 1023]
    update_selection_bias(model, 0.001)
    assert_same_bits(to_numpy(layer.router.selection_bias), np.array([-0.001, 0.001], np.float32))


def test_training_resumes_from_a_state_dict(random, tmp_path):
    x, path = normal(random, "float32", 19, 16), str(tmp_path / "model.pdparams")
    saved, loaded = (paddle.nn.Sequential(new_layer(random)) for _ in range(2))
    call(saved, x)
    update_selection_bias(saved, 0.3)
    call(saved, x)
    paddle.save(saved.state_dict(), path)
    assert loaded.set_state_dict(paddle.load(path)) == ([], [])
    assert not to_numpy(loaded[0].router.expert_load).any()
    assert_same_bits(call(loaded, x), call(saved, x))
    assert list(Router(4, 4, 1, selection_bias=True).state_dict()) == ["weight", "selection_bias"]


@each_half_dtype
@pytest.mark.parametrize("return_numpy", [False, True])
def test_a_bias_saved_in_half_precision_loads(random, tmp_path, dtype, return_numpy):
    model, path = paddle.nn.Sequential(new_layer(random)).to(dtype=dtype), str(tmp_path / "state")
    bias = normal(random, dtype, 6)
    paddle.save({**model.state_dict(), "0.router.selection_bias": to_tensor(bias)}, path)
    model.set_state_dict(paddle.load(path, return_numpy=return_numpy))
    assert_same_bits(to_numpy(model[0].router.selection_bias), bias.astype(np.float32))


@pytest.mark.parametrize("experts", [2, 64])
def test_stacked_weights_start_at_a_scale_that_ignores_the_stack(experts):
    paddle.seed(0)
    choice, fused = (
        ExpertChoiceLayer(64, 16, experts, bias=True),
        FusedEcMoe(64, 16, experts, "gelu"),
    )
    for matrices in (
        choice.experts.w_in,
        choice.experts.w_out,
        fused.bmm_weight0,
        fused.bmm_weight1,
    ):
        values = to_numpy(matrices)
        np.testing.assert_allclose(values.std(axis=(1, 2)), (3 * values.shape[1]) ** -0.5, rtol=0.1)
        assert len(np.unique(values, axis=0)) == experts
    for bias in (choice.experts.b_in, choice.experts.b_out, fused.bmm_bias0, fused.bmm_bias1):
        assert not to_numpy(bias).any()
