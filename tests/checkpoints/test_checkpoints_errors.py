"""A checkpoint that cannot be read is refused with its cause."""

import json

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import INDEX, deepseek_config, deepseek_tensors, write_checkpoint

from paddle_moe import MoELayer

BLOCK = "model.layers.1.mlp"
UP = f"{BLOCK}.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (0, ValueError, "layer 0 is dense; the MoE layers are: 1 to 2"),
        (3, ValueError, "layer_index must be from 0 to 2, got 3"),
        (-1, ValueError, "layer_index must be from 0 to 2, got -1"),
        ("1", TypeError, "layer_index must be an int, got str"),
        (1.0, TypeError, "layer_index must be an int, got float"),
        (True, TypeError, "layer_index must be an int, got bool"),
    ],
)
def test_bad_layer_index(index, error, message, tmp_path):
    with pytest.raises(error, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path), index)


def test_bad_arguments(tmp_path):
    write_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="dtype must be float32, float16 or bfloat16, got int8"):
        MoELayer.from_pretrained(tmp_path, 1, "int8")
    with pytest.raises(ValueError, match="revision is for Hub repositories"):
        MoELayer.from_pretrained(tmp_path, 1, revision="main")
    with pytest.raises(TypeError, match="must be a str or a Path, got NoneType"):
        MoELayer.from_pretrained(None, 1)
    with pytest.raises(ValueError, match="folder_or_hub_name is empty"):
        MoELayer.from_pretrained("", 1)
    with pytest.raises(NotADirectoryError, match="pass the checkpoint's folder"):
        MoELayer.from_pretrained(tmp_path / "model.safetensors", 1)


GPT_OSS = {"model_type": "gpt_oss"}
ERNIE = {"model_type": "ernie4_5_moe"}
QWEN = {"model_type": "qwen3_moe"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, 'one of deepseek_v2, .*, qwen3_vl_moe_text, got "llama"'),
        ({"model_type": ["mixtral"]}, "model_type must be one of"),
        (
            {"hidden_act": "relu"},
            'hidden_act must be one of gelu, gelu_pytorch_tanh, silu, swish, got "relu"',
        ),
        ({"hidden_size": "24"}, 'hidden_size must be an integer of at least 1, got "24"'),
        ({"n_routed_experts": None}, "n_routed_experts must be an integer .*, got null"),
        ({"num_local_experts": 4}, "num_local_experts = 4 and n_routed_experts = 8 .* disagree"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be an integer from 1 to 8, got 9"),
        ({"num_experts_per_tok": 5}, "top_k must be at most the 4 experts"),
        ({"n_group": 3}, "n_group must be a divisor"),
        ({"topk_group": 3}, "topk_group must be an integer from 1 to 2"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob must be true or false"),
        ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor must be a finite number"),
        ({"scoring_func": "softmax"}, 'scoring_func must be "sigmoid"'),
        ({"topk_method": "greedy"}, 'topk_method must be "noaux_tc"'),
        ({"first_k_dense_replace": 3}, "the MoE layers are: none"),
        ({"n_shared_experts": 0}, r"tensor \S+shared_experts\S+ that config.json has no use for"),
        ({"hidden_size": 10**9}, r"must have shape \[10, 1000000000\]"),
        (GPT_OSS | {"swiglu_limit": 0}, "swiglu_limit must be positive, got 0"),
        (GPT_OSS | {"swiglu_alpha": None}, "swiglu_alpha must be a finite number .* got null"),
        (ERNIE | {"use_bias": True}, "use_bias must be false"),
        (ERNIE | {"moe_norm_min": 0.5}, "moe_norm_min must be at most 1e-12"),
        (QWEN | {"mlp_only_layers": [1]}, "the MoE layers are: 0, 2"),
        (QWEN | {"mlp_only_layers": "1"}, "mlp_only_layers must be a list of integers"),
        *(
            ({"quantization_config": {"quant_method": method}}, f"quantised with {method} ")
            for method in ("fp8", "mxfp4", "gptq", "awq")
        ),
    ],
    ids=str,
)
def test_bad_config(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, deepseek_config(**changes)), 1)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (UP, None, f"has no tensor {UP}"),
        (f"{BLOCK}.gate.e_score_correction_bias", None, "has no tensor .*e_score_correction_bias"),
        (UP, np.ones((24, 10), "f4"), rf"{UP} must have shape \[10, 24\] .*, got \[24, 10\]"),
        (UP, np.ones((10, 24), "f2"), f"is float32 and {UP} is float16: pass dtype"),
        (UP, np.ones((10, 24), "i1"), f"{UP} is stored as I8"),
        (UP, np.ones((10, 24), ml_dtypes.float8_e4m3fn), f"{UP} is stored as F8_E4M3"),
        (f"{UP}_scale_inv", np.ones((1, 1), "f4"), "quantised with block FP8"),
        (f"{BLOCK}.experts.gate_up_proj_blocks", np.ones(4, "u1"), "quantised with MXFP4"),
        (f"{BLOCK}.experts.0.up_proj.qweight", np.ones(4, "i4"), "quantised with GPTQ or AWQ"),
        (f"{BLOCK}.experts.0.up_proj.bias", np.ones(10, "f4"), "up_proj.bias that .* no use for"),
    ],
)
def test_bad_tensor(name, array, message, sharded, tmp_path):
    tensors = {n: a for n, a in (deepseek_tensors() | {name: array}).items() if a is not None}
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, None, tensors, sharded), 1)


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_overflow_in_float16(stored, tmp_path):
    tensors = deepseek_tensors(stored)
    tensors[UP][2, 5] = 1e5
    with pytest.raises(ValueError, match=f"{UP} has values too large for float16"):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, None, tensors), 1, "float16")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated or corrupt"),
        (lambda data: data[:100], "is truncated or corrupt"),
        (lambda data: b"", "is truncated or corrupt"),
        (lambda data: b"\xff" * 8 + data[8:], "is truncated or corrupt"),
        (lambda data: data[:20] + b"\0" * 20 + data[40:], "is truncated or corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", "model-1b.safetensors"])
