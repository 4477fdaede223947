"""`LoRAModel` on a patched model, made before or after patching, against the stock one."""

import copy
import pickle
import types

import numpy as np
import paddle
import pytest
from paddleformers.peft import LoRAModel
from support import assert_rows_close, assert_same_state, normal, run_python
from tiny_models import (
    EXPERTS,
    HIDDEN,
    KINDS,
    ORDERS,
    blocks_of,
    largest_difference,
    last_block,
    lora_model,
    loss_of,
    patched_model,
    snapshot,
    tiny_model,
    with_lora,
)

from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.integrations.paddleformers import _ernie, patch

TOLERANCE = 1e-4
each_order = pytest.mark.parametrize("order", ORDERS)
# One adapter for gate and up, one for each, and stacked ones.
each_layout = pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "glm4_moe+stacked"])


def adapters_of(model):
    return {key: to_numpy(each).copy() for key, each in model.get_trainable_state_dict().items()}


def train(model, steps):
    """The loss of each step."""
    optimizer, losses = paddle.optimizer.SGD(0.2, parameters=model.parameters()), []
    for step in range(steps):
        losses.append(loss_of(model, step % 4))
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    return np.array([loss.item() for loss in losses])


def trained(model):
    train(model, 2)
    return model


def runnable(model):
    """Stock ERNIE has no CPU kernels to route with, so our routing feeds its own experts."""

    def each_expert(experts, x, expert_ids, weights):
        shares = [
            (weights * (expert_ids == e).astype(x.dtype)).sum(-1) for e in range(len(experts))
        ]
        return sum(share[:, None] * mlp(x) for share, mlp in zip(shares, experts, strict=True))

    for block in blocks_of(model).values():
        if type(block).__name__.startswith("Ernie"):
            block.forward = types.MethodType(_ernie.forward, block)
            block.experts.forward = types.MethodType(each_expert, block.experts)
    return model


def assert_follows(stock, patched_models, steps):
    start = adapters_of(stock)
    losses, end = train(stock, steps), adapters_of(stock)
    for model in patched_models:
        assert list(model.state_dict()) == list(stock.state_dict())
        assert_same_state(adapters_of(model), start)
        loss = np.abs(train(model, steps) - losses).max()
        adapters = largest_difference(adapters_of(model), end)
        print(f"\nlosses differ by {loss:.1e}, adapters by {adapters:.1e}")
        assert loss < TOLERANCE and adapters < TOLERANCE
    return losses


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gpt_oss"])
def test_it_follows_stock_lora_for_20_steps_and_the_stock_model_loads_it(kind, tmp_path):
    stock = runnable(lora_model(kind, "stock"))
    models = {order: lora_model(kind, order) for order in ORDERS}
    losses = assert_follows(stock, models.values(), 20)
    assert losses[16] < losses[0] - 0.3
    for order, model in models.items():
        moved = [each.any() for key, each in adapters_of(model).items() if ".experts." in key]
        assert np.mean(moved) > 0.9  # An expert may have had no token.
        model.save_pretrained(str(tmp_path / order))
        loaded = runnable(LoRAModel.from_pretrained(tiny_model(kind), str(tmp_path / order)))
        assert_same_state(adapters_of(loaded), adapters_of(model))
        assert abs(loss_of(loaded).item() - loss_of(model).item()) < TOLERANCE


@each_layout
@pytest.mark.parametrize("format", ["flex_checkpoint", ""])
def test_a_patched_model_loads_stock_adapters_and_saves_them_again(kind, format, tmp_path):
    stock = trained(lora_model(kind, "stock"))
    stock.save_pretrained(str(tmp_path / "stock"), save_checkpoint_format=format)
    patched = LoRAModel.from_pretrained(patched_model(kind), str(tmp_path / "stock"))
    assert abs(loss_of(patched).item() - loss_of(stock).item()) < TOLERANCE
    patched.save_pretrained(str(tmp_path / "patched"), save_checkpoint_format=format)
    loaded = LoRAModel.from_pretrained(tiny_model(kind), str(tmp_path / "patched"))
    assert_same_state(snapshot(loaded), snapshot(stock))


