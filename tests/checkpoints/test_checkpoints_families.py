"""Every family against transformers' own block, on checkpoints that transformers writes."""

import json
import os

import numpy as np
import pytest
from support import call, gradients
from support.checkpoints import INDEX, worst_row_error

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.checkpoints import save_layers
from paddle_moe.checkpoints._families import _FAMILIES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HIDDEN = 32
COMMON = {
    "vocab_size": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": HIDDEN,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
}
QWEN = {"num_experts": 12, "moe_intermediate_size": 12}
QWEN_SHARED = QWEN | {"shared_expert_intermediate_size": 28}
DEEPSEEK = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 12,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
LOW_RANKS = {"q_lora_rank": 8, "kv_lora_rank": 8}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16}
OPTIONS = {
    "granitemoe": {"num_local_experts": 12},
    "mixtral": {"num_local_experts": 12},
    "qwen3_moe": QWEN,
    "olmoe": {"num_experts": 12},
    "qwen2_moe": QWEN_SHARED,
    "qwen3_next": QWEN_SHARED | {"layer_types": ["full_attention"] * 2},
    "deepseek_v3": DEEPSEEK | LOW_RANKS,
    "glm4_moe": DEEPSEEK,
    "ernie4_5_moe": {"moe_num_experts": 12, "moe_intermediate_size": 12, "moe_k": 3},
    "gpt_oss": {"num_local_experts": 12},
    "deepseek_v2": DEEPSEEK | LOW_RANKS | {"topk_method": "group_limited_greedy"},
    "deepseek_v32": DEEPSEEK | LOW_RANKS | INDEXER,
    "glm_moe_dsa": DEEPSEEK | LOW_RANKS | INDEXER,
    "glm4_moe_lite": DEEPSEEK | LOW_RANKS,
    "deepseek_v4": INDEXER
    | {"n_routed_experts": 12, "moe_intermediate_size": 12, "intermediate_size": 12}
    | {"swiglu_limit": 3.0, "mlp_layer_types": ["hash_moe", "moe"], "head_dim": 16}
    | {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 1, "num_key_value_heads": 1},
    "qwen3_5_moe_text": QWEN_SHARED | {"layer_types": ["full_attention"] * 2, "head_dim": 16},
    "minimax_m2": {"num_local_experts": 12},
    "hunyuan_v1_moe": {"num_experts": 12, "head_dim": 16},
    "granitemoehybrid": {"num_local_experts": 12, "shared_intermediate_size": 28}
    | {"layer_types": ["attention"] * 2, "mamba_n_heads": 2},
    "nemotron_h": DEEPSEEK
    | {"layers_block_type": ["mlp", "moe"], "moe_shared_expert_intermediate_size": 28},
    "llama4_text": {"num_local_experts": 12, "intermediate_size_mlp": 8},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": [], "patch_size": 2}
VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
}
# The options of the text, and those of the images.
MULTIMODAL = {
    "kimi_k25": (OPTIONS["deepseek_v3"], VISION),
    "qwen3_5_moe": (OPTIONS["qwen3_5_moe_text"], QWEN_VISION),
    "qwen3_vl_moe": (QWEN, QWEN_VISION),
    "llama4": (
        OPTIONS["llama4_text"],
        VISION | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
    ),
}
each_family = pytest.mark.parametrize("family", [*OPTIONS, *MULTIMODAL])
each_form = pytest.mark.parametrize("form", ["single", "sharded", "in-memory names", "no head"])


def decoder_layers(model):
    return next(m.layers for m in model.get_decoder().modules() if hasattr(m, "layers"))


def moe_modules(layer):
    """Their outputs add up to the block's."""
    names = "block_sparse_moe", "shared_mlp", "mlp", "feed_forward", "mixer"
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


def model_class(family):
    multimodal = family in MULTIMODAL
    return (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )


