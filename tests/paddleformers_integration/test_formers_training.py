"""A patched model computes what the stock one does."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_state, normal
from tiny_models import (
    CHOICES,
    EXPERTS,
    HIDDEN,
    KINDS,
    RUN_STOCK,
    batch,
    blocks_of,
    gradients_of,
    in_our_layout,
    largest_difference,
    last_block,
    loss_of,
    model_class,
    modeling,
    patched_model,
    snapshot,
    tiny_model,
)

from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.integrations.paddleformers import patch

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
FULL_RECOMPUTE = dict(
    recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
)


def step_differences(stock, patched, step=0):
    losses = [loss_of(model, step) for model in (stock, patched)]
    for loss in losses:
        loss.backward()
    gradients = largest_difference(gradients_of(patched), in_our_layout(gradients_of(stock)))
    return abs(losses[0].item() - losses[1].item()), gradients


def assert_same_step(stock, patched):
    loss, gradients = step_differences(stock, patched)
    assert loss < LOSS_TOLERANCE and gradients < GRADIENT_TOLERANCE


def test_gpt_oss_keeps_its_own_alpha_and_limit():
    models = tiny_model("gpt_oss"), tiny_model("gpt_oss")
    for model in models:
        last_block(model).experts.alpha, last_block(model).experts.limit = 0.5, 0.25
    patch(models[1])
    assert last_block(models[1]).experts.activation.limit == 0.25
    assert_same_step(*models)


@pytest.mark.parametrize("kind", RUN_STOCK)
def test_twenty_steps_match_and_the_stock_model_loads_the_result(kind, tmp_path):
    stock, patched = models = tiny_model(kind), patched_model(kind)
    first_loss = loss_of(patched).item()
    optimizers = [paddle.optimizer.SGD(0.1, parameters=each.parameters()) for each in models]
    differences = []
    for step in range(20):
        differences.append(step_differences(stock, patched, step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    loss, gradients = np.max(differences, axis=0)
    print(f"\n{kind}: losses differ by {loss:.1e}, gradients by {gradients:.1e}")
    assert loss < LOSS_TOLERANCE and gradients < GRADIENT_TOLERANCE
    assert loss_of(patched).item() < first_loss - 0.5

    patched.save_pretrained(str(tmp_path), save_checkpoint_format="", save_to_hf=False)
    loaded = model_class(kind).from_pretrained(
        str(tmp_path), load_checkpoint_format="", convert_from_hf=False
    )
    assert_same_state(snapshot(loaded), snapshot(patched))
    assert abs(loss_of(loaded).item() - loss_of(patched).item()) < LOSS_TOLERANCE


@pytest.mark.parametrize("kind", RUN_STOCK)
def test_a_block_keeps_its_class_and_returns_the_same(kind, random):
    stock, patched = last_block(tiny_model(kind)), last_block(patched_model(kind))
    x = to_tensor(4 * normal(random, "float32", 2, 5, HIDDEN))  # large enough for gpt-oss to clamp
    expected, actual = stock(x), patched(x)
    assert type(patched) is type(stock) and type(actual) is type(expected)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        assert_rows_close(ours.numpy(), theirs.numpy())


@pytest.mark.parametrize(
    "kind, options",
    [
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("qwen3_moe+stacked", {"hidden_act": "gelu"}),
        ("glm4_moe", {"mlp_bias": True}),
        ("deepseek_v3", {"mlp_bias": True}),
        ("qwen3_moe", {"fuse_swiglu": True, "hidden_act": "relu"}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
    ],
)
def test_options_of_the_stock_experts(kind, options):
    assert_same_step(tiny_model(kind, **options), patched_model(kind, **options))


@pytest.mark.parametrize("kind", ["qwen2_moe", "qwen3_moe"])
def test_the_auxiliary_loss_of_the_returned_logits_is_kept(kind):
    """The models drop their blocks' logits, so hooks collect them."""

    def gradients(model):
        logits = []
        for block in blocks_of(model).values():
            block.register_forward_post_hook(lambda _, __, result: logits.append(result[1]))
        loss = loss_of(model)
        auxiliary = modeling(kind).load_balancing_loss_func(tuple(logits), EXPERTS, CHOICES)
        assert auxiliary.item() > 1
        (loss + auxiliary).backward()
        return gradients_of(model)

    expected = in_our_layout(gradients(tiny_model(kind)))
    assert largest_difference(gradients(patched_model(kind)), expected) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("kind", RUN_STOCK)
def test_recompute(kind):
    patched, calls = patched_model(kind, **FULL_RECOMPUTE), []
    last_block(patched).experts.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(tiny_model(kind), patched)
    assert len(calls) == 2


