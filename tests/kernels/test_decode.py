"""Inference on few tokens in half precision, which a tuned back end runs as one persistent kernel.

Its tiles have 64 or 128 features, and 16, 32 or 64 rows of one expert. It walks the depth in steps
of 64 or 128 and splits that of the second product. The sizes lie on both sides of those edges.
"""

import numpy as np
import paddle
import pytest
from support import (
    ACTIVATIONS,
    Graph,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_half_dtype,
    experts_case,
    normal,
    random_layer,
    random_routing,
)
from support.launches import DECODE, GEMM, takes
from support.layers import EVERYTHING, expected_output
from support.quantized import (
    FORMATS,
    assert_experts_close,
    assert_fp8_close,
    each_format,
    quantized_cases,
    quantized_pair,
    token_dtype,
)
from support.quantized import check_experts as check_quantized_experts

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

TOKEN_COUNTS = [1, 2, 16, 17, 33, 64, 65, 128, 129]
WIDTHS = [8, 72, 136, 200]
LONG = 4104
MATRICES = ("w_in", "w_out", "b_in", "b_out")
SHARED = {"shared_intermediate_size": 200}
GATED_SHARED = {"shared_intermediate_size": 8, "shared_gate": True}
each_format_or_none = pytest.mark.parametrize("format", [None, *FORMATS])


@pytest.fixture(autouse=True)
def inference():
    """A layer whose parameters want gradients would run its training kernels."""
    with paddle.no_grad():
        yield


def check_experts(case, format=None, device=None):
    if format:
        return check_quantized_experts(device, format, case)
    return assert_matches_reference("fused_experts", **case)


def check_layer(random, dtype, tokens, sizes, options, mask=None):
    layer, state = random_layer(random, sizes, dtype=dtype, **options)
    x = normal(random, dtype, tokens, sizes[0])
    y = call(layer, x, mask=mask)
    assert_rows_close(y, expected_output(state, x, sizes[3], options, mask))
    return y


@pytest.mark.parametrize(
    ("format", "dtype"), [(None, "float16"), *((each, "bfloat16") for each in (None, *FORMATS))]
)
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_token_counts(device, random, format, dtype, tokens):
    with takes(device, DECODE if tokens <= 128 else GEMM):
        check_experts(experts_case(random, dtype, tokens, 136, 136, 3, 2), format, device)


@each_format_or_none
@pytest.mark.parametrize("tokens", [129, 256, 257])
def test_many_small_experts_take_more_tokens(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 136, 72, 32, 8, bias=True)
    case["expert_ids"][:, 0] = 5
    with takes(device, DECODE if tokens <= 256 else GEMM):
        check_experts(case, format, device)


@pytest.mark.parametrize("tokens", [129, 256, 257])
def test_a_layer_of_many_small_experts_takes_more_tokens(device, random, tokens):
    options = {**SHARED, "shared_gate": True}
    check_layer(random, "bfloat16", tokens, (136, 72, 32, 8), options, random.random(tokens) < 0.9)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_one_expert_takes_every_choice_beside_nan_experts(device, random, tokens, top_k):
    """A tile that overhangs its expert's matrix must not read the neighbour's."""
    case = experts_case(random, "bfloat16", tokens, 72, 136, 3, top_k, bias=True)
    case["expert_ids"][:] = 1
    for name in MATRICES:
        case[name][[0, 2]] = np.nan
    check_experts(case)


@each_format
@pytest.mark.parametrize("tokens", [1, 65])
def test_an_unused_experts_nan_scales_are_not_read(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 72, 136, 3, 2)
    case["expert_ids"][:] = 1
    quantized, dequantized = quantized_cases(case, format)
    for name in ("w_in", "w_out"):
        w = quantized[name]
        scales = to_numpy(w.scales)
        scales[[0, 2]] = 255 if format == "mxfp4" else np.nan
        quantized[name] = ops.QuantizedWeight(w.values, to_tensor(scales), format, w.shape, w.gated)
    assert_experts_close(device, format, call(ops.fused_experts, **quantized), dequantized)


