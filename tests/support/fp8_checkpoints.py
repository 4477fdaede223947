"""Small block-FP8 checkpoints, of sizes that end inside a block."""

import ml_dtypes
import numpy as np

from paddle_moe._dtypes import FLOATS
from support.checkpoints import EXPERTS, deepseek_config, deepseek_tensors

HIDDEN, INNER = 200, 136
BLOCK = "model.layers.1.mlp."
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


def fp8_config(hidden=HIDDEN, inner=INNER, settings=FP8, **changes):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "intermediate_size": inner}
    return deepseek_config(**sizes, quantization_config=settings, **changes)


def plain_tensors(hidden=HIDDEN, inner=INNER):
    tensors = deepseek_tensors("bfloat16", hidden=hidden, inner=inner)
    return {name: array for name, array in tensors.items() if name.startswith(BLOCK)}


def in_fp8(tensors, part="_proj", scale_dtype="float32"):
    """The checkpoint, and its dequantised twin. No quantiser would choose these scales."""
    random, stored, twin = np.random.default_rng(1), dict(tensors), dict(tensors)
    for name in filter(lambda name: part in name, tensors):
        *stack, rows, columns = tensors[name].shape
        blocks = (*stack, -(-rows // 128), -(-columns // 128))
        scales = random.uniform(0.002, 0.01, blocks).astype(FLOATS[scale_dtype])
        each = scales.astype(np.float32).repeat(128, -2).repeat(128, -1)[..., :rows, :columns]
        stored[name] = (tensors[name].astype(np.float32) / each).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"], twin[name] = scales, stored[name].astype(np.float32) * each
    return stored, twin


def renamed(tensors, *changes, without=()):
    result = {}
    for name, array in tensors.items():
        if not any(part in name for part in without):
            for old, new in changes:
                name = name.replace(old, new)
            result[name] = array
    return result


def stacked(tensors):
    def stack(*matrices):
        names = [[f"{BLOCK}experts.{e}.{m}_proj.weight" for m in matrices] for e in range(EXPERTS)]
        return np.stack([np.vstack([tensors[name] for name in each]) for each in names])

    return renamed(tensors, without=[".experts."]) | {
        f"{BLOCK}experts.gate_up_proj": stack("gate", "up"),
        f"{BLOCK}experts.down_proj": stack("down"),
    }
