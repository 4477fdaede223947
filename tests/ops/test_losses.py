import functools

import numpy as np
import paddle
import pytest
from support import Graph, assert_rows_close, assert_same_bits, call, each_dtype
from support.losses import WEIGHTS, central_differences, loss_and_gradient, skewed_case

from paddle_moe import ops, reference

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])


@each_dtype
@each_scoring
@pytest.mark.parametrize(
    ("shape", "top_k"),
    [((19, 1), 1), ((1111, 20), 3), ((3, 601, 160), 10), ((2, 3, 1, 7), 2), ((2, 9, 4096), 128)],
    ids=str,
)
def test_losses_match_reference(device, random, dtype, scoring, shape, top_k):
    logits, ids, mask = skewed_case(random, dtype, shape, top_k)
    for name, arguments, options in [
        ("load_balance_loss", (logits, ids), {"scoring": scoring}),
        ("sequence_loss", (logits, ids.astype(np.int64)), {"scoring": scoring}),
        ("z_loss", (logits,), {}),
        ("router_loss", (logits, ids), {"scoring": scoring, **WEIGHTS}),
    ]:
        for given in (None, mask):
            loss = call(getattr(ops, name), *arguments, mask=given, **options)
            assert (loss.dtype, loss.shape) == (np.float32, ())
            expected = getattr(reference, name)(*arguments, mask=given, **options)
            assert loss == pytest.approx(expected, rel=1e-5), name


@each_scoring
def test_values_when_balanced_and_when_collapsed(device, scoring):
    logits, ids = np.zeros((2, 4, 8), np.float32), np.arange(16).reshape(2, 4, 2) % 8
    assert call(ops.load_balance_loss, logits, ids, scoring=scoring) == pytest.approx(2)
    assert call(ops.sequence_loss, logits, ids, scoring=scoring) == pytest.approx(1)
    assert call(ops.z_loss, logits) == pytest.approx(np.log(8) ** 2)
    # Each sequence keeps to one expert of two, which only the sequence loss minds.
    logits = np.array([[[0, -np.inf]] * 3, [[-np.inf, 0]] * 3], np.float32)
    ids = np.array([[[0]] * 3, [[1]] * 3])
    assert call(ops.load_balance_loss, logits, ids, scoring=scoring) == pytest.approx(1)
    assert call(ops.sequence_loss, logits, ids, scoring=scoring) == pytest.approx(2)


@each_dtype
@each_scoring
@pytest.mark.parametrize(
    "weights", [{"balance": 1.0}, {"sequence": 1.0}, {"z": 1.0}, WEIGHTS], ids=str
)
def test_gradient_matches_central_differences(device, random, dtype, scoring, weights):
    logits, ids, mask = skewed_case(random, dtype, (3, 4, 37), 3)
    options = {"scoring": scoring, **weights}
    _, gradient = loss_and_gradient(logits, ids, mask, d_loss=64, **options)
    loss = functools.partial(reference.router_loss, expert_ids=ids, mask=mask, **options)
    assert gradient.dtype == logits.dtype
    assert_rows_close(gradient, 64 * central_differences(loss, logits))


@each_scoring
def test_padding_is_left_out_whatever_it_holds(device, random, scoring):
    logits, ids, mask = skewed_case(random, "float32", (700, 12), 3)
    options = {"scoring": scoring, **WEIGHTS}
    loss, gradient = loss_and_gradient(logits[mask], ids[mask], **options)
    logits[~mask] = np.nan
    by_mask = loss_and_gradient(logits, ids, mask, **options)
    by_ids = loss_and_gradient(logits, np.where(mask[:, None], ids, [-1, 12, 2**30]), **options)
    for padded_loss, padded_gradient in (by_mask, by_ids):
        assert padded_loss == pytest.approx(loss, rel=1e-6)
        assert_same_bits(padded_gradient[mask], gradient)
        assert not padded_gradient[~mask].any()