def test_the_most_rows_that_one_expert_can_get(device, random):
    case = experts_case(random, "bfloat16", 128, 8, 8, 128, 128)
    case["expert_ids"][:] = 127
    check_experts(case)


@each_format_or_none
@each_half_dtype
def test_groups_of_every_width_in_one_call(device, random, format, dtype):
    counts = [1, 15, 16, 17, 0, 31, 32, 33, 63, 64, 65, 128, 47]
    case = experts_case(random, token_dtype(format, dtype), 128, 136, 72, len(counts), 4, bias=True)
    ids = random.permutation(np.repeat(np.arange(len(counts), dtype=np.int32), counts))
    check_experts({**case, "expert_ids": ids.reshape(128, 4)}, format, device)


@pytest.mark.parametrize("tokens", [1, 17])
def test_a_token_chooses_one_expert_twice(device, random, tokens):
    case = experts_case(random, "bfloat16", tokens, 72, 136, 6, 4, bias=True)
    case["expert_ids"][:, 3] = case["expert_ids"][:, 0]
    check_experts(case)


@each_format_or_none
@pytest.mark.parametrize("share", [0.5, 1.0], ids=["some", "all"])
@pytest.mark.parametrize("tokens", [1, 17, 128])
def test_invalid_ids_add_nothing(device, random, format, tokens, share):
    case = experts_case(random, "bfloat16", tokens, 72, 40, 6, 4, bias=True)
    invalid = random.permutation(np.arange(tokens * 4) < share * tokens * 4).reshape(tokens, 4)
    case["expert_ids"][invalid] = random.choice([-1, 6, 2**16 + 1, -(2**31)], invalid.sum())
    case["weights"][invalid] = np.nan
    assert not check_experts(case, format, device)[invalid.all(axis=1)].any()


@each_half_dtype
@pytest.mark.parametrize("weights_dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 65])
def test_int64_ids_and_weights_of_either_half_dtype(device, random, dtype, weights_dtype, tokens):
    case = experts_case(random, dtype, tokens, 72, 72, 6, 3)
    case["expert_ids"] = case["expert_ids"].astype(np.int64)
    case["expert_ids"][-1, 1] += 2**32  # valid, if it were cut to 32 bits
    case["weights"] = case["weights"].astype(FLOATS[weights_dtype])
    check_experts(case)


@pytest.mark.parametrize("tokens", [1, 128])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (33, 33), (128, 128), (1025, 7), (4096, 1), (4096, 128)]
)
class TestExpertAndChoiceCounts:
    def test_routing_given(self, device, random, tokens, experts, top_k):
        case = experts_case(random, "bfloat16", tokens, 16, 8, experts, top_k)
        case["expert_ids"][-1, -1] = experts - 1
        check_experts(case)

    def test_layer(self, device, random, tokens, experts, top_k):
        check_layer(random, "bfloat16", tokens, (16, 8, experts, top_k), {})


@pytest.mark.parametrize("tokens", [2, 65])
@pytest.mark.parametrize(
    ("hidden", "inner"),
    [*((h, i) for h in WIDTHS for i in WIDTHS), (256, 128), (8, LONG), (72, LONG), (LONG, 8)],
)
def test_widths(device, random, tokens, hidden, inner):
    check_experts(experts_case(random, "bfloat16", tokens, hidden, inner, 3, 2))


@each_format
@pytest.mark.parametrize("tokens", [2, 33])
@pytest.mark.parametrize(
    ("hidden", "inner"), [(8, 8), (8, 200), (72, 136), (200, 8), (256, 128), (LONG, 8)]
)
def test_quantized_widths(device, random, format, tokens, hidden, inner):
    check_experts(experts_case(random, "bfloat16", tokens, hidden, inner, 3, 2), format, device)