BIASES = {"model_options": {"mlp_bias": True}}
RECOMPUTE = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
OPTIONS = {
    "rslora": ("qwen3_moe", {"rslora": True}),
    "lora_plus": ("deepseek_v3", {"lora_plus_scale": 3.0}),
    "stacked dropout, which stock ignores": (
        "qwen3_moe+stacked",
        {"targets": [".*mlp.experts"], "lora_dropout": 0.5},
    ),
    "down alone": ("qwen3_moe", {"targets": ".*down_proj"}),
    "up alone": ("deepseek_v3", {"targets": [".*up_proj"]}),
    "one block": ("qwen3_moe", {"targets": [".*layers.1.*up_gate_proj"]}),
    "attention alone": ("gpt_oss", {"targets": [".*o_proj", ".*down_proj.*"]}),
    "all biases": ("gpt_oss", {"targets": [".*o_proj"], "trainable_bias": "all"}),
    "adapted biases": (
        "glm4_moe",
        {"targets": [".*down_proj"], "trainable_bias": "lora", **BIASES},
    ),
    "trainable_modules": ("qwen3_moe", {"trainable_modules": [".*down_proj.weight"]}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    kind, options = OPTIONS[name]
    stock, *patched = (lora_model(kind, order, **options) for order in ("stock", *ORDERS))
    assert_follows(stock, patched, 3)


def test_recompute():
    """The embedding is frozen, and Paddle recomputes only what has an input with a gradient."""
    options = {"model_options": RECOMPUTE, "trainable_modules": [".*embed_tokens.weight"]}
    stock, patched = (lora_model("qwen3_moe", each, **options) for each in ("stock", ORDERS[0]))
    assert_follows(stock, [patched], 3)


@each_layout
def test_disabling_merging_and_restoring(kind):
    stock, patched = models = [trained(lora_model(kind, each)) for each in ("stock", ORDERS[0])]
    adapted, plain = loss_of(stock).item(), loss_of(tiny_model(kind)).item()
    assert abs(adapted - plain) > 0.01
    steps = ("disable_lora", plain), ("enable_lora", adapted), ("merge", adapted)
    steps += ("merge", adapted), ("unmerge", adapted), ("merge", adapted)
    for method, expected in steps:
        for model in models:
            getattr(model, method)()
        assert abs(loss_of(patched).item() - expected) < TOLERANCE, method
        assert largest_difference(snapshot(patched), snapshot(stock)) < TOLERANCE, method
    stock, patched = (model.restore_original_model() for model in models)
    assert abs(loss_of(patched).item() - adapted) < TOLERANCE
    kept = [[key for key in model.state_dict() if "lora" in key] for model in (stock, patched)]
    assert kept[0] == kept[1]


@each_layout
def test_the_merged_state_dict_is_the_stock_one(kind):
    models = [trained(lora_model(kind, order)) for order in ("stock", ORDERS[0])]
    stock, patched = (
        {key: each.numpy() for key, each in model.get_merge_state_dict(offload=False).items()}
        for model in models
    )
    assert largest_difference(patched, stock) < TOLERANCE


@pytest.mark.parametrize("method", ["merge", "disable_lora"])
def test_patching_keeps_merged_and_disabled_adapters_so(method):
    model = trained(lora_model("qwen3_moe", "stock"))
    getattr(model, method)()
    expected = loss_of(model).item()
    patch(model.model)
    assert abs(loss_of(model).item() - expected) < TOLERANCE


def test_quantised_experts_train_adapters_that_the_stock_model_loads(tmp_path):
    model = patched_model("deepseek_v3")
    for block in blocks_of(model).values():
        block.experts = block.experts.quantize("int8")
    model = with_lora(model)
    model.train()
    losses = train(model, 5)
    assert losses[4] < losses[0] - 0.05
    model.save_pretrained(str(tmp_path))
    loaded = LoRAModel.from_pretrained(tiny_model("deepseek_v3"), str(tmp_path))
    assert_same_state(adapters_of(loaded), adapters_of(model))
    assert abs(loss_of(loaded).item() - loss_of(model).item()) < 0.02
    with pytest.raises(ValueError, match="quantised"):
        last_block(model).experts.merge()


@pytest.mark.parametrize(
    "kind, adapters",  # DeepSeek's adapters are joined, which has no bfloat16 gradient on a CPU.
    [("qwen3_moe", "bfloat16"), ("glm4_moe+stacked", "bfloat16"), ("deepseek_v3", "float32")],
)
def test_bfloat16_experts(kind, adapters, random, monkeypatch):
    """Adapters of another dtype need AMP, as the stock ones do."""
    exact = trained(lora_model(kind, "patch_first"))
    half = with_lora(patched_model(kind, dtype="bfloat16"), dtype=adapters)
    half.set_state_dict(
        {k: v.astype(adapters) for k, v in exact.get_trainable_state_dict().items()}
    )
    ids = to_tensor(random.integers(0, EXPERTS, (9, 1)))
    x, weights = to_tensor(normal(random, "float32", 9, HIDDEN)), paddle.ones([9, 1])
    expected = last_block(exact).experts(x, ids, weights).numpy()
    if adapters == "float32":  # On a CPU, auto_cast switches itself off.
        monkeypatch.setattr("paddle_moe.layers._amp.amp_dtype", lambda: "bfloat16")
    experts = last_block(half).experts
    y = experts(x.astype("bfloat16"), ids, weights).astype("float32")
    assert_rows_close(y.numpy(), expected, "bfloat16")
    y.sum().backward()
    gradients = [each.grad for each in experts.parameters() if not each.stop_gradient]
    assert len(gradients) >= 4 and all(to_numpy(each).any() for each in gradients)
    experts.merge()
    merged = experts(x.astype("bfloat16"), ids, weights).astype("float32")
    assert_rows_close(merged.numpy(), expected, "bfloat16")


def test_adapters_that_paddleformers_would_not_know_of_are_refused():
    with pytest.raises(TypeError, match="through PaddleFormers' LoRAModel"):
        last_block(patched_model("qwen3_moe")).experts.add_lora()


def test_a_deep_copy_has_its_own_adapters():
    model = trained(lora_model("deepseek_v3", "patch_first")).model
    twin, loss = copy.deepcopy(model), loss_of(model).item()
    train(model, 1)
    assert loss_of(twin).item() == loss != loss_of(model).item()


def test_unpickled_experts_are_known_to_lora_in_a_new_process(tmp_path):
    (tmp_path / "experts").write_bytes(pickle.dumps(last_block(patched_model("qwen3_moe")).experts))
    code = """
import pickle, sys, paddle
from paddleformers.peft import LoRAConfig, LoRAModel
model = paddle.nn.Layer()
model.experts = pickle.load(open(sys.argv[1], "rb"))
model.config = LoRAConfig()
print(len(LoRAModel(model, LoRAConfig(target_modules=".*_proj")).get_trainable_state_dict()))
"""
    result = run_python("-c", code, tmp_path / "experts")
    assert result.stdout.split()[-1:] == ["32"], result.stderr


@each_order
@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("qwen3_moe", {"lora_dropout": 0.1}, "lora_dropout is not 0"),
        ("qwen3_moe+stacked", {"loraga": True}, "loraga is set"),
        ("qwen3_moe", {"targets": [r".*experts\.[01]\.down_proj"]}, "down_proj in only 2 of 8"),
        ("gpt_oss", {"targets": [".*mlp.experts"]}, "LoRAMoeExperts cannot run gpt-oss"),
    ],
)
def test_what_we_cannot_honour_is_refused_and_changes_nothing(kind, options, message, order):
    first, second = (lambda model: with_lora(model, **options)), patch
    if order == "patch_first":
        first, second = second, first
    model = tiny_model(kind)
    wrapped = first(model)
    layers = model.sublayers()
    with pytest.raises(ValueError, match=message):
        second(wrapped if order == "lora_first" else model)
    assert model.sublayers() == layers


def test_dropout_on_other_layers_is_left_to_paddleformers():
    model = lora_model("qwen3_moe", "patch_first", [".*o_proj"], lora_dropout=0.5)
    assert loss_of(trained(model)).item() != loss_of(model).item()


def test_a_part_of_a_stack_cannot_be_trainable():
    with pytest.raises(ValueError, match="only a part of model.layers.0.mlp.experts.w_out"):
        lora_model("qwen3_moe", "patch_first", trainable_modules=[r".*\.3\.down_proj.weight"])


def test_a_second_lora_model_replaces_all_of_a_blocks_adapters_or_none():
    model = trained(lora_model("qwen3_moe", "patch_first")).model
    with pytest.raises(ValueError, match="up_gate_proj has an earlier adapter"):
        with_lora(model, [".*down_proj"])
    assert_same_state(
        snapshot(with_lora(model, r=2)), snapshot(lora_model("qwen3_moe", "stock", r=2))
    )
