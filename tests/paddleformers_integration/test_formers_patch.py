"""What `patch` returns, and what it refuses without changing anything."""

from importlib.util import find_spec

import paddle
import pytest
from paddleformers.quantization.quantization_linear import QuantizationLinear
from support import run_python
from tiny_models import (
    KINDS,
    assert_refused,
    blocks_of,
    last_block,
    loss_of,
    modeling,
    structure,
    tiny_config,
    tiny_model,
)

from paddle_moe import Experts
from paddle_moe.integrations.paddleformers import patch


def unbuilt(kind):
    """An instance of a class whose constructor needs a GPU or several ranks."""
    layer = kind.__new__(kind)
    paddle.nn.Layer.__init__(layer)
    return layer


@pytest.mark.parametrize("kind", KINDS)
def test_it_replaces_the_experts_and_nothing_else(kind):
    model = tiny_model(kind)
    blocks, config = blocks_of(model), model.config.to_dict()
    others = {name: each for name, each in model.named_sublayers() if ".experts" not in name}
    assert patch(model) == list(blocks) and len(blocks) == 2
    assert all(isinstance(block.experts, Experts) for block in blocks.values())
    assert others.items() <= dict(model.named_sublayers()).items()
    assert all(layer.training for layer in model.sublayers())
    assert model.config.to_dict() == config


@pytest.mark.parametrize("kind", ["qwen3_moe", "ernie4_5_moe"])
def test_patching_again_replaces_only_what_is_left(kind):
    model = tiny_model(kind)
    first, _ = blocks_of(model)
    patch(last_block(model))
    assert patch(model) == [first]
    before = structure(model)
    assert patch(model) == [] and structure(model) == before


def test_importing_does_not_import_paddleformers():
    code = (
        "import sys, paddle_moe.integrations.paddleformers; print('paddleformers' in sys.modules)"
    )
    result = run_python("-c", code)
    assert result.stdout.split() == ["False"], result.stderr


WITHOUT_PADDLEFLEET = """
import importlib.util
from paddle_moe.integrations.paddleformers import patch
assert not importlib.util.find_spec("paddlefleet_ops")
from paddleformers import transformers as formers

for name in ("Qwen2MoeForCausalLMDeprecated", "DeepseekV3ForCausalLM", "Glm4MoeForCausalLM"):
    getattr(formers, name)
sizes = dict(vocab_size=8, hidden_size=32, moe_intermediate_size=4, num_hidden_layers=1)
config = formers.Qwen3MoeConfig(num_experts=8, **sizes)
print(*patch(formers.Qwen3MoeForCausalLMDeprecated(config)))
formers.Qwen3MoeForCausalLM(config)
"""


@pytest.mark.skipif(find_spec("paddlefleet") is not None, reason="PaddleFleet is installed")
def test_a_new_process_needs_no_paddlefleet_until_it_builds_on_it():
    result = run_python("-c", WITHOUT_PADDLEFLEET)
    assert result.stdout.split()[-1:] == ["model.layers.0.mlp"], result.stderr
    assert "ImportError: this model is built on PaddleFleet, which is not" in result.stderr


def test_fuse_main_grad_reaches_blocks_that_were_patched_already():
    model = tiny_model("qwen3_moe")
    patch(last_block(model))
    assert not last_block(model).experts.fuse_main_grad
    with pytest.raises(TypeError, match="fuse_main_grad"):
        patch(model, fuse_main_grad="yes")
    assert len(patch(model, fuse_main_grad=True)) == 1
    assert all(block.experts.fuse_main_grad for block in blocks_of(model).values())


@pytest.mark.parametrize("model", [None, "Qwen/Qwen3-30B-A3B", paddle.nn.Linear])
def test_a_non_layer_is_refused(model):
    with pytest.raises(TypeError, match="model must be a paddle.nn.Layer"):
        patch(model)


def test_finding_nothing_raises():
    assert_refused(tiny_model("qwen3_moe", mlp_only_layers=[0, 1]), "found no MoE block in Qwen3")
    namesake = type("Qwen3MoeSparseMoeBlock", (paddle.nn.Layer,), {})
    assert_refused(paddle.nn.Sequential(namesake()), "found no MoE block")


def test_a_paddlefleet_model_is_refused():
    base = type("GPTModel", (paddle.nn.Layer,), {"__module__": "paddlefleet.models.gpt"})
    assert_refused(type("Model", (base,), {})(), "built on PaddleFleet")


