"""A few tiny, ragged calls of each kernel family, for compute-sanitizer.

verify_gpu.py runs each test in a process of its own, and takes its name for the family's.
racecheck is very slow, and Paddle's pool is off, so there are no graphs or streams here.
"""

import numpy as np
from support import (
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    experts_case,
    normal,
)
from support.backward import (
    assert_gradients_close,
    assert_gradients_match_reference,
    experts_step,
    gemm_step,
)
from support.catalogue import draw, like
from support.exchange import check_exchange
from support.finetuning import adapted, as_parameters, check_step, expected_gradients
from support.launches import (
    BACKWARD_GEMM,
    DECODE,
    FEW_TOKENS,
    GEMM,
    LORA_STEP,
    MANY_TOKENS,
    MIXED_GEMM,
    ONLY_MIXED,
    PORTABLE_STEP,
    TRAINING_GEMM,
    WEIGHT_GRADIENT,
    takes,
)
from support.losses import WEIGHTS, central_differences, loss_and_gradient, skewed_case
from support.quantized import (
    ALL_FORMATS,
    FORMATS,
    assert_experts_close,
    check_experts,
    quantized_cases,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

# Two tiles of rows for one expert, and a depth that goes more than once round the operand ring.
MANY = {"tokens": 211, "hidden": 328, "inner": 136, "experts": 3, "bias": True, "skew": 2}


def check(device, random, name, gradients=False, **setting):
    case = draw(name, random, **setting)
    y = case.check(device)
    if gradients:
        case.check_gradients(like(random, y))


def test_route(device, random):
    check(device, random, "route", True, tokens=19, experts=37, top_k=3)
    check(device, random, "route", True, tokens=5, experts=300, top_k=40, variant=True)
    logits, bias = normal(random, "float32", 19, 24), normal(random, "float32", 24)
    options = {"selection_bias": bias, "num_groups": 4, "top_groups": 2}
    ids = call(ops.route, logits, 3, **options)[1]
    assert_same_bits(ids, reference.route(logits, 3, **options)[1])


def test_plan(device, random):
    # One block; three that each count all pairs; and a histogram for two.
    for tokens, experts in ((19, 5), (411, 37), (411, 520)):
        logits, mask = normal(random, "float32", tokens, experts), random.random(tokens) < 0.9
        counts, _, ids, offsets = call(ops.top_k_gating, logits, 3, mask)
        expected = reference.top_k_gating(logits, 3, mask)
        assert_same_bits(counts, expected[0])
        assert_same_bits(offsets, expected[3])
        assert_same_bits(call(ops.count_load_, np.zeros(experts, int), ids), counts.astype(int))


def test_row_copy(device, random):
    for hidden in (72, 37):
        x, ids = normal(random, "bfloat16", 43, hidden), random.integers(-1, 5, (43, 3))
        assert_same_bits(call(ops.permute, x, ids, 100)[0], reference.permute(x, ids, 100)[0])
        rows, counts, _ = call(ops.moe_deepgemm_permute, x, ids, 5, 19)
        used = np.arange(19) < counts[:, None]
        assert_same_bits(rows[used], reference.moe_deepgemm_permute(x, ids, 5, 19)[0][used])
        counts, _, ids, offsets = reference.top_k_gating(random.random((43, 5)), 3)
        arguments = x, counts, ids, offsets
        assert_same_bits(call(ops.moe_scatter, *arguments)[0], reference.moe_scatter(*arguments)[0])


def test_combine(device, random):
    for hidden, top_k in ((72, 3), (37, 40)):
        case = {
            "moe_output": normal(random, "bfloat16", 19 * top_k - 5, hidden),
            "scores": random.uniform(0.1, 1, (19, top_k)).astype(np.float32),
            "mapped_slots": np.maximum(random.permutation(19 * top_k) - 5, -1).reshape(19, top_k),
            "normalize_scores": True,
        }
        y = assert_matches_reference("moe_gather", **case)
        assert_gradients_match_reference("moe_gather", "bfloat16", like(random, y), case)


def test_router_few_tokens(device, random):
    with takes(device, FEW_TOKENS):
        for tokens in (1, 13):
            check(device, random, "router_gemm", tokens=tokens, hidden=1096, experts=37)


def test_router_many_tokens(device, random):
    with takes(device, MANY_TOKENS):
        for tokens, hidden, experts in ((19, 1096, 37), (211, 328, 250)):
            check(device, random, "router_gemm", tokens=tokens, hidden=hidden, experts=experts)


def test_float32_router(device, random):
    with takes(device, FEW_TOKENS, MANY_TOKENS, MIXED_GEMM, **ONLY_MIXED):
        for dtype, tokens, hidden in (
            ("float16", 13, 4104),
            ("bfloat16", 531, 1096),
            ("float16", 19, 8200),
        ):
            case = {
                "hidden_states": normal(random, dtype, tokens, hidden),
                "router_weights": normal(random, "float32", 68, hidden, scale=hidden**-0.5),
            }
            y = assert_matches_reference("router_gemm", **case)
            assert_gradients_match_reference("router_gemm", dtype, like(random, y), case)


def test_gemm(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts", **MANY)
        check(device, random, "masked", dtype="float16", tokens=43, variant=True)


def test_gemm_fp8(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts_fp8", **MANY)
        check(device, random, "masked_fp8", tokens=43, hidden=144, inner=80)


def test_gemm_sorted_fp8(device, random):
    """The experts are wide enough for a sorted copy of the quantised rows."""
    with takes(device, GEMM):
        sizes = {"tokens": 339, "hidden": 264, "inner": 1536, "experts": 2, "top_k": 2}
        check(device, random, "fused_experts_fp8", **sizes)


def test_gemm_clusters(device, random):
    """Each expert has three tiles of rows: two share weights, and the third shares its rows."""
    with takes(device, GEMM):
        sizes = {"tokens": 403, "hidden": 776, "inner": 768, "experts": 2, "top_k": 2}
        check(device, random, "fused_experts", **sizes)
        check(device, random, "fused_experts_fp8", **sizes | {"tokens": 339})


def test_gemm_folded_fp8(device, random):
    """Each expert has two tiles, of 144 and 131 rows."""
    with takes(device, GEMM):
        sizes = {"tokens": 275, "hidden": 648, "inner": 648, "experts": 2, "top_k": 2}
        check(device, random, "fused_experts_fp8", **sizes, dropped=0)


def test_gemm_in_l2(device, random):
    """The first weights are prefetched, and the combine discards 6 MB of outputs."""
    with takes(device, GEMM):
        sizes = {"tokens": 259, "hidden": 4160, "inner": 8, "experts": 13, "top_k": 3}
        check(device, random, "fused_experts", **sizes)


def test_gemm_int8(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts_int8", **MANY)


def test_gemm_int4(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts_int4", **MANY)


def test_gemm_mxfp4(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts_mxfp4", **MANY)


def test_gemm_bf12(device, random):
    with takes(device, GEMM):
        check(device, random, "fused_experts_bf12", **MANY)


def test_gemm_few_rows(device, random):
    """The experts get short tiles, and on sm80 those of quantised weights get narrow warps."""
    with takes(device, GEMM):
        sizes = {"tokens": 259, "hidden": 328, "inner": 72, "top_k": 1}
        check(device, random, "fused_experts_int4", **sizes, experts=7, bias=True)
        check(device, random, "fused_experts_int8", **sizes, experts=17)


def test_training(device, random):
    # The router's gradients have rows of three elements, which only the portable kernels take.
    kernels = MANY_TOKENS, TRAINING_GEMM, GEMM, BACKWARD_GEMM, WEIGHT_GRADIENT, *PORTABLE_STEP
    with takes(device, *kernels, elsewhere=PORTABLE_STEP):
        check(device, random, "layer", True, **MANY | {"hidden": 136, "inner": 72})


def test_weight_gradient(device, random):
    with takes(device, GEMM, WEIGHT_GRADIENT, elsewhere=PORTABLE_STEP):
        for trans_b in (False, True):
            step = gemm_step(random, "bfloat16", [300], [19, 0, 275, 1], 72, 136, trans_b)
            assert_gradients_match_reference("grouped_gemm", "bfloat16", *step)


def test_lora(device, random):
    """One rank fills a part of a K step, and the other more than one."""
    dy, case = experts_step(random, "bfloat16", 211, 328, 136, 3, 2)
    with takes(device, *LORA_STEP, elsewhere=PORTABLE_STEP):
        check_step(dy, adapted(random, case, (16, 72)))


def test_quantized_gradients(device, random):
    dy, case = experts_step(random, "bfloat16", 43, 136, 72, 3, 2)
    for format in FORMATS:
        quantized, exact = quantized_cases(adapted(random, case), format)
        check_step(dy, quantized, exact=exact)


def test_main_grad(device, random):
    """The first pass writes each sum, and the second adds to it."""
    dy, case = experts_step(random, "bfloat16", 211, 264, 136, 3, 2)
    given, matrices = as_parameters(case, ("x", "weights"))
    for matrix in matrices.values():
        matrix.main_grad = None
    kernels = TRAINING_GEMM, GEMM, BACKWARD_GEMM, WEIGHT_GRADIENT
    with takes(device, *kernels, elsewhere=PORTABLE_STEP):
        for _ in range(2):
            ops.fused_experts(**given, fuse_main_grad=True).backward(to_tensor(dy))
    halves = {name: to_numpy(each.main_grad) / 2 for name, each in matrices.items()}
    assert_gradients_close(halves, expected_gradients(dy, case, ("x", "weights")), "bfloat16")


def check_decode(device, random, suffix):
    with takes(device, FEW_TOKENS, DECODE):
        check(
            device, random, f"layer{suffix}", tokens=3, hidden=136, inner=520, experts=3, bias=True
        )
        check(device, random, f"fused_experts{suffix}", tokens=83, hidden=136, inner=72, experts=3)


def test_decode(device, random):
    check_decode(device, random, "")


def test_decode_fp8(device, random):
    check_decode(device, random, "_fp8")


def test_decode_int8(device, random):
    check_decode(device, random, "_int8")


def test_decode_int4(device, random):
    check_decode(device, random, "_int4")


def test_decode_mxfp4(device, random):
    check_decode(device, random, "_mxfp4")


def test_decode_bf12(device, random):
    check_decode(device, random, "_bf12")


def test_decode_grouped_int4(device, random):
    with takes(device, DECODE):
        for sibling, tokens in enumerate((13, 3, 61, 61, 13)):
            sizes = MANY | {"tokens": tokens, "sibling": sibling}
            check(device, random, "fused_experts_int4_g32_zp", **sizes)


def test_gemm_grouped_int4(device, random):
    with takes(device, GEMM):
        for sibling, experts in ((0, 3), (2, 3), (4, 17)):
            sizes = MANY | {"tokens": 259, "experts": experts, "sibling": sibling}
            check(device, random, "fused_experts_int4_g32_zp", **sizes)


def test_fp8_per_output(device, random):
    with takes(device, GEMM, DECODE):
        for tokens in (13, 211):
            check(device, random, "fused_experts_fp8", **MANY | {"tokens": tokens}, sibling=1)


def test_given_routing_and_weight_on_input(device, random):
    logits, ids = normal(random, "float32", 19, 5), random.integers(-1, 6, (19, 3))
    given = {"logits": logits, "top_k": 3, "scoring": "sqrt_softplus", "expert_ids": ids}
    assert_gradients_match_reference("route", "float32", normal(random, "float32", 19, 3), given)
    case = experts_case(random, "bfloat16", 43, 72, 40, 3, 1) | {"weight_on_input": True}
    check_experts(device, "fp8", case)
    assert_gradients_match_reference("fused_experts", "bfloat16", like(random, case["x"]), case)


def test_portable(device, random, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_BACKEND", "portable")
    on_gpu, device = device != "cpu", "portable"
    sizes = {"tokens": 83, "hidden": 75, "inner": 67, "experts": 3}
    with takes(device if on_gpu else "cpu", elsewhere=PORTABLE_STEP):
        check(device, random, "fused_experts", True, **sizes, bias=True)
        check(device, random, "fused_experts", True, dtype="float32", tokens=43, experts=3)
        check(device, random, "router_gemm", tokens=19, hidden=520)
        for format in FORMATS:
            check(device, random, f"fused_experts_{format}", **sizes)


def test_expert_choice(device, random):
    check(device, random, "expert_choice", True, tokens=43, variant=True)
    for length in (43, 1031):  # long sequences are sorted another way
        gate = normal(random, "float32", 2, length, 3)
        weights = call(ops.expert_choice_route, gate, 7)[0]
        assert_rows_close(weights, reference.expert_choice_route(gate, 7)[0])


def test_decode_batch_invariant(device, random):
    for format in (None, "fp8", "int4"):
        case = experts_case(random, "bfloat16", 5, 328, 136, 3, 2, bias=True)
        given, exact = quantized_cases(case, format) if format else (case, case)
        actual = call(ops.fused_experts, **given, batch_invariant=True)
        assert_experts_close(device, format, actual, exact)


def test_exchange(device, random):
    for most in (None, 21):
        check_exchange(random, "bfloat16", 19, 136, 7, 3, 2, most)
        check_exchange(random, "float16", 19, 131, 7, 3, 5, most)
        check_exchange(random, "bfloat16", 19, 144, 7, 3, 3, most, fp8=True)


def test_losses(device, random):
    logits, ids, mask = skewed_case(random, "float32", (3, 11, 5), 2)
    loss, gradient = loss_and_gradient(logits, ids, mask, **WEIGHTS)

    def expected(logits):
        return reference.router_loss(logits, ids, mask=mask, **WEIGHTS)

    np.testing.assert_allclose(loss, expected(logits), 1e-5)
    assert_rows_close(gradient, central_differences(expected, logits))
    bias, load = np.zeros(5, np.float32), reference.count_load(ids, 5)
    moved = call(ops.balance_bias_, bias, load, 0.5)
    assert np.array_equal(moved, reference.balance_bias(bias, load, 0.5))


def test_quantize(device, random):
    x, w = normal(random, "bfloat16", 19, 131), normal(random, "bfloat16", 2, 131, 38)
    for actual, exact in zip(call(ops.quantize_rows, x), reference.quantize_rows(x), strict=True):
        assert_same_bits(actual, exact)
    for format in ALL_FORMATS:
        weight = ops.quantize_weight(to_tensor(w), format, gated=True)
        stored = reference.quantize_weight(w, format, gated=True)
        for actual, exact in zip(weight.stored(), stored, strict=True):
            assert_same_bits(to_numpy(actual), exact)
        expected = reference.dequantize_weight(*stored, format, w.shape, gated=True)
        assert_rows_close(call(weight.dequantize), expected)