@each_format_or_none
def test_more_tiles_than_the_gpu_has_blocks(device, random, format):
    check_experts(experts_case(random, "bfloat16", 32, 24, 72, 280, 16), format, device)


@pytest.mark.parametrize("absent", [None, "b_in", "b_out"])
@pytest.mark.parametrize("tokens", [1, 33])
def test_a_bias_is_added_once_to_a_split_depth(device, random, tokens, absent):
    case = experts_case(random, "float16", tokens, 72, LONG, 2, 2, bias=True)
    check_experts({name: value for name, value in case.items() if name != absent})


@each_format
@pytest.mark.parametrize("tokens", [1, 33])
def test_each_part_of_a_split_depth_has_its_own_scales(device, random, format, tokens):
    case = experts_case(random, token_dtype(format, "float16"), tokens, 24, LONG, 2, 2, bias=True)
    case["w_out"] *= 2.0 ** (np.arange(LONG)[:, None] // 128 % 3 - 1)
    check_experts(case, format, device)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [1, 17])
def test_activations(device, random, activation, tokens):
    case = experts_case(random, "float16", tokens, 72, 200, 2, 2, activation, bias=True)
    case["b_in"][:, ::7] *= 8  # past the limits of clamped_swiglu
    check_experts(case)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("tokens", "token"), [(2, 0), (2, 1), (17, 0), (17, 16), (128, 64)])
def test_a_bad_token_reaches_no_other_token_and_no_later_call(
    device, random, tokens, token, poison
):
    case = experts_case(random, "bfloat16", tokens, 72, 136, 3, 2)
    clean, x = call(ops.fused_experts, **case), case["x"].copy()
    x[token] = poison
    y = call(ops.fused_experts, **{**case, "x": x})
    assert np.isnan(y[token].astype(np.float32)).all()
    assert_same_bits(np.delete(y, token, axis=0), np.delete(clean, token, axis=0))
    assert_same_bits(call(ops.fused_experts, **case), clean)


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize(
    "options", [SHARED, GATED_SHARED, EVERYTHING], ids=["shared", "gated", "all"]
)
def test_layer_token_counts(device, random, tokens, options):
    check_layer(random, "bfloat16", tokens, (136, 40, 8, 3), options)


@each_format
@pytest.mark.parametrize("tokens", [1, 17, 65, 128])
def test_quantized_layer_with_a_wider_shared_expert(device, random, format, tokens):
    options = {**SHARED, "shared_gate": True}
    layer, state = random_layer(random, (136, 72, 4, 2), dtype="bfloat16", **options)
    x, mask = normal(random, "bfloat16", tokens, 136), np.arange(tokens) % 5 != 3
    weights, ids = reference.route(reference.router_gemm(x, state["router.weight"]), 2, mask=mask)
    gate = 1 / (1 + np.exp(-reference.router_gemm(x, state["shared_expert.gate"])))
    routed, shared = (
        [quantized_pair(state[f"{block}.{w}"], format, w == "w_in")[1] for w in ("w_in", "w_out")]
        for block in ("experts", "shared_expert")
    )

    def expected(experts):
        of_shared = experts(x, np.zeros(gate.shape, int), gate, *(w[None] for w in shared))
        return experts(x, ids, weights, *routed) + of_shared

    y, unrounded = call(layer.quantize(format), x, mask), expected(reference.fused_experts)
    if format == "fp8":
        assert_fp8_close(device, y, expected(reference.fp8_fused_experts), unrounded)
    else:
        assert_rows_close(y, unrounded)


@pytest.mark.parametrize("tokens", [1, 65])
@pytest.mark.parametrize(("inner", "shared"), [(8, LONG), (LONG, 8)])
def test_shared_and_routed_experts_of_unlike_depths(device, random, tokens, inner, shared):
    options = {"shared_intermediate_size": shared, "shared_gate": True, "bias": True}
    check_layer(random, "float16", tokens, (72, inner, 3, 2), options)