def test_a_token_may_lack_some_of_its_experts(device, random):
    logits, ids, _ = skewed_case(random, "float32", (3, 50, 12), 3)
    ids[random.random(ids.shape) < 0.5] = -1
    expected = reference.router_loss(logits, ids, **WEIGHTS)
    assert call(ops.router_loss, logits, ids, **WEIGHTS) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3), (2, 3)], ids=str)
def test_no_real_tokens_give_zero(device, shape):
    logits, ids = np.ones((*shape, 4), np.float32), np.zeros((*shape, 2), np.int32)
    loss, gradient = loss_and_gradient(logits, ids, np.zeros(shape, bool), **WEIGHTS)
    assert loss == 0
    assert_same_bits(gradient, np.zeros_like(logits))


@each_scoring
@pytest.mark.parametrize("offset", [-200, 200])
def test_logits_far_from_zero(device, random, scoring, offset):
    logits, ids, _ = skewed_case(random, "float32", (2, 19, 8), 2)
    logits += offset
    loss, gradient = loss_and_gradient(logits, ids, scoring=scoring, balance=1.0)
    assert loss == pytest.approx(reference.load_balance_loss(logits, ids, scoring=scoring), 1e-5)
    assert np.isfinite(gradient).all()


def test_fault_losses_repeat_bit_for_bit(device, random):
    case = skewed_case(random, "bfloat16", (4, 1024, 64), 8)
    first = loss_and_gradient(*case, **WEIGHTS)
    for _ in range(20):
        for actual, expected in zip(loss_and_gradient(*case, **WEIGHTS), first, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.gpu
def test_loss_in_a_cuda_graph(device, random):
    function = functools.partial(ops.router_loss, **WEIGHTS)
    cases = [skewed_case(random, "float32", (3, 300, 20), 4)[:2] for _ in range(3)]
    with Graph(function, *cases[0]) as graph:
        for case in cases:
            assert_same_bits(graph.replay(*case), call(function, *case))


def all_losses(logits, ids, mask):
    return ops.router_loss(logits, ids, mask=mask, **WEIGHTS)


def z_loss_alone(logits, ids, mask):
    return ops.z_loss(logits)


@pytest.mark.parametrize("eager", [all_losses, z_loss_alone])
def test_loss_under_to_static_with_unknown_sizes(random, eager):
    specs = [([None, None, 6], "float32"), ([None, None, 2], "int32"), ([None, None], "bool")]
    specs = [paddle.static.InputSpec(*spec) for spec in specs]
    specs[0].stop_gradient = False
    static = paddle.jit.to_static(eager, input_spec=specs, full_graph=True)
    for shape in [(2, 5, 6), (3, 11, 6)]:
        case = skewed_case(random, "float32", shape, 2)
        results = (loss_and_gradient(*case, function=each) for each in (static, eager))
        for actual, expected in zip(*results, strict=True):
            assert actual.shape == expected.shape
            assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((5, 4))}, ValueError, "logits must be float32"),
        ({"logits": np.zeros((5, 4097), np.float32)}, ValueError, "number of experts"),
        ({"expert_ids": None}, ValueError, "expert_ids must be given"),
        ({"expert_ids": np.zeros((4, 2), np.int32)}, ValueError, "expert_ids must have shape"),
        ({"expert_ids": np.zeros((5, 2), np.float32)}, ValueError, "expert_ids must be int32"),
        ({"mask": np.ones(4, bool)}, ValueError, "mask must have an entry"),
        ({"mask": np.ones(5, np.float32)}, ValueError, "mask must be bool"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of"),
        ({"z": float("nan")}, ValueError, "z must be finite"),
        ({"sequence": "1"}, TypeError, "sequence must be a number"),
    ],
)
def test_bad_input_is_named(device, change, error, message):
    good = {"logits": np.zeros((5, 4), np.float32), "expert_ids": np.zeros((5, 2), np.int32)}
    with pytest.raises(error, match=message):
        call(ops.router_loss, **{**good, "balance": 1.0, **change})
