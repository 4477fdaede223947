"""The kernels of a layer that is spread over ranks, in one process."""

import numpy as np
import pytest
from support import assert_rows_close, call, each_dtype, experts_case, gradients, normal
from support.exchange import check_exchange
from support.quantized import assert_experts_close, quantized_cases

from paddle_moe import reference
from paddle_moe._dtypes import to_tensor
from paddle_moe.ops._exchange import forked, plan_exchange, sum_results
from paddle_moe.ops._experts import run_experts

each_size = pytest.mark.parametrize("most", [None, 300], ids=["exact", "fixed"])


@each_size
@each_dtype
@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (1, 1), (37, 131), (290, 264), (9, 7168)])
def test_any_tokens_and_width(device, random, dtype, tokens, hidden, most):
    check_exchange(random, dtype, tokens, hidden, 13, 4, 3, most)


@each_size
@pytest.mark.parametrize(
    ("experts", "top_k", "ranks"), [(5, 1, 1), (8, 2, 8), (64, 8, 8), (300, 6, 300), (128, 128, 40)]
)
def test_any_ranks_and_choices(device, random, experts, top_k, ranks, most):
    check_exchange(
        random, "bfloat16", 280, 16, experts, top_k, ranks, most, weights_dtype="bfloat16"
    )


@each_size
@pytest.mark.parametrize(("tokens", "hidden"), [(0, 16), (33, 144), (70, 7168)])
def test_fp8(device, random, tokens, hidden, most):
    check_exchange(random, "bfloat16", tokens, hidden, 16, 8, 4, most, fp8=True)


def test_many_tokens(device, random):
    check_exchange(random, "float16", 9000, 64, 64, 8, 16)


def test_a_fork_sums_the_gradients_that_come(device, random):
    x, dy = (normal(random, "bfloat16", 5, 24) for _ in range(2))
    plan = plan_exchange(
        to_tensor(np.zeros((5, 1), np.int32)), num_experts=1, ranks=1, max_tokens_per_rank=5
    )

    def two_of_three(x):
        first, _, third = forked([x, x, x])
        return sum_results(first, plan, third)

    assert_rows_close(gradients(two_of_three, [x], dy)[0], 2 * dy.astype(np.float64))


def local_experts(activation, limits, **inputs):
    settings = {"activation": activation, "fuse_main_grad": False}
    return run_experts(inputs, settings | limits, None, None)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 5, 100, 700])
def test_a_rank_may_hold_fewer_experts_than_a_token_chooses(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 144, 72, 2, 2, bias=True)
    case["expert_ids"] = ids = random.integers(-3, 5, (tokens, 6))
    case["weights"] = random.uniform(0.1, 1, ids.shape).astype(np.float32)
    given, exact = quantized_cases(case, format) if format else (case, case)
    limits = {"most_pairs": max(int(((ids >= 0) & (ids < 2)).sum()), 1)}
    assert_experts_close(device, format, call(local_experts, limits=limits, **given), exact)


def test_the_experts_take_a_capacity(device, random):
    case = experts_case(random, "bfloat16", 60, 64, 72, 4, 2)
    actual = call(local_experts, limits={"expert_capacity": 15}, **case)
    assert_rows_close(actual, reference.fused_experts(**case, capacity_factor=0.5))
