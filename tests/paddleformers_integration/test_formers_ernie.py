"""Stock ERNIE-4.5 has no CPU kernels, so its patched block is held to the reference."""

import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_state, call, normal
from tiny_models import (
    CHOICES,
    EXPERTS,
    HIDDEN,
    gradients_of,
    in_our_layout,
    largest_difference,
    last_block,
    loss_of,
    model_class,
    patched_model,
    snapshot,
    tiny_model,
)

from paddle_moe import MoELayer, reference, reference_gradients
from paddle_moe._dtypes import to_tensor
from paddle_moe.checkpoints import save_layers
from paddle_moe.integrations.paddleformers import patch

ERNIE = "ernie4_5_moe"
BIAS = "moe_statics.e_score_correction_bias"
NO_LOSSES = dict(router_aux_loss_coef=0, router_z_loss_coef=0, moe_orthogonal_loss_lambda=0)


def block_and_state(**options):
    """The state is read before patching."""
    block = last_block(tiny_model(ERNIE, **options))
    state = in_our_layout(snapshot(block))
    assert patch(block) == [""]
    return block, state


def routing_of(block, state):
    return dict(
        top_k=CHOICES,
        scoring=block.config.scoring_func,
        renormalize=block.config.moe_norm_gate_logits,
        selection_bias=state[BIAS][0] if BIAS in state else None,
    )


def routed(state):
    return [state.get(f"experts.{name}") for name in ("w_in", "w_out", "bias_in", "bias_out")]


def shared(state):
    return [state[f"shared_experts.{name}.weight"] for name in ("up_gate_proj", "down_proj")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scoring_func": "sigmoid"},
        {"moe_use_aux_free": False},
        {"moe_norm_gate_logits": False},
        {"moe_num_shared_experts": 0},
        {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    ],
    ids=lambda options: ",".join(options) or "default",
)
def test_the_block_matches_the_reference(options, random):
    block, state = block_and_state(**options)
    x, dy = (normal(random, "float32", 38, HIDDEN) for _ in range(2))
    given = to_tensor(x)
    given.stop_gradient = False
    y, weights, _, logits = block(given)
    y.backward(to_tensor(dy))

    routing, router = routing_of(block, state), state["gate.weight"].T
    want_logits = reference.router_gemm(x, router)
    want_weights, ids = reference.route(want_logits, **routing)
    want = reference.fused_experts(x, ids, want_weights, *routed(state))
    d = reference_gradients.fused_experts(dy, x, ids, want_weights, *routed(state))
    d_logits = reference_gradients.route(d["weights"], want_logits, **routing)["logits"]
    d_router = reference_gradients.router_gemm(d_logits, x, router)
    expected = {
        "x": d["x"] + d_router["hidden_states"],
        "gate.weight": d_router["router_weights"].T,
        "experts.w_in": d["w_in"],
        "experts.w_out": d["w_out"],
    }
    if block.shared_experts is not None:
        want = want + reference.shared_expert(x, *shared(state))
        d = reference_gradients.shared_expert(dy, x, *shared(state))
        expected["x"] += d["x"]
        expected["shared_experts.up_gate_proj.weight"] = d["w_in"]
        expected["shared_experts.down_proj.weight"] = d["w_out"]

    assert_rows_close(y.numpy(), want)
    assert_rows_close(weights.numpy(), want_weights)
    assert_rows_close(logits.numpy(), want_logits)
    output = largest_difference({"y": y.numpy()}, {"y": want})
    gradients = largest_difference({"x": given.grad.numpy(), **gradients_of(block)}, expected)
    print(f"\nERNIE {options}: y differs by {output:.1e}, gradients by {gradients:.1e}")
    assert gradients < 1e-5
    assert block.experts.recompute == ("recompute_modules" in options)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("aux_free", [False, True])
def test_the_router_loss_is_paddleformers_own(scoring, aux_free, random):
    """Its own function runs on a CPU with fewer tokens than experts and with counts given."""
    options = dict(scoring_func=scoring, router_aux_loss_coef=0.3, router_z_loss_coef=0.02)
    block, _ = block_and_state(moe_use_aux_free=aux_free, **options)
    if aux_free:  # it decides the choices, but the loss counts those without it
        block.moe_statics.e_score_correction_bias.set_value(normal(random, "float32", 1, EXPERTS))
    x = to_tensor(normal(random, "float32", EXPERTS - 1, HIDDEN))
    loss = block(x)[2]

    logits = block.gate(x)[0]
    ids = reference.route(logits.numpy(), CHOICES)[1]
    counts = to_tensor(np.bincount(ids.ravel(), minlength=EXPERTS))
    block.gate.use_correction_bias = False
    expected = block._calc_router_loss(counts, logits, block.gate.act(logits), EXPERTS, False, 0, 0)
    assert loss.shape == [1]
    np.testing.assert_allclose(loss.item(), expected.item(), rtol=1e-5)
    ours, theirs = (paddle.grad(each, block.gate.weight)[0].numpy() for each in (loss, expected))
    assert_rows_close(ours, theirs)


