"""Each stated limit is refused one past it, by every op that has it.

The tensors are never written or read, so even those of gigabytes cost nothing.
"""

import gc

import paddle
import pytest

from paddle_moe import ExpertChoiceLayer, Experts, FusedEcMoe, MoELayer, Router, ops


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """Unlike `device`, it fills no memory."""
    paddle.set_device(request.param)
    yield
    if request.param == "gpu" and request.node.get_closest_marker("large"):
        gc.collect()  # a traceback may hold the tensors
        paddle.device.cuda.empty_cache()
    paddle.set_device("cpu")


def floats(*shape):
    return paddle.empty(shape, "float16")


def ints(*shape, dtype="int32"):
    return paddle.empty(shape, dtype)


def fp8(*shape):
    return ints(*shape, dtype="uint8"), paddle.empty([shape[0], 1, 1], "float32")


def matrices(experts, format=None):
    if format is None:
        return floats(experts, 1, 2), floats(experts, 1, 1)
    pairs = ((experts, 1, 2), True), ((experts, 1, 1), False)
    return [quantized(format, shape, gated) for shape, gated in pairs]


def quantized(format, shape, gated):
    shapes = ops.QuantizedWeight.kernel_shapes(format, (1, *shape[1:]), gated=gated)
    values, scales = ([shape[0], *each[1:]] for each in shapes)
    tensors = ints(*values, dtype="uint8"), paddle.empty(scales, "float32")
    return ops.QuantizedWeight(*tensors, format, shape, gated)


def experts(t, e, k, format=None):
    return ops.fused_experts(floats(t, 1), ints(t, k), floats(t, k), *matrices(e, format))


def layer(t, e, k):
    return MoELayer(1, 1, e, k, "float16")(floats(t, 1))


def depermute(t, e, k):
    return ops.moe_deepgemm_depermute(floats(e, 1, 1), *[ints(t, k)] * 2, floats(t, k))


# Each takes T, E and K.
WITH_BOTH = {
    "route": lambda t, e, k: ops.route(floats(t, e), k),
    "top_k_gating": lambda t, e, k: ops.top_k_gating(floats(t, e), k),
    "fused_experts": experts,
    "quantized_experts": lambda t, e, k: experts(t, e, k, "fp8"),
    "MoELayer": layer,
    "Router": lambda t, e, k: Router(1, e, k, "float16")(floats(t, 1)),
    "moe_scatter": lambda t, e, k: ops.moe_scatter(floats(t, 1), ints(e), *[ints(t, k)] * 2),
    "deepgemm_permute": lambda t, e, k: ops.moe_deepgemm_permute(floats(t, 1), ints(t, k), e, 1),
    "deepgemm_depermute": depermute,
    "router_loss": lambda t, e, k: ops.load_balance_loss(floats(t, e), ints(t, k)),
    "count_load_": lambda t, e, k: ops.count_load_(ints(e, dtype="int64"), ints(t, k)),
}
WITH_CHOICES = {
    **WITH_BOTH,
    "permute": lambda t, _, k: ops.permute(floats(t, 1), ints(t, k)),
    "unpermute": lambda t, _, k: ops.unpermute(floats(1, 1), ints(t * k), floats(t, k)),
    "unpermute_sum": lambda t, _, k: ops.unpermute(floats(1, 1), ints(t * k), top_k=k),
    "unpermute_backward": lambda t, _, k: ops.unpermute_backward(
        floats(t, 1), floats(1, 1), ints(t * k), floats(t, k)
    ),
    "moe_gather": lambda t, _, k: ops.moe_gather(floats(1, 1), floats(t, k), ints(t, k)),
}
CHOOSING_TOKENS = {
    "expert_choice": lambda t, e, _: ops.expert_choice(
        floats(2, t, 1), floats(2, t, e), *matrices(e)
    ),
    "expert_choice_route": lambda t, e, _: ops.expert_choice_route(floats(2, t, e), 1),
}
WITH_EXPERTS = {
    **WITH_BOTH,
    **CHOOSING_TOKENS,
    "grouped_gemm": lambda t, e, _: ops.grouped_gemm(floats(t, 1), floats(e, 1, 1), ints(e)),
    "masked_gemm": lambda t, e, _: ops.masked_grouped_gemm(
        floats(e, t, 1), floats(e, 1, 1), ints(e)
    ),
    "fp8_gemm": lambda t, e, _: ops.masked_grouped_gemm(fp8(e, t, 1), fp8(e, 1, 1), ints(e), True),
    "quantize_weight": lambda _, e, __: ops.quantize_weight(floats(e, 1, 1), "int4"),
    "balance_bias_": lambda _, e, __: ops.balance_bias_(
        paddle.empty([e], "float32"), ints(e, dtype="int64"), 0.1
    ),
    "Experts": lambda _, e, __: Experts(1, 1, e),
    "ExpertChoiceLayer": lambda _, e, __: ExpertChoiceLayer(1, 1, e),
    "FusedEcMoe": lambda _, e, __: FusedEcMoe(1, 1, e, "gelu"),
}


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_more_than_4096_experts(place, name):
    with pytest.raises(ValueError, match="experts must be from [01] to 4096, got 4097"):
        WITH_EXPERTS[name](1, 4097, 1)


@pytest.mark.parametrize("name", WITH_CHOICES)
def test_more_than_128_choices(place, name):
    with pytest.raises(ValueError, match="(top_k|K, .*) must be from 1 to 128, got 129"):
        WITH_CHOICES[name](1, 200, 129)


@pytest.mark.parametrize(
    "name", ["route", "top_k_gating", "fused_experts", "quantized_experts", "MoELayer", "Router"]
)
def test_more_choices_than_experts(place, name):
    with pytest.raises(ValueError, match="(top_k|K, .*) must be from 1 to 3, got 4"):
        WITH_CHOICES[name](1, 3, 4)


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in WITH_CHOICES if name != "Router"])
def test_too_many_pairs(place, name):
    with pytest.raises(ValueError, match=r"must be below 2\^31, got 16777216 × 128: split the"):
        WITH_CHOICES[name](2**24, 128, 128)


@pytest.mark.large
@pytest.mark.parametrize("name", CHOOSING_TOKENS)
def test_too_many_pairs_in_expert_choice(place, name):
    with pytest.raises(ValueError, match=r"must be below 2\^31, got 16777216 × 128: split the"):
        CHOOSING_TOKENS[name](2**23, 128, None)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**31, 1), r"fewer than 2\^31 rows"), ((1, 2**28 + 1), r"last axis of size 1 to 2\^28")],
    ids=["rows", "width"],
)
def test_an_axis_past_32_bit_indexing(place, shape, message):
    x, w = floats(*shape), floats(1, 1)
    for refused in (
        lambda: ops.router_gemm(x, w),
        lambda: ops.grouped_gemm(x, floats(1, 1, 1), ints(1)),
        lambda: ops.shared_expert(x, w, w, activation=None),
        lambda: ops.fused_experts(x, ints(1, 1), w, *matrices(1)),
        lambda: ops.permute(x, ints(1, 1)),
        lambda: ops.quantize_rows(x),
        lambda: ops.z_loss(x),
    ):
        with pytest.raises(ValueError, match=message):
            refused()
