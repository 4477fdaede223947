"""The backward on drawn sizes, and on sizes that give each GPU block many short tiles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backward import SMOOTH_ACTIVATIONS, assert_gradients_match_reference, experts_step

# In a few features rounding does not average out, and no tolerance holds for every draw.
widths = st.integers(4, 70).map(lambda n: 8 * n)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["float16", "bfloat16"]),
    sizes=st.tuples(st.integers(16, 500), widths, widths, st.integers(4, 12), st.integers(1, 4)),
    activation=st.sampled_from(SMOOTH_ACTIVATIONS),
    bias=st.booleans(),
    recompute=st.booleans(),
)
def test_fused_experts(device, seed, dtype, sizes, activation, bias, recompute):
    random = np.random.default_rng(seed)
    dy, case = experts_step(random, dtype, *sizes, activation=activation, bias=bias)
    case["expert_ids"][random.random(case["expert_ids"].shape) < 0.1] = -1
    assert_gradients_match_reference("fused_experts", dtype, dy, case, recompute=recompute)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_many_small_experts(device, random, activation):
    """Two depth steps a tile is the least, and wraps the Hopper kernels' queues most often."""
    dy, case = experts_step(random, "bfloat16", 3000, 64, 48, 2000, 8, activation=activation)
    case["expert_ids"] = (case["expert_ids"] + 7 * np.arange(3000)[:, None] % 1500) % 2000
    assert_gradients_match_reference("fused_experts", "bfloat16", dy, case)
