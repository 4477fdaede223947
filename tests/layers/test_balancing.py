"""The layers' routing outputs, load counts, bias balancing and capacity, on every back end."""

import socket

import numpy as np
import paddle
import pytest
from support import (
    assert_rows_close,
    assert_same_bits,
    call,
    each_route,
    forget_failed_launches,
    normal,
    random_layer,
    randomize,
    run_python,
)

from paddle_moe import (
    ExpertChoiceLayer,
    Experts,
    MoELayer,
    Router,
    SharedExpert,
    ops,
    reference,
    update_selection_bias,
)
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.layers import _experts
from paddle_moe.ops import _dispatch

SIZES = 24, 16, 6, 2

TWO_RANKS = """
import sys, numpy as np, paddle_moe, paddle
paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
router = paddle_moe.Router(3, 3, 1, selection_bias=True)
router.weight.set_value(np.eye(3, dtype="float32"))
router(paddle.to_tensor(np.repeat(np.eye(3, dtype="float32"), [[5, 1, 0], [0, 3, 3]][rank], 0)))
paddle_moe.update_selection_bias(router, 0.5)
np.save(f"{sys.argv[1]}/{rank}.npy", [router.selection_bias.numpy(), router.expert_load.numpy()])
"""


@each_route
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_routing_and_its_loss(device, random, composed, scoring):
    layer, state = random_layer(random, SIZES, composed, scoring=scoring)
    x, mask = normal(random, "float32", 3, 19, 24), random.random((3, 19)) < 0.7
    y, logits, ids = call(layer, x, mask=mask, return_routing=True)
    assert_same_bits(y, call(layer, x, mask=mask))
    assert_rows_close(logits, reference.router_gemm(x, state["router.weight"]))
    expected_ids = reference.route(logits.reshape(-1, 6), 2, scoring, mask=mask.ravel())[1]
    assert np.array_equal(ids, expected_ids.reshape(3, 19, 2))
    weights = {"balance": 0.5, "sequence": 2.0, "z": 0.1}
    expected = reference.router_loss(logits, ids, scoring=scoring, mask=mask, **weights)
    assert call(layer.router.loss, logits, ids, **weights) == pytest.approx(expected, rel=1e-5)


def test_the_loss_reaches_the_router_through_the_one_op(device, random):
    layer, _ = random_layer(random, SIZES)
    x = normal(random, "float32", 19, 24)
    y, logits, ids = layer(to_tensor(x), return_routing=True)
    one = paddle.to_tensor(np.array(1, np.float32))
    loss = layer.router.loss(logits, ids, balance=1.0, z=0.1)
    paddle.autograd.backward([y, loss], [to_tensor(np.zeros_like(x)), one])

    alone = to_tensor(to_numpy(logits))
    alone.stop_gradient = False
    layer.router.loss(alone, ids, balance=1.0, z=0.1).backward(one)
    expected = to_numpy(alone.grad).astype(np.float64).T @ x
    assert_rows_close(to_numpy(layer.router.weight.grad), expected)


@each_route
def test_load_adds_up_in_training_mode_only(device, random, composed):
    layer, _ = random_layer(random, SIZES, composed, count_load=True, capacity_factor=0.5)
    expected = np.zeros(6, np.int64)
    for tokens in (111, 0, 19):
        x, mask = normal(random, "float32", tokens, 24), random.random(tokens) < 0.7
        ids = call(layer, x, mask=mask, return_routing=True)[2]
        assert np.array_equal((ids >= 0).all(axis=1), mask)  # capacity drops later
        expected += reference.count_load(ids, 6)
    layer.eval()
    call(layer, x)
    assert_same_bits(to_numpy(layer.router.expert_load), expected)
    layer.router.reset_load()
    assert_same_bits(to_numpy(layer.router.expert_load), np.zeros(6, np.int64))


def test_counting_can_start_later(device, random):
    layer, _ = random_layer(random, SIZES)
    x = normal(random, "float32", 19, 24)
    call(layer, x)
    assert layer.router.expert_load is None
    layer.router.reset_load()
    call(layer, x)
    assert to_numpy(layer.router.expert_load).sum() == 38


@pytest.mark.gpu
def test_the_load_moves_with_the_layer(device, random):
    paddle.set_device("cpu")
    layer, _ = random_layer(random, SIZES, selection_bias=True)
    x = normal(random, "float32", 19, 24)
    ops.count_load_(layer.router.expert_load, to_tensor(np.zeros((19, 2), np.int32)))
    paddle.set_device("gpu")
    forget_failed_launches()
    layer.to("gpu")
    call(layer, x)
    assert layer.router.expert_load.place.is_gpu_place()
    assert to_numpy(layer.router.expert_load).sum() == 76


