"""A layer spread over several processes computes what one process would on all their tokens."""

import copy
import inspect
import itertools
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from support import assert_rows_close, assert_same_bits, call, load, normal, random_layer, randomize
from support.layers import auto_cast
from support.parallel import EVERYTHING, assert_batch_invariant, assert_joined, split, step
from support.quantized import weight_dtype
from support.ranks import own_group

from paddle_moe import Experts, MoELayer, ShardedExperts
from paddle_moe.distributed import _transport

HIDDEN, INNER = 24, 10


def sharded_step(group, kind, sizes, options, state, shares, forward=None):
    layer = load(kind(*sizes, **options, expert_group=group), state)
    inputs = dict(shares[max(group.rank, 0)])
    dy = inputs.pop("dy")
    return step(layer, inputs, dy, forward=forward)


def check(on_ranks, whole, sizes, options, state, inputs, tokens, forward=None):
    kind = MoELayer if isinstance(whole, MoELayer) else ShardedExperts
    dy = normal(np.random.default_rng(1), inputs["x"].dtype.name, *inputs["x"].shape)
    shares = split({**inputs, "dy": dy}, tokens)
    case = {"sizes": sizes, "options": options, "state": state, "shares": shares}
    results = on_ranks(len(tokens), sharded_step, kind=kind, forward=forward, **case)
    assert_joined(results, step(whole, inputs, dy, forward=forward), dy.dtype.name)
    return results


def check_layer(on_ranks, random, tokens, experts=8, top_k=3, forward=None, **options):
    sizes = HIDDEN, INNER, experts, top_k
    whole, state = random_layer(random, sizes, **options)
    inputs = {"x": normal(random, "float32", sum(tokens), HIDDEN)}
    check(on_ranks, whole, sizes, options, state, inputs, tokens, forward)


def check_experts(on_ranks, random, tokens, expert_ids, experts=8, dtype="float32", **options):
    sizes = HIDDEN, INNER, experts, dtype
    whole = Experts(*sizes, bias=True, **options)
    inputs = {
        "x": normal(random, dtype, sum(tokens), HIDDEN),
        "expert_ids": expert_ids,
        "weights": random.uniform(0.1, 1, expert_ids.shape).astype(np.float32),
    }
    state = randomize(whole, random)
    return check(on_ranks, whole, sizes, {"bias": True, **options}, state, inputs, tokens)


TOKENS = [(7, 19), (0, 5), (1, 0), (4, 0, 9), (3, 11, 1, 6), (0, 9, 0, 2)]


@pytest.mark.parametrize("tokens", TOKENS, ids=str)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_outputs_and_gradients_match_one_process(on_ranks, random, tokens, options):
    check_layer(on_ranks, random, tokens, **options)


@pytest.mark.parametrize(
    ("size", "experts", "top_k"), [(2, 5, 2), (4, 7, 7), (4, 4, 1), (4, 13, 4), (3, 8, 2)]
)
def test_any_number_of_experts(on_ranks, random, size, experts, top_k):
    check_layer(on_ranks, random, (9,) * size, experts, top_k, bias=True)


@pytest.mark.parametrize("tokens", [(6, 5), (0, 5), (2, 3, 4), (3, 0, 4, 5)], ids=str)
@pytest.mark.parametrize("only", [0, 7])
def test_ranks_that_receive_nothing(on_ranks, random, tokens, only):
    expert_ids = np.tile([only, only ^ 1], (sum(tokens), 1))
    results = check_experts(on_ranks, random, tokens, expert_ids)
    idle = results[-1 if only == 0 else 0]
    assert not any(idle[name].any() for name in ("w_in", "w_out", "b_in", "b_out"))


@pytest.mark.parametrize("tokens", [(3, 4), (0, 0), (2, 1, 3), (1, 2, 3, 0)], ids=str)
def test_nobody_has_anything_to_send(on_ranks, random, tokens):
    results = check_experts(on_ranks, random, tokens, np.full((sum(tokens), 2), -1))
    assert not any(array.any() for each in results for array in each.values())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
