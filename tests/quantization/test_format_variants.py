"""The formats that share their kernels: int4 in groups, and FP8's other scales."""

import numpy as np
import paddle
import pytest
from support import (
    assert_same_bits,
    assert_same_state,
    call,
    each_dtype,
    each_half_dtype,
    experts_case,
    load,
    normal,
    random_layer,
    state_of,
)
from support.catalogue import draw
from support.launches import DECODE, GEMM, takes
from support.quantized import (
    FP8_FORMATS,
    GROUPED_FORMATS,
    assert_experts_close,
    check_experts,
    quantized_cases,
    read_out,
    row_errors,
)

from paddle_moe import MoELayer, ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight

each_grouped = pytest.mark.parametrize("format", GROUPED_FORMATS)
each_variant = pytest.mark.parametrize("format", [*GROUPED_FORMATS, *FP8_FORMATS[1:]])


def uneven(random, case):
    """Each 32 inputs of each output get their own size and offset, so no group is like another."""
    for name in ("w_in", "w_out"):
        experts, inputs, outputs = case[name].shape
        sizes, offsets = (
            random.uniform(low, high, (experts, -(-inputs // 32), outputs)).repeat(32, 1)[
                :, :inputs
            ]
            for low, high in ((0.2, 1.5), (-1, 1))
        )
        w = sizes * (case[name].astype(np.float32) + offsets * inputs**-0.5)
        case[name] = w.astype(case[name].dtype)
    return case


# Three experts then have about 2, 12, 28, 44 and 60 rows in decode, and 173 and 400 in the GEMM.
@each_variant
@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        *((tokens, "bfloat16") for tokens in (3, 18, 42, 66, 90, 260, 600)),
        *((tokens, "float16") for tokens in (3, 18, 66, 260)),
    ],
)
def test_every_size_of_tile(device, random, format, tokens, dtype):
    case = uneven(random, experts_case(random, dtype, tokens, 328, 168, 3, 2, bias=True))
    with takes(device, DECODE if tokens <= 128 else GEMM):
        check_experts(device, format, case)


@pytest.mark.gpu
@each_grouped
@each_half_dtype
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7])
def test_fault_stale_shared_memory_counts_for_nothing(device, random, format, dtype, rows):
    """A variant without zero points must not read their place, which the first call soils."""
    call(ops.fused_experts, **experts_case(random, dtype, 16, 1024, 512, 4, 4))
    case = uneven(random, experts_case(random, dtype, rows, 328, 168, 3, 3))
    with takes(device, DECODE):
        check_experts(device, format, case)


@each_variant
def test_many_tokens_with_few_rows_for_each_expert(device, random, format):
    with takes(device, GEMM):
        check_experts(
            device, format, uneven(random, experts_case(random, "bfloat16", 270, 136, 72, 20, 2))
        )


@each_variant
def test_a_long_k_is_split(device, random, format):
    with takes(device, DECODE):
        check_experts(
            device, format, uneven(random, experts_case(random, "bfloat16", 2, 1096, 520, 2, 1))
        )


@each_variant
def test_sizes_that_only_the_portable_kernels_take(device, random, format):
    check_experts(
        device, format, uneven(random, experts_case(random, "float32", 50, 131, 77, 3, 2))
    )


@each_variant
@pytest.mark.parametrize("tokens", [7, 200])
def test_a_whole_layer(device, random, format, tokens):
    siblings = FP8_FORMATS if format in FP8_FORMATS else GROUPED_FORMATS
    draw(f"layer_{siblings[0]}", random, tokens=tokens, sibling=siblings.index(format)).check(
        device
    )


@each_grouped
@each_half_dtype
@pytest.mark.parametrize("tokens", [8, 32, 512])
def test_every_code_with_every_zero_point_is_exact(device, random, format, dtype, tokens):
    shape = 2, 256, 256
    shapes = QuantizedWeight.stored_shapes(format, shape)
    values = random.integers(0, 256, shapes.values, np.uint8)
    values[..., 128:] = random.integers(-8, 8, values[..., 128:].shape, np.int8).view(np.uint8)
    scales = random.choice([-3, -0.25, 0.5, 1, 2], shapes.scales).astype(FLOATS[dtype])
    weight = QuantizedWeight.from_stored(to_tensor(values), to_tensor(scales), format, shape)
    # The other matrix is the identity, which a zero point's scale of 1/15 would not hold exactly.
    ones = reference.quantize_weight(
        15 ** format.endswith("_zp") * np.eye(256)[None].repeat(2, 0), format
    )
    y = read_out(
        "w_out",
        weight,
        dtype,
        tokens,
        QuantizedWeight.from_stored(*map(to_tensor, ones), format, shape),
    )
    expected = reference.dequantize_weight(values, scales, format, shape)
    assert_same_bits(
        y, (15 ** format.endswith("_zp") * expected).astype(FLOATS[dtype]).astype(float) + 0.0
    )