@pytest.mark.parametrize("group_score", ["top2", "max"])
@pytest.mark.parametrize("tokens", [1, 17, 128])
def test_layer_selects_within_groups(device, random, tokens, group_score):
    routing = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5}
    routing |= {"num_groups": 8, "top_groups": 3, "group_score": group_score}
    layer, state = random_layer(
        random, (72, 8, 256, 8), dtype="bfloat16", selection_bias=True, **routing
    )
    x = normal(random, "bfloat16", tokens, 72)
    y, logits, ids = call(layer, x, return_routing=True)
    assert_rows_close(logits, reference.router_gemm(x, state["router.weight"]))
    bias = state["router.selection_bias"]
    weights, expected_ids = reference.route(logits, 8, selection_bias=bias, **routing)
    assert np.array_equal(ids, expected_ids)
    matrices = state["experts.w_in"], state["experts.w_out"]
    assert_rows_close(y, reference.fused_experts(x, ids, weights, *matrices))
    assert_same_bits(call(layer, x), y)


def test_layer_with_the_most_experts_and_groups(device, random):
    routing = {"num_groups": 4096, "top_groups": 5}
    layer, state = random_layer(random, (8, 8, 4096, 3), dtype="bfloat16", **routing)
    y, logits, ids = call(layer, x := normal(random, "bfloat16", 3, 8), return_routing=True)
    weights, expected_ids = reference.route(logits, 3)
    assert np.array_equal(ids, expected_ids)
    matrices = state["experts.w_in"], state["experts.w_out"]
    assert_rows_close(y, reference.fused_experts(x, ids, weights, *matrices))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "inner", "activation"), [("bfloat16", 136, "swiglu"), ("float16", 264, "gelu")]
)
def test_enough_experts_at_work_for_wide_tiles(device, random, dtype, inner, activation):
    case = experts_case(random, dtype, 128, 264, inner, 1024, 16, activation, bias=True)
    case["expert_ids"][:100, 0], case["expert_ids"][:20, 1] = 3, 4
    check_experts(case, None, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), [("int4", 16), ("mxfp4", 90), (None, 16)])
def test_a_long_call(device, random, format, tokens):
    """On sm80, 4-bit weights then get two blocks on an SM, and the others a deeper pipeline."""
    case = experts_case(random, "bfloat16", tokens, 2056, 24, 100, 16, bias=True)
    with takes(device, DECODE):
        y = check_experts(case, format, device)
    if format is None:
        assert_same_bits(call(ops.fused_experts, **case), y)


@pytest.mark.parametrize("options", [{"bias": True}, EVERYTHING], ids=["routed", "all"])
@pytest.mark.parametrize(("tokens", "real"), [(1, 0), (17, 0), (17, 1), (128, 65)])
def test_padding_gets_only_the_shared_expert(device, random, options, tokens, real):
    mask = random.permutation(np.arange(tokens) < real)
    y = check_layer(random, "float16", tokens, (136, 72, 12, 3), options, mask)
    assert y[~mask].any() == ("shared_intermediate_size" in options)


@pytest.mark.parametrize("masked", [False, True])
def test_a_nan_token_stays_contained_in_a_layer(device, random, masked):
    layer, state = random_layer(random, (72, 136, 12, 3), dtype="bfloat16", **EVERYTHING)
    x = normal(random, "bfloat16", 17, 72)
    x[0] = np.nan
    y = call(layer, x, mask=np.arange(17) > 0 if masked else None)
    assert np.isnan(y[0].astype(np.float32)).all()
    assert_rows_close(y[1:], expected_output(state, x[1:], 3, EVERYTHING))


@pytest.mark.parametrize("tokens", [1, 33])
def test_split_sums_give_the_same_bits_on_every_run(device, random, tokens):
    layer, _ = random_layer(random, (72, 1032, 4, 3), dtype="bfloat16", **SHARED)
    x = normal(random, "bfloat16", tokens, 72)
    first = call(layer, x)
    for _ in range(10):
        assert_same_bits(call(layer, x), first)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 17, 128])