def test_usage_counts_the_choices(random):
    block, state = block_and_state()
    x = normal(random, "float32", 23, HIDDEN)
    block(to_tensor(x))
    block.to(dtype="float32")
    block(to_tensor(x))
    ids = reference.route(x @ state["gate.weight"], **routing_of(block, state))[1]
    expected = 2 * np.bincount(ids.ravel(), minlength=EXPERTS)
    assert block.moe_statics.expert_usage.tolist() == [expected.tolist()]


@pytest.mark.parametrize("renormalize", [False, True])
def test_capacity_keeps_first_choices_first(renormalize, random):
    options = dict(moe_capacity=[1.5] * 3, moe_norm_gate_logits=renormalize)
    block, state = block_and_state(moe_num_shared_experts=0, **options)
    x = normal(random, "float32", 32, HIDDEN)
    routing = {**routing_of(block, state), "renormalize": False}
    weights, ids = reference.route(x @ state["gate.weight"], **routing)
    room = [32 * 1.5 // EXPERTS] * EXPERTS
    for choice, token in np.ndindex(CHOICES, len(x)):
        room[ids[token, choice]] -= 1
        weights[token, choice] *= room[ids[token, choice]] >= 0
    assert 0 < (weights == 0).mean() < 0.5
    if renormalize:
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-12)

    y, kept, _, _ = block(to_tensor(x))
    assert_rows_close(kept.numpy(), weights)
    assert_rows_close(y.numpy(), reference.fused_experts(x, ids, weights, *routed(state)))
    y.sum().backward()
    assert all(np.isfinite(each).all() for each in gradients_of(block).values())


@pytest.mark.parametrize("options", [{}, NO_LOSSES], ids=["losses", "no_losses"])
@pytest.mark.parametrize("frozen_router", [False, True])
def test_the_whole_model_trains(options, frozen_router):
    model = patched_model(ERNIE, **options)
    last_block(model).gate.weight.stop_gradient = frozen_router
    before, first_loss = last_block(model).experts.w_in.numpy().copy(), loss_of(model).item()
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(20):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert loss_of(model).item() < first_loss - 0.5
    assert not np.array_equal(last_block(model).experts.w_in.numpy(), before)


def test_the_router_loss_reaches_the_router_through_the_decoder():
    gradients = []
    for options in (NO_LOSSES, {**NO_LOSSES, "moe_orthogonal_loss_lambda": 1.0}):
        model = patched_model(ERNIE, **options)
        loss_of(model).backward()
        gate = last_block(model).gate
        gradients.append(gate.weight.grad.numpy())
    expected = paddle.grad(gate._cal_orthogonal_loss(0, False), gate.weight)[0].numpy()
    assert_rows_close(gradients[1], gradients[0] + expected)


def test_token_types_are_refused(random):
    block, _ = block_and_state()
    with pytest.raises(ValueError, match="token_type_ids must be None"):
        block(to_tensor(normal(random, "float32", 1, 3, HIDDEN)), paddle.zeros([1, 4], "int64"))


def test_a_checkpoint_in_paddles_layout_loads_and_saves_back(tmp_path, random):
    old, trained = tiny_model(ERNIE), tiny_model(ERNIE, seed=1)
    for name, model in (("old", old), ("trained", trained)):
        model.save_pretrained(
            str(tmp_path / name),
            save_checkpoint_format="",
            save_to_hf=False,
            safe_serialization=True,
        )
    layer = MoELayer.from_pretrained(tmp_path / "trained", 2)

    copy = save_layers({2: layer}, tmp_path / "old", tmp_path / "copy")
    loaded = model_class(ERNIE).from_pretrained(
        str(copy), load_checkpoint_format="", convert_from_hf=False
    )
    last_block(old).set_state_dict(last_block(trained).state_dict())
    assert_same_state(snapshot(loaded), snapshot(old))

    patch(trained)
    x = normal(random, "float32", 38, HIDDEN)
    assert_rows_close(call(layer, x), last_block(trained)(to_tensor(x))[0].numpy())
