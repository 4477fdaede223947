"""Every family against transformers' own block, on checkpoints that transformers writes."""

import json

import numpy as np
import pytest
from support.checkpoints import INDEX, worst_row_error

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_numpy, to_tensor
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
OPTIONS = {
    "granitemoe": {"num_local_experts": 12},
    "mixtral": {"num_local_experts": 12},
    "qwen3_moe": QWEN,
    "olmoe": {"num_experts": 12},
    "qwen2_moe": QWEN_SHARED,
    "qwen3_next": QWEN_SHARED | {"layer_types": ["full_attention"] * 2},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 8, "kv_lora_rank": 8},
    "glm4_moe": DEEPSEEK,
    "ernie4_5_moe": {"moe_num_experts": 12, "moe_intermediate_size": 12, "moe_k": 3},
    "gpt_oss": {"num_local_experts": 12},
}


def moe_block(layer):
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def new_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **COMMON | OPTIONS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for layer in model.model.layers:
        for name, tensor in moe_block(layer).state_dict().items():
            # Unit-scale experts pass gpt-oss's clamps; unit-scale logits let every choice count.
            if "e_score_correction_bias" in name:
                tensor.normal_(std=0.2)
            elif name.endswith(("gate.weight", "router.weight")):
                tensor.normal_(std=HIDDEN**-0.5)
            else:
                tensor.normal_()
    return model


def error_against(model, folder, index=1):
    x = np.random.default_rng(1).standard_normal((2, 37, HIDDEN), np.float32)
    with torch.no_grad():
        expected = moe_block(model.model.layers[index])(torch.from_numpy(x))
    expected = expected[0] if isinstance(expected, tuple) else expected
    actual = MoELayer.from_pretrained(folder, index)(to_tensor(x))
    return worst_row_error(to_numpy(actual), expected.numpy())


def test_every_family_is_compared():
    assert set(OPTIONS) == set(_FAMILIES)


@pytest.mark.parametrize("form", ["single", "sharded", "in-memory names", "no head"])
@pytest.mark.parametrize("family", OPTIONS)
def test_output_equals_transformers(family, form, tmp_path):
    model = new_model(family)
    (model.model if form == "no head" else model).save_pretrained(
        tmp_path,
        max_shard_size="20KB" if form == "sharded" else "1GB",
        save_original_format=form != "in-memory names",
    )
    assert (tmp_path / INDEX).exists() == (form == "sharded")
    assert error_against(model, tmp_path) < 1e-4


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
        # Square matrices, whose shapes say nothing of their orientation.
        ("granitemoe", {"intermediate_size": HIDDEN // 2, "num_local_experts": HIDDEN}),
        ("mixtral", {"intermediate_size": HIDDEN}),
        ("gpt_oss", {"intermediate_size": HIDDEN}),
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
    ],
    ids=str,
)
def test_the_same_layers_are_dense(family, changes, tmp_path):
    model = new_model(family, num_hidden_layers=6, **changes)
    model.save_pretrained(tmp_path)
    for index, layer in enumerate(model.model.layers):
        if hasattr(moe_block(layer), "experts"):
            assert error_against(model, tmp_path, index) < 1e-4
        else:
            with pytest.raises(ValueError, match=f"layer {index} is dense"):
                MoELayer.from_pretrained(tmp_path, index)


@pytest.mark.parametrize("family", OPTIONS)
def test_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    for key, value in _FAMILIES[family].defaults.items():
        if key == "num_experts" and not hasattr(config, key):
            key = "num_local_experts"
        if (key, value) == ("moe_layer_end_index", -1):
            value = config.num_hidden_layers - 1
        assert getattr(config, key) == value, key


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
