"""Over NCCL, 2 and 4 ranks compute what one process does. They share the GPUs that there are."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import pytest
from support import (
    Graph,
    assert_rows_close,
    assert_same_bits,
    call,
    load,
    normal,
    random_layer,
)
from support.parallel import (
    EVERYTHING,
    assert_batch_invariant,
    assert_joined,
    on_the_cpu,
    split,
    step,
)
from support.quantized import assert_fp8_close
from support.ranks import Ranks

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_tensor

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", [None, "fp8"], ids=["bf16", "fp8"])
each_kind = pytest.mark.parametrize("kind", ["expert_group", "tensor_group"])

HIDDEN, INNER, EXPERTS, TOP_K = SIZES = 272, 512, 8, 3
OPTIONS = EVERYTHING | {"shared_intermediate_size": 512, "dtype": "bfloat16"}
# Each rank's tokens, and the experts among which their ids are drawn if the router does not choose.
CASES = {
    "few_tokens": ((1, 7, 3, 12), None),
    "many_tokens": ((700, 333, 1, 520), None),
    "a_rank_with_no_tokens": ((150, 0, 9, 0), None),
    "no_tokens_at_all": ((0, 0, 0, 0), None),
    "a_rank_that_receives_none": ((40, 200, 5, 17), range(4)),
    "all_to_the_last_rank": ((300, 4, 60, 90), range(6, 8)),
}
REPLAYS, GRAPH_TOKENS = 1000, 24


@pytest.fixture(scope="module", params=[2, 4], ids="{}_ranks".format)
def ranks(request):
    started = Ranks(request.param, on_gpus=True)
    yield started
    started.stop()


def layers(format, **spread):
    """The whole layer and this rank's part."""
    with on_the_cpu() as device:
        whole, state = random_layer(np.random.default_rng(0), SIZES, **OPTIONS)
        part = load(MoELayer(*SIZES, **OPTIONS, **spread), state)
    moved = [layer.to(device) for layer in (whole, part)]
    return [layer.quantize(format) if format else layer for layer in moved]


def inputs_of(tokens, experts):
    random = np.random.default_rng(1)
    inputs = {name: normal(random, "bfloat16", tokens, HIDDEN) for name in ("x", "dy")}
    if experts:
        inputs["expert_ids"] = random.choice(experts, (tokens, TOP_K)).astype(np.int32)
    return inputs


def forward(layer, x, expert_ids=None):
    return layer(x, expert_ids=expert_ids)


def results_of(layer, inputs):
    inputs = dict(inputs)
    dy = inputs.pop("dy")
    with paddle.no_grad():
        inferred = call(forward, layer, *inputs.values())
    return {"inferred": inferred, **step(layer, inputs, dy, forward=forward)}


def assert_outputs_close(format, actual, expected):
    if format:
        assert_fp8_close("gpu", actual, *[expected.astype(np.float64)] * 2)
    else:
        assert_rows_close(actual, expected)


def both_steps(group, kind, format, tokens, experts, **options):
    whole, part = layers(format, **{kind: group}, **options)
    everything = inputs_of(sum(tokens), experts)
    ours = split(everything, tokens)[group.rank] if kind == "expert_group" else everything
    return results_of(part, ours), results_of(whole, everything)


def check_expert_parallel(ranks, format, case, **options):
    tokens, experts = CASES[case]
    arguments = {"kind": "expert_group", "tokens": tokens[: ranks.size], "experts": experts}
    results, (expected, *_) = zip(
        *ranks(both_steps, format=format, **arguments, **options), strict=True
    )
    for name in ("inferred", "y"):
        joined = np.concatenate([each[name] for each in results])
        assert_outputs_close(format, joined, expected.pop(name))
    assert_joined(results, expected, "bfloat16")


@each_format
@pytest.mark.parametrize("case", CASES)
def test_expert_parallel_outputs_and_gradients(ranks, format, case):
    check_expert_parallel(ranks, format, case)


@each_format
@pytest.mark.parametrize("case", ["a_rank_with_no_tokens", "all_to_the_last_rank"])
def test_messages_of_a_fixed_size(ranks, format, case):
    check_expert_parallel(ranks, format, case, max_tokens_per_rank=300)