@pytest.mark.parametrize("made", FLOATS)
@each_dtype
def test_scales_of_another_dtype_are_cast_to_that_of_x(device, random, made, dtype):
    case = experts_case(random, made, 9, 136, 72, 3, 2)
    quantized, dequantized = quantized_cases(case, "int4_g64_zp")
    for name in ("w_in", "w_out"):
        weight = quantized[name]
        assert to_numpy(weight.scales).dtype.name == made
        values, scales = map(to_numpy, weight.stored())
        cast = scales.astype(np.float32).astype(FLOATS[dtype])
        dequantized[name] = reference.dequantize_weight(values, cast, weight.format, weight.shape)
    x = {"x": normal(random, dtype, 9, 136)}
    y = call(ops.fused_experts, **quantized | x)
    assert_experts_close(device, "int4_g64_zp", y, dequantized | x)


def test_power_of_two_scales_round_the_activations_differently(device, random):
    case = experts_case(random, "bfloat16", 200, 256, 256, 2, 1)
    for tokens in (32, 200):
        cut = {name: case[name][:tokens] for name in ("x", "expert_ids", "weights")}
        quantized, dequantized = quantized_cases(case | cut, "fp8_ue8m0")
        y = call(ops.fused_experts, **quantized)
        wanted, other = (
            np.median(row_errors(y, reference.fp8_fused_experts(**dequantized, ue8m0=ue8m0)))
            for ue8m0 in (True, False)
        )
        assert wanted < other / 3


@pytest.mark.parametrize(
    ("options", "format", "bits"),
    [
        ({}, "int4", 4.25),
        ({"group_size": 128}, "int4", 4.25),
        ({"group_size": 64}, "int4_g64", 4.25),
        ({"group_size": np.int64(32)}, "int4_g32", 4.5),
        ({"zero_point": True}, "int4_g128_zp", 4 + 20 / 128),
        ({"group_size": 64, "zero_point": True}, "int4_g64_zp", 4 + 20 / 64),
        ({"group_size": 32, "zero_point": True}, "int4_g32_zp", 4 + 20 / 32),
    ],
    ids=str,
)
def test_the_options_of_int4_pick_a_format_of_that_size(random, options, format, bits):
    layer, _ = random_layer(random, (256, 128, 2, 1), dtype="bfloat16", shared_intermediate_size=8)
    small = layer.quantize("int4", **options)
    alone = ops.quantize_weight(layer.experts.w_in, "int4", gated=True, **options)
    weights = (
        small.experts.w_in,
        small.shared_expert.w_out,
        layer.experts.quantize("int4", **options).w_in,
        alone,
    )
    assert {each.format for each in weights} == {format}
    assert (
        8 * (to_numpy(alone.values).nbytes + to_numpy(alone.scales).nbytes) == bits * 2 * 256 * 256
    )


def test_smaller_groups_and_zero_points_have_less_error(random):
    w = normal(random, "float32", 256, 256)
    errors = {
        (size, zero): np.mean(
            (
                call(
                    ops.quantize_weight(
                        to_tensor(w), "int4", group_size=size, zero_point=zero
                    ).dequantize
                )
                - w
            )
            ** 2
        )
        for size in (32, 64, 128)
        for zero in (False, True)
    }
    assert all(errors[32, zero] < errors[64, zero] < errors[128, zero] for zero in (False, True))
    assert all(errors[size, True] < errors[size, False] for size in (32, 64, 128))


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {"group_size": 16}, ValueError, "group_size must be 32, 64 or 128, got 16"),
        ("int4", {"group_size": 32.0}, ValueError, "group_size must be 32, 64 or 128, got 32.0"),
        ("int4", {"zero_point": "no"}, TypeError, "zero_point must be a bool, got str"),
        ("int8", {"group_size": 32}, ValueError, "only int4 takes group_size and zero_point"),
        ("int4_g32", {"zero_point": True}, ValueError, "got the format int4_g32"),
    ],
)
def test_bad_options(format, options, error, message):
    with pytest.raises(error, match=message):
        MoELayer(8, 8, 2, 1).quantize(format, **options)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_the_scales_follow_the_layer_to_another_dtype(random, tmp_path, as_arrays):
    paddle.set_device("cpu")
    layer = random_layer(random, (72, 40, 3, 2))[0].quantize("int4_g32_zp").to(dtype="bfloat16")
    assert layer.experts.w_in.scales.dtype == paddle.bfloat16
    paddle.save(layer.state_dict(), str(tmp_path / "state"))
    other = MoELayer(72, 40, 3, 2, "bfloat16").quantize("int4_g32_zp")
    other.set_state_dict(paddle.load(str(tmp_path / "state"), return_numpy=as_arrays))
    assert_same_state(state_of(other), state_of(layer))
    with pytest.raises(ValueError, match="w_in.scales must be float32"):
        load(MoELayer(72, 40, 3, 2).quantize("int4_g32_zp"), state_of(layer))
