"""Small GPTQ and AWQ checkpoints, packed here from the formats' descriptions."""

import numpy as np

from support.fp8_checkpoints import plain_tensors

HIDDEN, INNER = 256, 128


def packed(values, order=range(8)):
    """Along the last axis. A word's i-th nibble holds the value number order[i] of its eight."""
    eights = values.astype(np.uint32).reshape(len(values), -1, 8)
    return sum(eights[..., each] << np.uint32(4 * i) for i, each in enumerate(order)).view(np.int32)


def in_int4(method, size, symmetric, part="_proj"):
    """The checkpoint, and its dequantised twin. `method` is gptq, gptq_v2 or awq."""
    random, tensors = np.random.default_rng(1), plain_tensors(HIDDEN, INNER)
    stored, twin = dict(tensors), dict(tensors)
    for name in filter(lambda name: part in name, tensors):
        outputs, inputs = stored.pop(name).shape
        codes = random.integers(0, 16, (inputs, outputs))
        zeros = random.integers(method == "gptq", 16, (inputs // size, outputs))
        zeros = np.full_like(zeros, 8) if symmetric else zeros
        scales = random.uniform(0.005, 0.02, zeros.shape).astype(np.float16)
        twin[name] = ((codes - zeros.repeat(size, 0)) * scales.repeat(size, 0).astype(float)).T
        if method == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            parts = {"qweight": packed(codes, order), "qzeros": packed(zeros, order)}
        else:
            parts = {"qweight": packed(codes.T).T, "qzeros": packed(zeros - (method == "gptq"))}
            parts["g_idx"] = np.arange(inputs, dtype=np.int32) // size
        for suffix, array in (parts | {"scales": scales}).items():
            stored[name.removesuffix("weight") + suffix] = np.ascontiguousarray(array)
    return stored, twin


def int4_settings(method, size=128, symmetric=False):
    if method == "awq":
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": size,
            "zero_point": not symmetric,
            "version": "GEMM",
        }
    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": symmetric}
    return settings | {"desc_act": False, "damp_percent": 0.01, "checkpoint_format": method}
