"""Small checkpoints written with NumPy alone."""

import json

import numpy as np
from safetensors.numpy import save_file

from paddle_moe._dtypes import FLOATS

HIDDEN, INNER, EXPERTS, TOP_K = 24, 10, 8, 2
INDEX = "model.safetensors.index.json"


def deepseek_config(**changes):
    """Layer 0 is dense; 1 and 2 are MoE."""
    return {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INNER,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": TOP_K,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
        **changes,
    }


def deepseek_tensors(dtype="float32", router_dtype=None, hidden=HIDDEN, inner=INNER):
    random = np.random.default_rng(0)

    def normal(shape, dtype):
        return (random.standard_normal(shape, np.float32) / shape[-1] ** 0.5).astype(FLOATS[dtype])

    tensors = {}
    for layer in (1, 2):
        block = f"model.layers.{layer}.mlp"
        tensors[f"{block}.gate.weight"] = normal((EXPERTS, hidden), router_dtype or dtype)
        tensors[f"{block}.gate.e_score_correction_bias"] = normal((EXPERTS,), router_dtype or dtype)
        for expert in ["shared_experts", *(f"experts.{e}" for e in range(EXPERTS))]:
            tensors[f"{block}.{expert}.gate_proj.weight"] = normal((inner, hidden), dtype)
            tensors[f"{block}.{expert}.up_proj.weight"] = normal((inner, hidden), dtype)
            tensors[f"{block}.{expert}.down_proj.weight"] = normal((hidden, inner), dtype)
    return tensors


def deepseek_state(tensors, layer):
    """The state dict that MoELayer should have, in the stored dtypes."""

    def stored(name):
        return tensors[f"model.layers.{layer}.mlp.{name}"]

    def w_in(expert):
        return np.hstack([stored(f"{expert}.{half}_proj.weight").T for half in ("gate", "up")])

    def w_out(expert):
        return stored(f"{expert}.down_proj.weight").T

    return {
        "router.weight": stored("gate.weight"),
        "router.selection_bias": stored("gate.e_score_correction_bias"),
        "experts.w_in": np.stack([w_in(f"experts.{e}") for e in range(EXPERTS)]),
        "experts.w_out": np.stack([w_out(f"experts.{e}") for e in range(EXPERTS)]),
        "shared_expert.w_in": w_in("shared_experts"),
        "shared_expert.w_out": w_out("shared_experts"),
    }


def shard_of(name):
    """Each layer lies in two shards."""
    return f"model-{name.split('.')[2]}{'b' if 'down_proj' in name else 'a'}.safetensors"


def write_checkpoint(folder, config=None, tensors=None, sharded=False, shard_of=shard_of):
    tensors = deepseek_tensors() if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or deepseek_config(), indent=2))
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    shards = {name: shard_of(name) for name in tensors}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}, indent=2))
    return folder


def worst_row_error(actual, expected):
    difference = np.asarray(actual, np.float64) - expected
    return (np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