@pytest.mark.parametrize("kind", [kind for kind in RUN_STOCK if kind != "gpt_oss"])
def test_eval_mode_is_kept_and_gives_the_same_logits(kind):
    stock, patched = models = tiny_model(kind), tiny_model(kind)
    for model in models:
        model.eval()
    patch(patched)
    assert not any(layer.training for layer in patched.sublayers())
    with paddle.no_grad():
        logits = [model(batch(0)["input_ids"], return_dict=True).logits for model in models]
    assert_rows_close(logits[1].numpy(), logits[0].numpy())
    patched.train()
    assert last_block(patched).experts.training


def test_gpt_oss_in_eval_mode_computes_what_the_stock_block_does_in_training(random):
    stock, patched = last_block(tiny_model("gpt_oss")), last_block(patched_model("gpt_oss"))
    x = to_tensor(normal(random, "float32", 2, 5, HIDDEN))
    expected = stock(x)[0].numpy()
    patched.eval()
    assert_rows_close(patched(x)[0].numpy(), expected)


def test_generation():
    models = tiny_model("qwen3_moe"), patched_model("qwen3_moe")
    tokens = []
    for model in models:
        model.eval()
        ids = model.generate(batch(0)["input_ids"], max_new_tokens=6, use_cache=True)[0]
        tokens.append(ids.tolist())
    assert tokens[0] == tokens[1] and len(tokens[0][0]) == 6


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss", "glm4_moe+stacked"])
@pytest.mark.parametrize("frozen", ["experts.", "down_proj"])
def test_frozen_experts_stay_frozen(kind, frozen):
    stock, patched = tiny_model(kind), tiny_model(kind)
    for model in (stock, patched):
        for name, parameter in model.named_parameters():
            parameter.stop_gradient |= frozen in name
    patch(patched)
    flags = [{k: v.stop_gradient for k, v in m.state_dict().items()} for m in (stock, patched)]
    assert flags[0] == flags[1]
    loss_of(patched).backward()
    experts = last_block(patched).experts
    assert experts.w_out.stop_gradient and experts.w_out.grad is None
    assert (experts.w_in.grad is None) == (frozen == "experts.")


def test_a_parameters_own_learning_rate_and_clipping_are_kept():
    model = tiny_model("qwen3_moe")
    for parameter in last_block(model).experts.parameters():
        parameter.optimize_attr["learning_rate"], parameter.need_clip = 0.25, False
    patch(model)
    w_in = last_block(model).experts.w_in
    assert (w_in.optimize_attr["learning_rate"], w_in.need_clip) == (0.25, False)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "ernie4_5_moe", "glm4_moe+stacked"])
def test_a_deep_copy_uses_its_own_weights(kind):
    model = patched_model(kind)
    loss, held = loss_of(model).item(), model.state_dict()
    twin = copy.deepcopy(model)
    for block in blocks_of(model).values():
        block.experts.w_out.set_value(np.zeros(block.experts.w_out.shape, np.float32))
    assert loss_of(twin).item() == loss != loss_of(model).item()
    assert twin.state_dict().keys() == held.keys()
    assert_same_state(snapshot(twin), snapshot(tiny_model(kind)))


def test_patched_experts_can_be_pickled():
    experts = last_block(patched_model("deepseek_v3")).experts
    held = experts.state_dict()
    restored = pickle.loads(pickle.dumps(experts))
    assert_same_state(snapshot(restored), {key: each.numpy() for key, each in held.items()})


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_under_o1_the_experts_return_the_dtype_of_x(kind, random, monkeypatch):
    block = last_block(patched_model(kind))
    x = to_tensor(normal(random, "float32", 2, 5, HIDDEN))
    exact = block(x)[0]
    # On a CPU, auto_cast switches itself off.
    monkeypatch.setattr("paddle_moe.layers._amp.amp_dtype", lambda: "bfloat16")
    rounded = block(x)[0]
    assert rounded.dtype == paddle.float32 and not np.array_equal(rounded.numpy(), exact.numpy())
    assert_rows_close(rounded.numpy(), exact.numpy(), "bfloat16")


@pytest.mark.parametrize("kind", KINDS[:6])
def test_experts_can_be_quantised_for_inference(kind):
    model = patched_model(kind)
    exact = loss_of(model).item()
    for block in blocks_of(model).values():
        block.experts = block.experts.quantize("int8")
    with paddle.no_grad():
        assert 0 < abs(loss_of(model).item() - exact) < 0.02
    assert any(key.endswith("experts.w_in.values") for key in model.state_dict())


@pytest.mark.parametrize("kind", ["glm4_moe", "ernie4_5_moe"])
def test_to_static(kind, random):
    """The Qwen and DeepSeek blocks call `view`, which Paddle cannot trace."""
    block = last_block(patched_model(kind))
    x = to_tensor(normal(random, "float32", 2, 5, HIDDEN))
    expected = to_numpy(block(x)[0])
    assert_rows_close(to_numpy(paddle.jit.to_static(block)(x)[0]), expected)
    if kind == "ernie4_5_moe":
        assert block.moe_statics.expert_usage.sum().item() == 2 * 10 * CHOICES