def test_damaged_safetensors(name, damage, message, tmp_path):
    path = write_checkpoint(tmp_path, sharded=name != "model.safetensors") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} {message}"):
        MoELayer.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": ', "config.json is not valid JSON: .*line 1"),
        ("config.json", b"", "config.json is not valid JSON"),
        ("config.json", b'{"a": "\xe9"}', "config.json is not valid JSON: 'utf-8'"),
        ("config.json", b"[]", "config.json must hold a JSON object, got list"),
        ("config.json", b"{}", "model_type must be one of .*, but it is missing"),
        (INDEX, b"{", f"{INDEX} is not valid JSON"),
        (INDEX, b"{}", "must have a weight_map"),
        (INDEX, b'{"weight_map": {"a": 1}}', "a must map to a file in the checkpoint, got 1"),
        (INDEX, b'{"weight_map": {"a": "../b"}}', "a must map to a file in the checkpoint"),
    ],
)
def test_malformed_json(name, content, message, tmp_path):
    (write_checkpoint(tmp_path, sharded=True) / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(tmp_path, 1)


def test_index_names_the_wrong_shard(tmp_path):
    path = write_checkpoint(tmp_path, sharded=True) / INDEX
    index = json.loads(path.read_text())
    index["weight_map"][UP] = "model-2a.safetensors"
    path.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"model-2a.safetensors has no tensor {UP}, although"):
        MoELayer.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "has no config.json"),
        (INDEX, f"has no {INDEX}. Its shards cannot be read without their index"),
        ("model-1b.safetensors", "has no model-1b.safetensors, the shard that holds .*down_proj"),
    ],
)
def test_missing_file(name, message, tmp_path):
    (write_checkpoint(tmp_path, sharded=True) / name).unlink()
    with pytest.raises(FileNotFoundError, match=message):
        MoELayer.from_pretrained(tmp_path, 1)


def test_only_bin_weights(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only .bin weights"):
        MoELayer.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("num_hidden_layers", 10**9, "num_hidden_layers must be an integer from 1 to 10000"),
        ("num_hidden_layers", 10**400, "num_hidden_layers must be an integer from 1 to 10000"),
        ("n_shared_experts", 10**400, "n_shared_experts must be an integer from 0 to"),
        ("routed_scaling_factor", 10**400, "routed_scaling_factor must be a finite number"),
        ("routed_scaling_factor", 1e39, "routed_scaling_factor must be a finite number"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_huge_number_in_the_config(tmp_path, key, value, message):
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, deepseek_config(**{key: value})), 1)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("depth", [500, 100_000])
def test_deeply_nested_json(tmp_path, name, depth):
    path = write_checkpoint(tmp_path, sharded=True) / name
    path.write_text(f'{{"notes": {"[" * depth}{"]" * depth}, {path.read_text()[1:]}')
    with pytest.raises(ValueError, match=f"{name} is (not valid JSON|nested more than 100 levels)"):
        MoELayer.from_pretrained(tmp_path, 1)