def invariant_calls(group, format, **options):
    _, part = layers(format, expert_group=group, **options)
    part.batch_invariant = True
    assert_batch_invariant(part, group.rank, "bfloat16")


@each_format
@pytest.mark.parametrize("limit", [None, 400], ids=["any_size", "fixed_size"])
def test_a_token_has_the_same_bits_in_any_batch(ranks, format, limit):
    ranks(invariant_calls, format=format, max_tokens_per_rank=limit)


def slice_of(name, whole, rank, size):
    if name.endswith("w_out"):
        return np.split(whole, size, -2)[rank]
    if name.endswith(("w_in", "b_in")):
        return np.concatenate(np.split(whole, 2 * size, -1)[rank::size], -1)
    return whole


@each_format
@pytest.mark.parametrize(
    "case", ["few_tokens", "many_tokens", "no_tokens_at_all", "all_to_the_last_rank"]
)
def test_tensor_parallel_outputs_and_gradients(ranks, format, case):
    tokens, experts = CASES[case]
    found = ranks(both_steps, kind="tensor_group", format=format, tokens=tokens, experts=experts)
    for rank, (result, expected) in enumerate(found):
        assert result.keys() == expected.keys()
        for name in ("inferred", "y"):
            assert_same_bits(result[name], found[0][0][name])
            assert_outputs_close(format, result[name], expected.pop(name))
        for name, whole in expected.items():
            assert_rows_close(result[name], slice_of(name, whole, rank, ranks.size), "bfloat16")


def graph_batches(seed):
    """Tokens that have more in common are routed more unevenly. Some batches are all padding."""
    random = np.random.default_rng(seed)
    for common in (0, 0.5, 2, 30) * 4:
        x = normal(random, "float32", GRAPH_TOKENS, HIDDEN) + common * normal(
            random, "float32", HIDDEN
        )
        mask = random.random(GRAPH_TOKENS) < random.choice([0, 0.5, 1, 1])
        yield (x / np.hypot(1, common)).astype("bfloat16"), mask


@paddle.no_grad()
def replay(group, kind, format):
    has_own_tokens = kind == "expert_group"
    fixed = {"max_tokens_per_rank": GRAPH_TOKENS + 8} if has_own_tokens else {}
    whole, part = layers(format, **{kind: group}, **fixed)
    seed = group.rank if has_own_tokens else 0
    batches = list(graph_batches(seed))
    eager = [call(part, *batch) for batch in batches]
    expected = [call(whole, *batch) for batch in batches]
    assert_outputs_close(format, np.concatenate(eager), np.concatenate(expected))
    with Graph(part, *batches[0]) as graph:
        # A token's bits may depend on the other ranks' tokens, so all take the same order.
        for index in np.random.default_rng(0).integers(len(batches), size=REPLAYS):
            assert_same_bits(graph.replay(*batches[index]), eager[index])


@each_format
@each_kind
def test_graph_replays_with_changing_routing(ranks, kind, format):
    ranks(replay, kind=kind, format=format)


@paddle.no_grad()
def waits_and_collectives(group, kind, **options):
    _, part = layers(None, **{kind: group}, **options)
    x = to_tensor(inputs_of(9, None)["x"])
    watched = [(paddle.distributed.stream, name) for name in paddle.distributed.stream.__all__]
    calls = []

    def noting(name, function):
        return lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name in [*watched, (paddle.Tensor, "numpy")]:
            stack.enter_context(mock.patch.object(owner, name, noting(name, getattr(owner, name))))
        part(x)
    return calls


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("expert_group", {}, ["all_gather", "numpy", "alltoall_single", "alltoall_single"]),
        ("expert_group", {"max_tokens_per_rank": 9}, ["alltoall_single", "alltoall_single"]),
        ("tensor_group", {}, ["all_reduce"]),
    ],
    ids=["expert_group", "fixed_size", "tensor_group"],
)
def test_the_collectives_of_a_forward(ranks, kind, options, expected):
    assert ranks(waits_and_collectives, kind=kind, **options) == [expected] * ranks.size
