"""Each op against the reference on drawn sizes and dtypes, with dropped ids and empty experts."""

from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    experts_case,
    gradients,
    normal,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_tensor

widths = st.integers(1, 40).map(lambda n: 8 * n) | st.integers(1, 150)


@dataclass
class Case:
    seed: int
    dtype: str
    id_dtype: str
    tokens: int
    hidden: int
    experts: int
    top_k: int
    dropped: float

    def __post_init__(self):
        self.random = random = np.random.default_rng(self.seed)
        self.top_k = min(self.top_k, self.experts)
        pairs = self.tokens, self.top_k
        ids = random.choice(random.integers(0, self.experts, self.experts), pairs)
        no_expert = random.choice([-1, -99, 4096, 2**30], pairs)
        self.ids = np.where(random.random(pairs) < self.dropped, no_expert, ids).astype(
            self.id_dtype
        )
        self.weights = random.uniform(0.1, 1, pairs).astype(np.float32)
        self.x = self.normal(self.tokens, self.hidden)

    def normal(self, *shape, scale=1.0):
        return normal(self.random, self.dtype, *shape, scale=scale)


cases = st.builds(
    Case,
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(list(FLOATS)),
    id_dtype=st.sampled_from(["int32", "int64"]),
    tokens=st.integers(0, 300),
    hidden=widths,
    experts=st.integers(1, 70),
    top_k=st.integers(1, 10) | st.just(40),
    dropped=st.sampled_from([0, 0.2, 1]),
)


@given(cases, st.none() | st.integers(-1, 700))
def test_permute_and_its_gradient(device, case, limit):
    rows, row_id_map = reference.permute(case.x, case.ids, limit)
    for actual, expected in zip(
        call(ops.permute, case.x, case.ids, limit), (rows, row_id_map), strict=True
    ):
        assert_same_bits(actual, expected)
    dy = case.normal(*rows.shape)
    (dx,) = gradients(lambda x: ops.permute(x, to_tensor(case.ids), limit)[0], [case.x], dy)
    assert_rows_close(dx, reference.unpermute(dy, row_id_map, top_k=case.top_k))


@given(cases, st.none() | st.integers(1, 700))
def test_unpermute_and_its_gradients(device, case, limit):
    rows, row_id_map = reference.permute(case.x, case.ids, limit)
    rows, dy, on_device = (
        case.normal(*rows.shape),
        case.x,
        to_tensor(row_id_map.astype(case.id_dtype)),
    )
    assert_matches_reference("unpermute", rows, row_id_map, case.weights)
    actual = gradients(lambda y, p: ops.unpermute(y, on_device, p), [rows, case.weights], dy)
    for each, expected in zip(
        actual, reference.unpermute_backward(dy, rows, row_id_map, case.weights), strict=True
    ):
        assert_rows_close(each, expected)

    assert_matches_reference("unpermute", rows, row_id_map, top_k=case.top_k)
    (d_rows,) = gradients(lambda y: ops.unpermute(y, on_device, top_k=case.top_k), [rows], dy)
    assert_rows_close(
        d_rows, reference.unpermute_backward(dy, rows, row_id_map, np.ones_like(case.weights))[0]
    )


@given(cases, st.booleans())
def test_gating_scatter_and_gather(device, case, normalize):
    logits, mask = (
        case.normal(case.tokens, case.experts),
        case.random.random(case.tokens) >= case.dropped,
    )
    counts, scores, ids, offsets = call(ops.top_k_gating, logits, case.top_k, mask)
    expected = reference.top_k_gating(logits, case.top_k, mask)
    np.testing.assert_allclose(scores, expected[1], rtol=1e-5)
    for actual, exact in zip((counts, ids, offsets), (expected[0], *expected[2:]), strict=True):
        assert_same_bits(actual, exact)

    arguments = [each.astype(case.id_dtype) for each in (counts, ids, offsets)]
    rows, ends, slots = call(ops.moe_scatter, case.x, *arguments)
    expected = reference.moe_scatter(case.x, *arguments)
    assert_same_bits(rows[: ends[-1]], expected[0][: ends[-1]])
    assert_same_bits(ends, expected[1])
    assert_same_bits(slots, expected[2])
    slots[case.ids < 0] = -1
    assert_matches_reference("moe_gather", case.normal(*rows.shape), scores, slots, normalize)


@given(cases, st.integers(0, 220), widths, st.booleans())
def test_masked_layout(device, case, capacity, columns, trans_b):
    rows, counts, positions = call(
        ops.moe_deepgemm_permute, case.x, case.ids, case.experts, capacity
    )
    expected = reference.moe_deepgemm_permute(case.x, case.ids, case.experts, capacity)
    used = np.arange(capacity) < counts[:, None]
    assert_same_bits(rows[used], expected[0][used])
    assert_same_bits(counts, expected[1])
    assert_same_bits(positions, expected[2])

    shape = (columns, case.hidden) if trans_b else (case.hidden, columns)
    w = case.normal(case.experts, *shape, scale=case.hidden**-0.5)
    y = call(ops.masked_grouped_gemm, rows, w, counts.astype(case.id_dtype), trans_b)
    assert_rows_close(y[used], reference.masked_grouped_gemm(rows, w, counts, trans_b)[used])
    assert_matches_reference("moe_deepgemm_depermute", y, positions, case.ids, case.weights)


@given(cases, st.integers(1, 9))
def test_router_gemm(device, case, depth_factor):
    x = case.normal(case.tokens * depth_factor, case.hidden * depth_factor)
    weights = case.normal(case.experts, x.shape[1], scale=x.shape[1] ** -0.5)
    assert_rows_close(
        call(ops.router_gemm, x, weights, "float32"), reference.router_gemm(x, weights)
    )


def draw_experts(case, inner, activation, bias):
    sizes = (
        0,
        max(case.hidden, 16),
        max(inner, 16),
        case.experts,
        1,
    )  # rounding averages out from 16
    drawn = experts_case(case.random, case.dtype, *sizes, activation, bias)
    return [drawn[name] for name in ("w_in", "w_out", "b_in", "b_out")]


@given(cases, widths, st.sampled_from(ACTIVATIONS), st.booleans())
def test_fused_experts(device, case, inner, activation, bias):
    experts = draw_experts(case, inner, activation, bias)
    x = case.normal(case.tokens, experts[0].shape[1])
    assert_matches_reference("fused_experts", x, case.ids, case.weights, *experts, activation)


@given(
    cases,
    st.integers(1, 3),
    st.integers(0, 40),
    widths,
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
)
def test_expert_choice(device, case, sequences, capacity, inner, activation, residual):
    experts = draw_experts(case, inner, activation, residual)
    x = case.normal(sequences, case.tokens, experts[0].shape[1])
    gate = normal(case.random, "float32", sequences, case.tokens, case.experts)
    mask = case.random.random((sequences, case.tokens)) >= case.dropped
    weights, _ = call(ops.expert_choice_route, gate, capacity, mask)
    np.testing.assert_allclose(
        weights, reference.expert_choice_route(gate, capacity, mask)[0], 2e-6
    )
    options = {"activation": activation, "capacity": capacity, "mask": mask, "residual": residual}
    assert_matches_reference("expert_choice", x, gate, *experts, **options)
