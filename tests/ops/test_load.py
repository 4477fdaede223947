"""The ops that count the experts' load and balance the selection bias."""

import numpy as np
import pytest
from support import Graph, assert_same_bits, call

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor


@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("shape", "experts"), [((0, 2), 4), ((1, 1), 1), ((3, 989, 7), 20), ((111, 128), 4096)], ids=str
)
def test_load_is_added_in_place(device, random, id_dtype, shape, experts):
    ids = random.integers(-1, experts + 1, shape).astype(id_dtype)
    before = np.full(experts, 2**32 - 1, np.int64)  # the next pair carries past 32 bits
    load = to_tensor(before)
    returned = ops.count_load_(load, to_tensor(ids))
    for tensor in (load, returned):
        assert_same_bits(to_numpy(tensor), before + reference.count_load(ids, experts))


@pytest.mark.parametrize(
    ("counts", "signs"),
    [
        ([0, 0, 0], [0, 0, 0]),
        ([1, 2, 3], [1, 0, -1]),
        ([1, 1, 2], [1, 1, -1]),
        ([2**60 + 1, 2**60, 2**60 - 1], [-1, 0, 1]),
    ],
)
def test_bias_moves_against_the_load(device, counts, signs):
    bias, load = to_tensor(np.ones(3, np.float32)), to_tensor(np.array(counts))
    ops.balance_bias_(bias, load, 0.25)
    assert to_numpy(bias).tolist() == [1 + 0.25 * sign for sign in signs]
    assert not to_numpy(load).any()


@pytest.mark.parametrize("experts", [1, 33, 4096])
def test_bias_matches_reference(device, random, experts):
    bias, load = random.standard_normal(experts, np.float32), random.integers(0, 99, experts)
    expected = reference.balance_bias(bias, load, 2**-10).astype(np.float32)
    assert_same_bits(call(ops.balance_bias_, bias, load, 2**-10), expected)


@pytest.mark.gpu
def test_a_cuda_graph_keeps_counting(device, random):
    load, batches = to_tensor(np.zeros(9, np.int64)), random.integers(-1, 9, (3, 999, 4))
    with Graph(lambda ids: ops.count_load_(load, ids), batches[0]) as graph:
        for ids in batches:
            graph.replay(ids)
    assert_same_bits(to_numpy(load), reference.count_load(batches, 9))


def test_bad_input_is_named(device):
    bias, load, ids = np.zeros(4, np.float32), np.zeros(4, np.int64), np.zeros((5, 2), np.int32)
    for op, arguments, message in [
        (ops.count_load_, (bias, ids), "load must be int64"),
        (ops.count_load_, (load.reshape(2, 2), ids), r"load must have shape \[E\]"),
        (ops.count_load_, (load, bias), "expert_ids must be int32"),
        (ops.balance_bias_, (bias.astype(np.float16), load, 0.1), "selection_bias must be float32"),
        (ops.balance_bias_, (bias[:3], load, 0.1), "selection_bias must have shape"),
        (ops.balance_bias_, (bias, load, -0.1), "rate must not be negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(op, *arguments)