@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("qwen3_moe", {"hidden_act": "relu"}, "activation must be silu or gelu.*ReLU"),
        ("glm4_moe+stacked", {"hidden_act": "gelu_tanh"}, "activation must be silu or gelu"),
        ("ernie4_5_moe", {"moe_dropout_prob": 0.1}, "moe_dropout_prob"),
        ("ernie4_5_moe", {"moe_group_experts": True}, "moe_group_experts is not supported"),
    ],
)
def test_unsupported_options_are_refused(kind, options, message):
    assert_refused(tiny_model(kind, **options), message)


def first_down(block):
    return block.experts[0].down_proj


SPOILERS = {
    "differ in stop_gradient": lambda b: setattr(first_down(b).weight, "stop_gradient", True),
    "differ in dtype": lambda b: b.experts[1].to(dtype="bfloat16"),
    "differ in activation": lambda b: setattr(b.experts[1], "act_fn", paddle.nn.GELU()),
    "differ in shape": lambda b: setattr(b.experts[1], "down_proj", paddle.nn.Linear(3, 5)),
    "must be float32, float16 or bfloat16": lambda b: b.experts.to(dtype="float64"),
    "has a forward hook": lambda b: first_down(b).register_forward_pre_hook(lambda *_: None),
    "forward is not PaddleFormers' own": lambda b: setattr(b, "forward", lambda x: x),
    "does not run PaddleFormers' own MLP": lambda b: setattr(b.experts[2], "forward", abs),
    "no place for experts.0.scale": lambda b: b.experts[0].register_buffer("scale", paddle.ones(1)),
    "expert or tensor parallel": lambda b: setattr(first_down(b).weight, "no_sync", True),
    "is a QuantizationLinear": lambda b: setattr(
        b.experts[0], "down_proj", unbuilt(QuantizationLinear)
    ),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_one_bad_block_leaves_all_unpatched(message):
    model = tiny_model("qwen3_moe")
    SPOILERS[message](last_block(model))
    assert_refused(model, f"cannot patch model.layers.1.mlp: .*{message}")


def test_an_impossible_gpt_oss_activation_is_refused():
    model = tiny_model("gpt_oss")
    last_block(model).experts.limit = -1.0
    assert_refused(model, "limit must be positive")


def test_a_missing_expert_is_refused():
    model = tiny_model("qwen3_moe")
    last_block(model).experts[7] = None
    assert_refused(model, r"must hold experts \[0, .*7\], but has \[0, .*6\]")


def test_tensor_and_sequence_parallel_blocks_are_refused():
    model = tiny_model("deepseek_v3")
    last_block(model).config.tensor_model_parallel_size = 2
    assert_refused(model, "tensor or sequence parallel")
    model = tiny_model("gpt_oss")
    last_block(model).sequence_parallel = True
    assert_refused(model, "tensor or sequence parallel")


def test_a_model_without_weights_is_refused():
    with paddle.LazyGuard():
        block = modeling("qwen3_moe").Qwen3MoeSparseMoeBlock(tiny_config("qwen3_moe"))
    assert_refused(block, "holds no data")


def test_tied_experts_are_refused_but_a_shared_block_is_not():
    model = tiny_model("qwen3_moe")
    layers = model.model.layers
    layers[1].mlp.experts[4] = layers[0].mlp.experts[4]
    assert_refused(model, r"experts.4.up_gate_proj.weight is shared")
    layers[1].mlp = layers[0].mlp
    loss = loss_of(model).item()
    assert patch(model) == ["model.layers.0.mlp"]
    assert loss_of(model).item() == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("grouped", [False, True])
def test_an_optimiser_made_too_early_is_refused(grouped):
    model = tiny_model("qwen3_moe")
    parameters = [{"params": model.parameters()}] if grouped else model.parameters()
    optimizer = paddle.optimizer.AdamW(parameters=parameters)
    assert_refused(model, "patch the model before making the optimiser")
    del optimizer
    assert len(patch(model)) == 2


def test_a_wrapped_model_is_refused():
    wrapper = unbuilt(paddle.DataParallel)
    wrapper._layers = tiny_model("qwen3_moe")
    assert_refused(wrapper, "before wrapping it in DataParallel")
