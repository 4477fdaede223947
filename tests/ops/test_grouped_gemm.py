import numpy as np
import paddle
import pytest
from support import (
    ACTIVATIONS,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    normal,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

each_layout = pytest.mark.parametrize("trans_b", [False, True])


def operands(random, dtype, counts, depth, columns, trans_b=False, spare_rows=0):
    shape = (columns, depth) if trans_b else (depth, columns)
    x = normal(random, dtype, sum(counts) + spare_rows, depth)
    return x, normal(random, dtype, len(counts), *shape, scale=depth**-0.5), np.array(counts)


def test_example(device):
    x = np.array([[10], [20], [20], [30], [10], [30]], np.float32)
    w = np.array([1, 2, 3], np.float32).reshape(3, 1, 1)
    y = call(ops.grouped_gemm, x, w, np.array([2, 2, 2], np.int32))
    assert y.ravel().tolist() == [10, 20, 40, 60, 30, 90]


@each_dtype
@each_layout
@pytest.mark.parametrize(
    ("depth", "columns"), [(8, 8), (64, 256), (72, 264), (136, 56), (520, 584), (19, 111), (24, 7)]
)
def test_ragged_edges(device, random, dtype, trans_b, depth, columns):
    counts = [0, 1, 19, 0, 111, 193, 15, 417, 0]
    x, w, counts = operands(random, dtype, counts, depth, columns, trans_b, spare_rows=5)
    x[-5:] = np.nan
    w[counts == 0] = np.nan
    y = assert_matches_reference("grouped_gemm", x, w, counts, trans_b)
    assert not y[-5:].any()


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_tile_width(device, random, dtype, trans_b):
    counts = [*range(1, 200, 7), *range(16, 209, 16), 3300]
    assert_matches_reference(
        "grouped_gemm", *operands(random, dtype, counts, 72, 520, trans_b), trans_b
    )


@each_dtype
@each_layout
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_and_activation(device, random, dtype, trans_b, activation):
    x, w, counts = operands(random, dtype, [33, 0, 190], 200, 2 * 136, trans_b)
    bias = normal(random, dtype, 3, 2 * 136, scale=4)  # large enough to reach the clamps
    assert_matches_reference("grouped_gemm", x, w, counts, trans_b, bias, activation)


@pytest.mark.parametrize("experts", [1, 31, 32, 33, 4096])
def test_many_experts(device, random, experts):
    counts = random.poisson(0.4, experts)
    counts[-1] = 3
    assert_matches_reference("grouped_gemm", *operands(random, "bfloat16", counts, 16, 24))


@pytest.mark.parametrize("spare_rows", [0, 9])
def test_no_rows(device, random, spare_rows):
    y = call(ops.grouped_gemm, *operands(random, "bfloat16", [0, 0], 16, 24, spare_rows=spare_rows))
    assert y.shape == (spare_rows, 24) and not y.any()


def test_float32_is_not_rounded_to_tf32(device):
    x = np.full((4, 32), 1 + 2**-20, np.float32)
    y = call(ops.grouped_gemm, x, np.eye(32, dtype=np.float32)[None], np.array([4]))
    assert_same_bits(y, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_matches_numpy(device, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(FLOATS[dtype]).reshape(-1, 1)
    x = x[np.abs(x.astype(np.float32)) > 1e-30].reshape(-1, 1)  # tensor cores may flush the rest
    w = np.array([[[1, 1.5, 0.3, 1e-3]]], FLOATS[dtype])
    with np.errstate(over="ignore"):
        expected = (x.astype(np.float32) * w[0].astype(np.float32)).astype(FLOATS[dtype])
    assert_same_bits(call(ops.grouped_gemm, x, w, np.array([len(x)])), expected)


def test_counts_on_the_cpu(device, random):
    x, w, counts = operands(random, "bfloat16", [5, 0, 12], 16, 24)
    y = ops.grouped_gemm(to_tensor(x), to_tensor(w), to_tensor(counts, paddle.CPUPlace()))
    assert_rows_close(to_numpy(y), reference.grouped_gemm(x, w, counts))


@pytest.mark.parametrize(
    ("counts", "message"),
    [([4, 5], "at most the 8 rows"), ([-1, 3], "not be negative"), ([2**62, 2**62], "at most")],
)
def test_invalid_counts_are_marked_or_refused(device, random, monkeypatch, counts, message):
    x, w, _ = operands(random, "bfloat16", [4, 4], 16, 24)
    if device != "cpu":
        assert np.isnan(call(ops.grouped_gemm, x, w, np.array(counts)).astype(np.float32)).all()
        monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        call(ops.grouped_gemm, x, w, np.array(counts))


def test_fault_unaligned_rows(device):
    x, w = np.ones((8, 1025), np.float16), np.ones((4, 1025, 512), np.float16)
    assert (call(ops.grouped_gemm, x, w, np.array([2, 2, 2, 2])) == 1025).all()