def new_model(family, seed=0, **changes):
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        options = {"text_config": COMMON | text | changes, "vision_config": dict(vision)}
    else:
        options = COMMON | OPTIONS[family] | changes
    config = transformers.AutoConfig.for_model(family, **options)
    model = model_class(family).from_config(config).eval()
    torch.manual_seed(seed)
    for module in (each for layer in decoder_layers(model) for each in moe_modules(layer)):
        for name, tensor in module.state_dict().items():
            # Unit-scale experts pass gpt-oss's clamps; unit-scale logits let every choice count.
            if "e_score_correction_bias" in name:
                tensor.normal_(std=0.2)
            elif name.endswith("tid2eid"):
                tensor.random_(12)
            elif name.endswith(("gate.weight", "router.weight", "wg.weight")):
                tensor.normal_(std=HIDDEN**-0.5)
            else:
                tensor.normal_()
    return model


def save(model, folder, form="single"):
    (model.base_model if form == "no head" else model).save_pretrained(
        folder,
        max_shard_size="20KB" if form == "sharded" else "1GB",
        save_original_format=form != "in-memory names",
    )
    assert (folder / INDEX).exists() == (form == "sharded")
    return folder


def error_against(model, folder, index=1, **options):
    """The worse of the output's and the input gradient's."""
    random = np.random.default_rng(1)
    x, dy = random.standard_normal((2, 2, 37, HIDDEN), np.float32)
    input_ids = random.integers(16, size=(2, 37))
    layer, theirs = (
        MoELayer.from_pretrained(folder, index, **options),
        torch.tensor(x, requires_grad=True),
    )
    is_hashed = hasattr(layer.router, "hash_table")
    more = [torch.from_numpy(input_ids)] * is_hashed
    outputs = [each(theirs, *more) for each in moe_modules(decoder_layers(model)[index])]
    expected = sum((y[0] if isinstance(y, tuple) else y).view(x.shape) for y in outputs)
    (expected_dx,) = torch.autograd.grad(expected, theirs, torch.from_numpy(dy))

    ids = to_tensor(to_numpy(layer.router.hash_table)[input_ids]) if is_hashed else None
    y, (dx,) = (
        call(layer, x, expert_ids=ids),
        gradients(lambda x: layer(x, expert_ids=ids), [x], dy),
    )
    return max(
        worst_row_error(y, expected.detach().numpy()), worst_row_error(dx, expected_dx.numpy())
    )


def test_every_family_is_compared():
    # The first has no class in transformers, and the second no model of its own.
    assert {*OPTIONS, *MULTIMODAL, "kimi_k2", "qwen3_vl_moe_text"} == set(_FAMILIES)


@each_form
@each_family
def test_output_and_gradient_equal_those_of_transformers(family, form, tmp_path):
    model = new_model(family)
    assert error_against(model, save(model, tmp_path, form)) < 1e-4


@pytest.mark.parametrize("form", ["sharded", "in-memory names"])
@each_family
def test_transformers_loads_what_we_save(family, form, tmp_path):
    old, trained = new_model(family), new_model(family, seed=1)
    source, other = save(old, tmp_path / "source", form), save(trained, tmp_path / "trained")
    copy = save_layers({1: MoELayer.from_pretrained(other, 1)}, source, tmp_path / "copy")
    assert sorted(os.listdir(copy)) == sorted(os.listdir(source))
    loaded, report = model_class(family).from_pretrained(copy, output_loading_info=True)
    assert not any(report.values())
    assert error_against(loaded, other) < 1e-4
    for ours, theirs in zip(
        *(moe_modules(decoder_layers(m)[1]) for m in (old, trained)), strict=True
    ):
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(
        loaded.state_dict(), old.state_dict(), rtol=0, atol=0, equal_nan=True
    )


@each_form
def test_a_hashed_layer_of_deepseek_v4(form, tmp_path):
    model = new_model("deepseek_v4")
    assert error_against(model, save(model, tmp_path, form), 0) < 1e-4