def test_graph_follows_new_routings(device, random, tokens):
    """The replays go from many groups to one, to none, and back."""
    case = experts_case(random, "bfloat16", tokens, 136, 520, 24, 4, bias=True)
    matrices = [to_tensor(case[name]) for name in MATRICES]
    inputs = case["x"], case["expert_ids"], case["weights"]
    with Graph(lambda *given: ops.fused_experts(*given, *matrices), *inputs) as graph:
        for only_id in (None, 23, -1, None, None):
            x = normal(random, "bfloat16", tokens, 136)
            ids, weights = random_routing(random, tokens, 24, 4)
            if only_id is not None:
                ids[:] = only_id
            expected = reference.fused_experts(x, ids, weights, *(case[n] for n in MATRICES))
            assert_rows_close(graph.replay(x, ids, weights), expected)


@pytest.mark.gpu
@each_format_or_none
@pytest.mark.parametrize("tokens", [1, 17, 128])
def test_graph_of_chained_layers_follows_new_tokens_and_masks(device, random, format, tokens):
    """Each call reads what the one before wrote, in memory that earlier ones used as scratch."""
    layer, _ = random_layer(random, (136, 520, 12, 3), dtype="bfloat16", **EVERYTHING)
    layer = layer.quantize(format) if format else layer

    def chain(x, mask):
        return layer(layer(layer(x, mask), mask), mask)

    with Graph(chain, normal(random, "bfloat16", tokens, 136), np.ones(tokens, bool)) as graph:
        for share in (1, 0.5, 0, 1):
            x, mask = normal(random, "bfloat16", tokens, 136), random.random(tokens) < share
            expected = x
            for _ in range(3):
                expected = call(layer, expected, mask)
            assert_same_bits(graph.replay(x, mask), expected)


def decode_steps(random, format):
    """A layer with work for every block of the GPU, and batches with what each gives alone."""
    layer, _ = random_layer(random, (264, 520, 32, 4), dtype="bfloat16", **SHARED)
    layer = layer.quantize(format) if format else layer
    batches = [to_tensor(normal(random, "bfloat16", tokens, 264)) for tokens in (1, 128, 2, 65, 17)]
    steps = [(x, to_numpy(layer(x))) for x in batches]
    assert all(np.isfinite(y.astype(np.float32)).all() for _, y in steps)
    return layer, steps


@pytest.mark.gpu
@each_format_or_none
def test_hundreds_of_calls_back_to_back(device, random, format):
    layer, steps = decode_steps(random, format)
    results = [(layer(x), expected) for x, expected in steps * 120]
    for y, expected in results:
        assert_same_bits(to_numpy(y), expected)


@pytest.mark.gpu
@each_format_or_none
def test_two_streams_decode_at_once_beside_a_prefill(device, random, format):
    """Blocks that waited for others that the GPU has no room to start would hang here."""
    layer, steps = decode_steps(random, format)
    prompt = to_tensor(normal(random, "bfloat16", 4096, 264))
    prefill = [(prompt, to_numpy(layer(prompt)))]
    work = [(paddle.device.Stream(), each) for each in (steps * 8, steps[::-1] * 8, prefill * 12)]
    source, target = paddle.empty([1 << 26], "float32"), paddle.empty([1 << 26], "float32")
    for _ in range(2):  # the second round finds its memory already allocated
        # The calls queue up behind these copies, or each would end before the next was made.
        for _ in range(400):
            target.copy_(source, False)
        results = []
        for stream, batches in work:
            stream.wait_stream(paddle.device.current_stream())
            with paddle.device.stream_guard(stream):
                results += [(layer(x), expected) for x, expected in batches]
        for stream, _ in work:
            stream.synchronize()
        for y, expected in results:
            assert_same_bits(to_numpy(y), expected)
