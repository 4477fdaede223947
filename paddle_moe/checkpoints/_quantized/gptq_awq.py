"""GPTQ and AWQ. Both have `qweight`, and `scales` and `qzeros` with a row for each group."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from ..._formats import variant_of
from .._pieces import TRANSPOSED, Coding, Matrix, Piece
from .._tensors import FLOAT_CODES, Tensors
from .int4 import (
    AS_CODES,
    AS_ZERO_POINTS,
    GROUP_SIZES,
    UNPACKED,
    WORDS,
    Stored,
    count_groups,
    expected,
    in_order,
    int4_pieces,
)
from .method import Settings

# These say how the weights were calibrated, which modules were left out, or which kernel to use.
_HARMLESS = re.findall(
    r"\w+",
    """
    act_group_aware amp autoround_version backend batch_size block_name_to_quantize
    cache_block_outputs damp_auto_increment damp_percent data_type dataset do_fuse
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
    fuse_max_seq_len gradient_accumulate_steps hyb_act iters lm_head low_gpu_mem_usage lr
    max_input_length meta minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse
    modules_to_not_convert nsamples pad_token_id provider scale_dtype seqlen static_groups
    to_quant_block_names tokenizer true_sequential use_cuda_fp16 use_exllama
    """,
)


def _plus_one(stored: ndarray) -> ndarray:
    if (stored == 15).any():
        raise ValueError("holds a 15, which GPTQ's tools read as different zero points")
    return stored + np.uint8(1)


def _minus_one(zero_points: ndarray) -> ndarray:
    if (zero_points == 0).any():
        raise ValueError("cannot hold the zero point of a group with no negative weight")
    return zero_points - np.uint8(1)


class _Qweight:
    suffixes = ("qweight",)

    def __init__(self, settings: Settings, has_zero_points: bool) -> None:
        settings.one_of("bits", 4)
        settings.one_of("pack_dtype", "int32", default="int32")
        self._size = settings.one_of("group_size", *GROUP_SIZES, default=128)
        self._format = variant_of("int4", int(self._size), has_zero_points)
        # With static groups, only the calibration went in another order.
        if not settings.get("static_groups"):
            settings.one_of("desc_act", False, default=False)
        # A pattern that starts with "-:" only leaves modules out.
        overrides = settings.get("dynamic", {})
        if not isinstance(overrides, dict) or any(not key.startswith("-:") for key in overrides):
            raise settings.refusal("whose dynamic changes the settings of some modules")
        settings.refuse_the_rest({*_HARMLESS, "desc_act", "sym"})

    def format_of(self, tensors: Tensors, matrix: Matrix) -> str | None:
        return self._format if f"{matrix.module}.qweight" in tensors else None

    def _pieces(
        self, tensors: Tensors, matrix: Matrix, codes: Stored, unsigned: Coding
    ) -> Iterator[Piece]:
        """`unsigned` turns `qzeros` into [groups, outputs]."""
        module, groups = matrix.module, count_groups(matrix, self._size)
        scales = Stored(f"{module}.scales", (groups, matrix.outputs), TRANSPOSED)
        zeros = Stored(
            f"{module}.qzeros",
            (groups, matrix.outputs // 8),
            unsigned.then(TRANSPOSED).then(AS_ZERO_POINTS),
        )
        is_symmetric = not self._format.endswith("_zp")
        yield from int4_pieces(matrix, self._format, codes, scales, None if is_symmetric else zeros)
        if is_symmetric and zeros.name in tensors:
            otherwise = "has zero points, although config.json says that there are none"
            yield expected(
                zeros.name, zeros.shape, lambda a: zeros.coding.read(a) == 0, otherwise, WORDS
            )
        if f"{module}.g_idx" in tensors:
            yield in_order(f"{module}.g_idx", matrix, self._size)
        if f"{module}.bias" in tensors:  # Older tools gave every module one.
            otherwise = "is not zero, although the family has no such bias"
            yield expected(
                f"{module}.bias", (matrix.outputs,), lambda a: a == 0, otherwise, FLOAT_CODES
            )


class Gptq(_Qweight):
    name = "GPTQ"

    def __init__(self, settings: Settings) -> None:
        versions = [
            settings.one_of(key, None, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")
        ]
        self._is_v2 = next(filter(None, versions), None) == "gptq_v2"
        super().__init__(settings, not settings.one_of("sym", True, False, default=True))

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterator[Piece]:
        shape = matrix.inputs // 8, matrix.outputs
        codes = Stored(f"{matrix.module}.qweight", shape, TRANSPOSED.then(AS_CODES))
        # The first version stores each zero point less one.
        unsigned = UNPACKED if self._is_v2 else UNPACKED.then(Coding(_plus_one, _minus_one))
        return self._pieces(tensors, matrix, codes, unsigned)


def _reordered(places: ndarray) -> Coding:
    def by(order: ndarray, values: ndarray) -> ndarray:
        return values.reshape(len(values), -1, 8)[..., order].reshape(values.shape)

    return Coding(lambda a: by(places, a), lambda a: by(np.argsort(places), a))


class Awq(_Qweight):
    name = "AWQ"
    # Its words run along the outputs, and hold the even ones first.
    _UNSIGNED = UNPACKED.then(_reordered(np.array([0, 4, 1, 5, 2, 6, 3, 7])))

    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format", "checkpoint_format"):
            settings.one_of(key, "gemm", default="gemm")
        if settings.get("backend") == "llm-awq":
            raise settings.refusal('whose backend is "llm-awq", which packs its words differently')
        super().__init__(settings, settings.one_of("zero_point", True, False, default=True))

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterator[Piece]:
        packed = Coding(UNPACKED.write, UNPACKED.read)
        coding = self._UNSIGNED.then(TRANSPOSED).then(packed).then(AS_CODES)
        codes = Stored(f"{matrix.module}.qweight", (matrix.inputs, matrix.outputs // 8), coding)
        return self._pieces(tensors, matrix, codes, self._UNSIGNED)