@pytest.mark.parametrize(
    ("family", "name"), [("deepseek_v3", "kimi_k2"), ("mixtral", "unheard_of")]
)
def test_a_type_that_transformers_lacks(family, name, tmp_path):
    model = new_model(family)
    path = save(model, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": name}))
    assert error_against(model, tmp_path, model_type=None if name in _FAMILIES else family) < 1e-4


@pytest.mark.parametrize("width", [HIDDEN, HIDDEN // 2])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe_text"])
def test_a_square_stack_that_may_lie_either_way_is_refused(family, width, tmp_path):
    save(new_model(family, moe_intermediate_size=width), tmp_path, "in-memory names")
    with pytest.raises(ValueError, match="is square, .* so its shape cannot tell"):
        MoELayer.from_pretrained(tmp_path, 1)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("olmoe", {"norm_topk_prob": True}),
        ("qwen2_moe", {"norm_topk_prob": True, "hidden_act": "gelu"}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
        ("mixtral", {"hidden_act": "swish"}),
        ("qwen2_moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("gpt_oss", {"hidden_act": "gelu"}),
        ("gpt_oss", {"swiglu_alpha": 0.8, "swiglu_limit": 2.5}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("hunyuan_v1_moe", {"num_experts_per_tok": [2, 4]}),
        ("llama4_text", {"num_experts_per_tok": 1}),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}),
        # Square matrices, whose shapes say nothing of their orientation.
        ("granitemoe", {"intermediate_size": HIDDEN // 2, "num_local_experts": HIDDEN}),
        ("mixtral", {"intermediate_size": HIDDEN}),
        ("gpt_oss", {"intermediate_size": HIDDEN}),
        ("llama4_text", {"intermediate_size": HIDDEN // 2}),
    ],
    ids=str,
)
def test_options_are_honoured(family, changes, tmp_path):
    model = new_model(family, **changes)
    model.save_pretrained(tmp_path)
    assert error_against(model, tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("glm4_moe", {"first_k_dense_replace": 4}),
        ("ernie4_5_moe", {"moe_layer_interval": 2, "moe_layer_start_index": 2}),
        ("ernie4_5_moe", {"moe_layer_end_index": 3}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"] * 3}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
        ("llama4_text", {"moe_layers": [0, 4]}),
        ("nemotron_h", {"layers_block_type": ["moe", "mlp", "full_attention"] * 2}),
    ],
    ids=str,
)
def test_the_same_layers_are_dense(family, changes, tmp_path):
    model = new_model(family, num_hidden_layers=6, **changes)
    model.save_pretrained(tmp_path)
    for index, layer in enumerate(model.model.layers):
        if hasattr(moe_modules(layer)[0], "experts"):
            assert error_against(model, tmp_path, index) < 1e-4
        else:
            with pytest.raises(ValueError, match=f"layer {index} is dense"):
                MoELayer.from_pretrained(tmp_path, index)


@pytest.mark.parametrize("family", [*OPTIONS, "qwen3_vl_moe_text"])
def test_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    # transformers keeps these two only as a list.
    kinds = getattr(config, "mlp_layer_types", None) or []
    counts = {
        "first_k_dense_replace": kinds.count("dense"),
        "num_hash_layers": kinds.count("hash_moe"),
    }
    for key, value in _FAMILIES[family].defaults.items():
        if key == "num_experts" and not hasattr(config, key):
            key = "num_local_experts"
        if (key, value) == ("moe_layer_end_index", -1):
            value = config.num_hidden_layers - 1
        assert getattr(config, key, counts.get(key)) == value, key


@pytest.mark.parametrize("family", OPTIONS)
def test_keys_at_their_default_may_be_absent(family, tmp_path):
    model = new_model(family)
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    kept = {k: v for k, v in json.loads(path.read_text()).items() if v != defaults.get(k)}
    path.write_text(json.dumps(kept | {"model_type": family}))
    assert "hidden_act" not in kept
    assert error_against(model, tmp_path) < 1e-4