def test_one_call_updates_every_router_that_has_a_bias(device, random):
    biased = [random_layer(random, SIZES, selection_bias=True)[0] for _ in range(2)]
    watched, _ = random_layer(random, SIZES, count_load=True)
    model = paddle.nn.Sequential(*biased, watched, biased[0])
    call(model, normal(random, "float32", 111, 24))
    expected = [
        reference.balance_bias(to_numpy(router.selection_bias), to_numpy(router.expert_load), 0.25)
        for router in (layer.router for layer in biased)
    ]
    update_selection_bias(model, 0.25)
    for layer, bias in zip(biased, expected, strict=True):
        assert_same_bits(to_numpy(layer.router.selection_bias), bias.astype(np.float32))
        assert not to_numpy(layer.router.expert_load).any()
    assert to_numpy(watched.router.expert_load).sum() == 222


def test_the_bias_evens_out_a_skewed_router(device, random):
    router = Router(24, 8, 2, scoring="sigmoid", selection_bias=True)
    randomize(router, random)
    x, busiest = normal(random, "float32", 999, 24) + 1, []
    for _ in range(200):
        call(router, x)
        load = to_numpy(router.expert_load)
        busiest.append(load.max() / load.mean())
        update_selection_bias(router, 0.005)
    assert busiest[0] > 2
    assert busiest[-1] < 1.15


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="uses the CPU build's Gloo")
def test_ranks_balance_on_their_summed_load(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "rank.py").write_text(TWO_RANKS)
    result = run_python(
        *("-m", "paddle.distributed.launch", "--master", master, "--host", "127.0.0.1"),
        *("--nproc_per_node", 2, "--log_dir", tmp_path, tmp_path / "rank.py", tmp_path),
        POD_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for rank in range(2):
        assert np.load(tmp_path / f"{rank}.npy").tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]


@each_route
def test_an_expert_keeps_its_first_tokens(device, random, composed):
    layer, state = random_layer(random, SIZES, composed, capacity_factor=0.8)
    x = normal(random, "float32", 37, 24)
    weights, ids = reference.route(reference.router_gemm(x, state["router.weight"]), 2)
    for expert in range(6):
        ids.flat[np.flatnonzero(ids == expert)[10:]] = -1  # ⌈0.8 · 37 · 2 / 6⌉
    expected = reference.fused_experts(
        x, ids, weights, state["experts.w_in"], state["experts.w_out"]
    )
    assert_rows_close(call(layer, x), expected)


@pytest.mark.parametrize(("recompute", "training"), [(False, True), (True, True), (False, False)])
def test_layers_recompute_when_asked_and_in_eval_mode(monkeypatch, recompute, training):
    asked = []

    def spy_on(module, name):
        function = getattr(module, name)

        def spy(*args, **kwargs):
            asked.append(kwargs["recompute"])
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, spy)

    def run_trainable(op, inputs, options, run=_dispatch._run_trainable):
        if op.name == "trainable_layer":
            asked.append(options["recompute"])
        return run(op, inputs, options)

    def run_experts(inputs, settings, *others, run=_experts.run_experts):
        asked.append(settings["recompute"])
        return run(inputs, settings, *others)

    monkeypatch.setattr(_dispatch, "_run_trainable", run_trainable)
    monkeypatch.setattr(_experts, "run_experts", run_experts)
    for name in ("shared_expert", "expert_choice"):
        spy_on(ops, name)
    options = {"shared_intermediate_size": 8, "recompute": recompute}
    one_op, composed = (MoELayer(8, 8, 4, 2, **options) for _ in range(2))
    composed.router.register_forward_post_hook(lambda *_: None)
    model = paddle.nn.Sequential(one_op, composed, ExpertChoiceLayer(8, 8, 4, recompute=recompute))
    if not training:
        model.eval()
    call(model, np.ones((1, 3, 8), np.float32))
    assert asked == [recompute or not training] * 4


def test_bad_options_are_named():
    biased, x = Router(8, 4, 2, selection_bias=True), np.ones((3, 8), np.float32)
    for action, error, message in [
        (lambda: update_selection_bias(MoELayer(8, 8, 4, 2)), ValueError, "selection_bias=True"),
        (lambda: update_selection_bias([biased]), TypeError, "model must be"),
        (lambda: update_selection_bias(biased, float("inf")), ValueError, "rate must be finite"),
        (lambda: MoELayer(8, 8, 4, 2, capacity_factor=0), ValueError, "capacity_factor must be"),
        (lambda: MoELayer(8, 8, 4, 2, count_load="no"), TypeError, "count_load must be"),
        (lambda: Experts(8, 8, 4, recompute="no"), TypeError, "recompute must be"),
        (lambda: SharedExpert(8, 8, recompute=None), TypeError, "recompute must be"),
        (lambda: call(MoELayer(8, 8, 4, 2), x, None, x), TypeError, "return_routing must be"),
    ]:
        with pytest.raises(error, match=message):
            action()
