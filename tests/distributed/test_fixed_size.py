"""What an expert-parallel call sends and when, with and without `max_tokens_per_rank`."""

import copy
from unittest import mock

import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_bits, call, load, normal, random_layer
from support.parallel import EVERYTHING, assert_joined, split, step

from paddle_moe import MoELayer, ShardedExperts, ops
from paddle_moe.distributed import _dispatch, _exchange

HIDDEN = 144
SIZES = HIDDEN, 10, 8, 3


def fixed_step(group, state, shares):
    layer = load(MoELayer(*SIZES, **EVERYTHING, expert_group=group, max_tokens_per_rank=9), state)
    ours = shares[group.rank]
    return step(layer, {"x": ours["x"]}, ours["dy"])


@pytest.mark.parametrize("tokens", [(9, 9), (0, 0), (4, 0, 9), (3, 9, 0, 6)], ids=str)
def test_a_fixed_size_matches_one_process(on_ranks, random, tokens):
    whole, state = random_layer(random, SIZES, **EVERYTHING)
    x, dy = (normal(random, "float32", sum(tokens), HIDDEN) for _ in range(2))
    results = on_ranks(
        len(tokens), fixed_step, state=state, shares=split({"x": x, "dy": dy}, tokens)
    )
    assert_joined(results, step(whole, {"x": x}, dy), "float32")


def events_of(layer, x):
    """y, and in order the collectives, with the bytes of a row, and the shared expert's call."""
    events = []

    def noting(owner, name, describe):
        function = getattr(owner, name)

        def noted(*args, **kwargs):
            events.append(describe(*args))
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, noted)

    with (
        noting(_dispatch, "all_gather", lambda *_: "counts"),
        noting(_exchange, "all_to_all", lambda _, rows, *__: rows.shape[1] * rows.element_size()),
        noting(_exchange.Exchange, "finish", lambda _: "wait"),
        noting(ops, "shared_expert", lambda *_: "shared"),
    ):
        return call(layer, x), events


def traffic(group, state, x, formats, most=None, recording=False, **options):
    layer = MoELayer(*SIZES, "bfloat16", **EVERYTHING, **options, expert_group=group)
    layer = load(layer, state)
    layer = layer.quantize(formats[group.rank]) if formats[group.rank] else layer
    layer.max_tokens_per_rank = most
    if recording:
        layer.router.weight.stop_gradient = False
    with paddle.set_grad_enabled(recording):
        return events_of(layer, x[group.rank])


# 288 bytes of x, or 144 and two scales; 24 of ids and weights; and padding to a multiple of 64.
WIDE, NARROW, RESULT = 320, 192, 288


@pytest.mark.parametrize("most", [None, 7])
@pytest.mark.parametrize(
    ("format", "options", "row_bytes"),
    [
        (None, {}, WIDE),
        ("int8", {}, WIDE),
        ("fp8", {}, NARROW),
        ("fp8_ue8m0", {}, NARROW),
        ("fp8_per_output", {}, NARROW),
        ("fp8", {"weight_on_input": True}, WIDE),
    ],
)
def test_the_messages_of_a_forward(on_ranks, random, most, format, options, row_bytes):
    whole, state = random_layer(random, SIZES, dtype="bfloat16", **EVERYTHING, **options)
    x = normal(random, "bfloat16", 2, 5, HIDDEN)
    results = on_ranks(2, traffic, state=state, x=x, formats=[format] * 2, most=most, **options)
    outputs, events = zip(*results, strict=True)
    assert_rows_close(np.stack(outputs), call(whole.quantize(format) if format else whole, x))
    expected = ["counts"] * (most is None) + [row_bytes, "shared", "wait", RESULT]
    assert events == (expected, expected)


@pytest.mark.parametrize(
    ("formats", "recording"),
    [(["fp8", "fp8"], True), (["fp8", None], False), (["fp8", "fp8_ue8m0"], False)],
)
def test_x_stays_wide_if_any_rank_needs_it_so(on_ranks, random, formats, recording):
    _, state = random_layer(random, SIZES, dtype="bfloat16", **EVERYTHING)
    x = normal(random, "bfloat16", 2, 5, HIDDEN)
    results = on_ranks(2, traffic, state=state, x=x, formats=formats, recording=recording)
    assert [events[1] for _, events in results] == [WIDE, WIDE]


def refusals(group):
    layer = MoELayer(*SIZES, expert_group=group, max_tokens_per_rank=5)
    x = np.ones((2, 3, HIDDEN), np.float32)
    with pytest.raises(ValueError, match="x has 6 tokens, but max_tokens_per_rank is 5"):
        call(layer, x)
    with pytest.raises(ValueError, match="cannot be combined with capacity_factor"):
        layer.capacity_factor = 1.0
    with pytest.raises(ValueError, match="cannot be combined with capacity_factor"):
        ShardedExperts(*SIZES[:3], expert_group=group, capacity_factor=1, max_tokens_per_rank=5)
    for bad in (0, -1, 2.5, "5"):
        with pytest.raises((ValueError, TypeError), match="max_tokens_per_rank must be"):
            layer.max_tokens_per_rank = bad
    assert copy.deepcopy(layer).experts.max_tokens_per_rank == 5 and layer.capacity_factor is None

    layer.max_tokens_per_rank = 6
    fixed = call(layer, x)
    layer.max_tokens_per_rank = None
    assert_same_bits(call(layer, x), fixed)
    with (
        mock.patch.object(_dispatch, "is_capturing", lambda: True),
        pytest.raises(RuntimeError, match="needs max_tokens_per_rank in a CUDA graph"),
    ):
        call(layer, x)


def test_refusals(on_ranks):
    with pytest.raises(ValueError, match="max_tokens_per_rank needs an expert_group"):
        MoELayer(*SIZES, max_tokens_per_rank=5)
    with pytest.raises(AttributeError, match="max_tokens_per_rank would have no effect"):
        MoELayer(*SIZES).max_tokens_per_rank = 5
    on_ranks(2, refusals)