def test_dropped_and_repeated_ids_in_each_dtype(on_ranks, random, dtype, id_dtype):
    limits = np.iinfo(id_dtype)
    ids = np.array([*range(8), -1, 8, limits.max, limits.min, limits.max // 2 + 2], id_dtype)
    check_experts(on_ranks, random, (9, 3, 12, 7), random.choice(ids, (31, 4)), dtype=dtype)


@pytest.mark.parametrize("tokens", [(30, 20), (10, 0, 25, 15)], ids=str)
@pytest.mark.parametrize("factor", [0.01, 0.7, 1.12, 1e30])
def test_capacity_counts_the_whole_group(on_ranks, random, tokens, factor):
    expert_ids = np.array([random.choice(7, 2, False, np.arange(1, 8) / 28) for _ in range(50)])
    check_experts(on_ranks, random, tokens, expert_ids, experts=7, capacity_factor=factor)


def invariant_calls(group, format):
    sizes, options = (144, 40, 8, 3), EVERYTHING | {"dtype": "float32"}
    _, state = random_layer(np.random.default_rng(0), sizes, **options)
    layer = load(MoELayer(*sizes, **options, batch_invariant=True, expert_group=group), state)
    assert_batch_invariant(layer.quantize(format) if format else layer, group.rank, "float32")


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_token_has_the_same_bits_in_any_batch(on_ranks, format):
    on_ranks(3, invariant_calls, format=format)


def test_batches_with_padding(on_ranks, random):
    sizes = HIDDEN, INNER, 8, 2
    whole, state = random_layer(random, sizes, **EVERYTHING)
    inputs = {"x": normal(random, "float32", 4, 5, HIDDEN), "mask": random.random((4, 5)) < 0.7}
    inputs["mask"][0] = False
    check(on_ranks, whole, sizes, EVERYTHING, state, inputs, (1, 0, 2, 1))


def twice(layer, x):
    return layer(layer(x))


def test_one_layer_after_another(on_ranks, random):
    check_layer(on_ranks, random, (5, 0, 3, 8), forward=twice)


def reentrant(layer, x):
    return recompute(layer, x, preserve_rng_state=False)


def not_reentrant(layer, x):
    return recompute(layer, x, preserve_rng_state=False, use_reentrant=False)


def under_sot(layer, x):
    return paddle.jit.to_static(layer, full_graph=False)(x)


@pytest.mark.skipif(not hasattr(paddle.jit, "marker"), reason="SOT needs Paddle 3")
def test_sot_runs_the_exchange_eagerly(on_ranks, random):
    check_layer(on_ranks, random, (5, 8), forward=under_sot)


@pytest.mark.parametrize("forward", [reentrant, not_reentrant])
def test_recompute(on_ranks, random, forward):
    check_layer(on_ranks, random, (5, 8), forward=forward, recompute=True)


def routed_by_paddle(layer, x):
    weights, expert_ids = paddle.topk(layer.router.logits(x), 2)
    return layer.experts(x, expert_ids, weights)


def test_under_a_router_of_paddles_ops(on_ranks, random):
    check_layer(on_ranks, random, (4, 5), forward=routed_by_paddle)


def case_for_two(random, experts, dy_dtype):
    whole = Experts(HIDDEN, INNER, experts)
    state, dy = randomize(whole, random), normal(random, dy_dtype, 12, HIDDEN)
    inputs = {
        "x": normal(random, "float32", 12, HIDDEN),
        "expert_ids": random.integers(0, experts, (12, 2)),
        "weights": normal(random, "float32", 12, 2),
    }
    return whole, state, inputs, dy, split({**inputs, "dy": dy}, (6, 6))


def step_under_amp(group, level, state, shares):
    layer = load(ShardedExperts(HIDDEN, INNER, 600, expert_group=group), state)
    inputs = dict(shares[group.rank])
    dy = inputs.pop("dy")
    with auto_cast(level, "bfloat16"):
        return step(layer, inputs, dy)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_rounds_neither_ids_nor_routing_weights(on_ranks, random, level):
    """bfloat16 holds only the first 256 integers."""
    whole, state, inputs, dy, shares = case_for_two(random, 600, "bfloat16")
    results = on_ranks(2, step_under_amp, level=level, state=state, shares=shares)
    with auto_cast(level, "bfloat16"):
        expected = step(whole, inputs, dy)
    assert results[0]["y"].dtype == dy.dtype
    assert_joined(results, expected, "bfloat16")
    assert_joined(results, {"weights": expected["weights"]}, "float32")


def step_with_frozen(group, state, shares, frozen):
    layer = load(ShardedExperts(HIDDEN, INNER, 4, expert_group=group), state)
    for name, parameter in layer.named_parameters():
        parameter.stop_gradient = name in frozen[group.rank]
    inputs = dict(shares[group.rank])
    dy = inputs.pop("dy")
    return step(layer, inputs, dy, frozen[group.rank])


@pytest.mark.parametrize(
    "frozen",
    [
        [["x"], []],
        [["x", "weights"], ["x", "weights"]],
        [["x", "weights"], ["x", "weights", "w_in", "w_out"]],
        [["weights", "w_in", "w_out"], ["x", "weights", "w_in", "w_out"]],
    ],
)
def test_ranks_may_want_different_gradients(on_ranks, random, frozen):
    whole, state, inputs, dy, shares = case_for_two(random, 4, "float32")
    results = on_ranks(2, step_with_frozen, state=state, shares=shares, frozen=frozen)
    expected = step(whole, inputs, dy)
    for rank, result in enumerate(results):
        assert result.keys() == expected.keys() - set(frozen[rank])
        for name, array in result.items():
            assert_rows_close(array, np.split(expected[name], 2)[rank])


def rows_sent(group, expert_ids):
    layer = ShardedExperts(HIDDEN, INNER, 8, expert_group=group)
    x = np.repeat(np.arange(len(expert_ids), dtype=np.float32)[:, None], HIDDEN, 1)
    with mock.patch.object(paddle.distributed, "send", wraps=paddle.distributed.send) as send:
        call(layer, x, expert_ids, np.ones(expert_ids.shape, np.float32))
    sent = {}
    for each in send.call_args_list:
        rows, destination = each.args
        # The tokens go first, after a row of no token, and later the results.
        sent.setdefault(destination, rows.numpy()[1:, 0].tolist())
    return sent


def test_a_token_goes_once_to_each_rank(on_ranks):
    expert_ids = np.array([[2, 0, 3], [7, 2, 6], [0, 1, -1], [3, 3, 3]])
    assert on_ranks(4, rows_sent, expert_ids=expert_ids)[0] == {1: [0, 1, 3], 2: [], 3: [1]}


def with_a_nan(group, state, x):
    layer = load(MoELayer(HIDDEN, INNER, 8, 3, expert_group=group), state)
    clean, again = (call(layer, x[group.rank]) for _ in range(2))
    x[0, 2] = np.nan
    return clean, again, call(layer, x[group.rank])


def test_the_same_bits_each_time_and_a_nan_stays_in_its_token(on_ranks, random):
    _, state = random_layer(random, (HIDDEN, INNER, 8, 3))
    results = on_ranks(4, with_a_nan, state=state, x=normal(random, "float32", 4, 6, HIDDEN))
    clean, again, spoilt = (np.concatenate(each) for each in zip(*results, strict=True))
    assert_same_bits(again, clean)
    assert np.isnan(spoilt[2]).all()
    assert_same_bits(np.delete(spoilt, 2, 0), np.delete(clean, 2, 0))


def step_in_subgroups(group, ranks, **case):
    return sharded_step(own_group(ranks), **case)


@pytest.mark.parametrize("ranks", [[[0, 2], [1, 3]], [[0], [1], [2], [3]]], ids=str)
def test_groups_smaller_than_the_world(on_ranks, random, ranks):
    sizes = HIDDEN, INNER, 6, 2
    whole, state = random_layer(random, sizes)
    x, dy = (normal(random, "float32", 10, HIDDEN) for _ in range(2))
    shares = split({"x": x, "dy": dy}, (3, 7) if len(ranks) == 2 else (10,))
    case = {"kind": MoELayer, "sizes": sizes, "options": {}, "state": state, "shares": shares}
    results = on_ranks(4, step_in_subgroups, ranks=ranks, **case)
    expected = step(whole, {"x": x}, dy)
    for members in ranks:
        assert_joined([results[rank] for rank in members], expected, "float32")


def step_through_alltoall(group, **case):
    """Gloo has none, so a stand-in with the signature of Paddle's carries out its contract."""
    signature, calls = inspect.signature(paddle.distributed.stream.alltoall_single), []

    def alltoall_single(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        sent, everything = given["in_tensor"].numpy(), []
        assert sum(given["in_split_sizes"]) == len(sent)
        pieces = np.split(sent, np.cumsum(given["in_split_sizes"])[:-1])
        paddle.distributed.all_gather_object(everything, pieces, given["group"])
        ours = [each[group.rank] for each in everything]
        assert [len(each) for each in ours] == given["out_split_sizes"]
        assert given["out_tensor"].shape[0] == sum(given["out_split_sizes"])
        assert min(given["in_split_sizes"]) > 0  # Paddle 2.6 refuses an empty part.
        given["out_tensor"].set_value(np.concatenate(ours))
        calls.append(given)

    def all_gather(out, values, *args, into_list=paddle.distributed.stream.all_gather, **kwargs):
        if isinstance(out, list):
            return into_list(out, values, *args, **kwargs)
        into_list(parts := [], values, group)
        return out.set_value(paddle.concat(parts))

    with (
        mock.patch.object(type(group), "backend", "NCCL"),
        mock.patch.object(paddle.distributed.stream, "all_gather", all_gather),
        mock.patch.object(paddle.distributed.stream, "alltoall_single", alltoall_single),
    ):
        result = sharded_step(group, **case)
    assert len(calls) == 4  # the tokens and the results, and then their gradients
    return result


def test_a_back_end_with_an_all_to_all(on_ranks, random):
    sizes = HIDDEN, INNER, 8, 1
    whole, state = random_layer(random, sizes)
    x, dy = (normal(random, "float32", 3, HIDDEN) for _ in range(2))
    case = {"kind": MoELayer, "sizes": sizes, "options": {}, "state": state}
    shares = split({"x": x, "dy": dy}, (2, 0, 1, 0))
    results = on_ranks(4, step_through_alltoall, shares=shares, **case)
    assert_joined(results, step(whole, {"x": x}, dy), "float32")


@pytest.mark.parametrize("size", range(2, 34, 2))
def test_every_two_ranks_meet_once(size):
    rounds = np.array([list(_transport.partners(rank, size)) for rank in range(size)])
    for rank, turn in itertools.product(range(size), range(size - 1)):
        assert rounds[rounds[rank, turn], turn] == rank
    assert all(sorted([rank, *rounds[rank]]) == list(range(size)) for rank in range(size))


def quantized_outputs(group, format, state, x):
    layer = MoELayer(HIDDEN, INNER, 7, 2, weight_dtype(format), **EVERYTHING, expert_group=group)
    return call(copy.deepcopy(load(layer, state).quantize(format)), x[group.rank])


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4", "bf12"])
def test_quantised(on_ranks, random, format):
    dtype = weight_dtype(format)
    whole, state = random_layer(random, (HIDDEN, INNER, 7, 2), dtype=dtype, **EVERYTHING)
    x = normal(random, dtype, 2, 9, HIDDEN)
    results = on_ranks(2, quantized_outputs, format=format, state=state, x=x)
    assert_rows_close(np.stack(results), call(whole.quantize(format), x))


def refuse_bad_arguments(group):
    with pytest.raises(ValueError, match="at most one rank for each of the 3 experts, got 4"):
        MoELayer(HIDDEN, INNER, 3, 1, expert_group=group)
    with pytest.raises(ValueError, match="must include this process"):
        others = paddle.distributed.new_group([(group.rank + 1) % 4])
        MoELayer(HIDDEN, INNER, 4, 1, expert_group=others)
    layer = ShardedExperts(HIDDEN, INNER, 4, expert_group=group)
    x, ids = np.ones((3, HIDDEN), np.float32), np.zeros((3, 2), np.int32)
    weights = np.ones((3, 2), np.float32)
    for arguments, message in [
        ((x[:, :5], ids, weights), r"x must have shape \[..., 24\], got \[3, 5\]"),
        ((x, ids[:2], weights[:2]), r"to match x \[3, 24\], got \[2, 2\]"),
        ((x, ids, weights[:, :1]), r"got \[3, 2\] and \[3, 1\]"),
        ((x, weights, weights), "expert_ids must be int32 or int64"),
        ((x.astype(np.float64), ids, weights), "x must be float32"),
        ((x, ids, ids), "weights must be float32"),
        ((x, ids, None), "weights must be a paddle.Tensor"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(layer, *arguments)
    with pytest.raises(NotImplementedError, match="only in eager mode"):
        call(paddle.jit.to_static(layer, full_graph=True), x, ids, weights)


def test_bad_arguments(on_ranks):
    with pytest.raises(TypeError, match="expert_group must be a group .* got list"):
        MoELayer(HIDDEN, INNER, 4, 1, expert_group=[0, 1])
    on_ranks(4, refuse_bad_arguments)


def backward_twice(group):
    layer = MoELayer(HIDDEN, INNER, 4, 2, expert_group=group)
    loss = layer(paddle.ones([3, HIDDEN])).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="an expert_group allows one backward pass"):
        loss.backward()


def test_a_second_backward_pass_is_refused(on_ranks):
    on_ranks(2, backward_twice)


def disagree(group, about):
    odd = {about: group.rank == 1}.get
    hidden, top_k, dtype = 8 + bool(odd("H")), 1 + bool(odd("K")), "float32"
    dtype = "float16" if odd("dtype") else dtype
    layer = MoELayer(hidden, INNER, 4 + bool(odd("E")), top_k, dtype, expert_group=group)
    with paddle.set_grad_enabled(not odd("gradient mode")), pytest.raises(ValueError) as caught:
        call(layer, np.ones((3, hidden), dtype))
    return str(caught.value)


@pytest.mark.parametrize("about", ["H", "K", "E", "dtype", "gradient mode"])
def test_ranks_that_disagree_all_raise_rather_than_hang(on_ranks, about):
    first, second = on_ranks(2, disagree, about=about)
    assert first == second
    assert f"must have the same {about}, got [" in first
