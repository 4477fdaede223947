"""Faults that other MoE libraries shipped in one op, looked for in all that they could touch."""

from functools import partial

import numpy as np
import paddle
import pytest
from support import (
    Graph,
    assert_rows_close,
    assert_same_bits,
    busy_side_stream,
    call,
    multiplying_experts,
    normal,
)
from support.backward import (
    assert_gradients_close,
    assert_same_gradients,
    backward,
    forward_and_backward,
    upload,
)
from support.catalogue import NAMES, TRAINABLE, Setting, as_rows, assert_right, draw, like
from support.losses import WEIGHTS, loss_and_gradient, skewed_case
from support.quantized import FORMATS, quantized_cases

from paddle_moe import MoELayer, ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

each_op = pytest.mark.parametrize("name", NAMES)
each_trainable_op = pytest.mark.parametrize("name", TRAINABLE)
each_format_or_none = pytest.mark.parametrize("format", [None, *FORMATS])
# On Hopper, few tokens and many run different kernels.
each_path = pytest.mark.parametrize("tokens", [9, 270], ids=["few", "many"])
each_missing_id = pytest.mark.parametrize("none", [-1, 4, 2**30, 2**32 + 1])


def is_float(array):
    return array.dtype.name in FLOATS


def repeated(arrays, times):
    return {name: array.repeat(times, axis=0) for name, array in arrays.items()}


@each_op
def test_fault_more_tokens_than_a_grid_axis_holds(device, random, name):
    case = draw(name, random, tokens=257, hidden=32, inner=32, experts=3)
    y = case.forward(**repeated(case.batch(), 256))
    assert_right(device, y, [each.repeat(256, axis=0) for each in case.expected()])


@each_trainable_op
def test_fault_more_tokens_than_a_grid_axis_holds_in_the_backward(device, random, name):
    case = draw(name, random, tokens=257, hidden=32, inner=32, experts=4)
    dy = like(random, case.forward())
    expected = {
        key: gradient.repeat(256, axis=0) if key in case.batch() else 256 * gradient
        for key, gradient in case.reference_gradients(dy, **case.arguments).items()
    }
    found = case.backward(dy.repeat(256, axis=0), **repeated(case.batch(), 256))
    assert_gradients_close(found, expected, case.dtype)


def test_fault_more_sequences_than_a_grid_axis_holds(device, random):
    logits, ids, mask = skewed_case(random, "float32", (257, 3, 4), 2)
    many = [each.repeat(256, axis=0) for each in (logits, ids, mask)]
    loss, gradient = loss_and_gradient(*many, **WEIGHTS)
    np.testing.assert_allclose(loss, reference.router_loss(logits, ids, mask=mask, **WEIGHTS), 1e-5)
    assert_rows_close(256 * gradient[255::256], loss_and_gradient(logits, ids, mask, **WEIGHTS)[1])
    token_ids = call(ops.expert_choice_route, many[0], 2)[1]
    assert np.array_equal(token_ids, reference.expert_choice_route(logits, 2)[1].repeat(256, 0))


@pytest.mark.parametrize("name", [name for name in NAMES if "shared" not in name])
@pytest.mark.parametrize("experts", [1, 3, 20, 160, 512])
def test_fault_any_number_of_experts(device, random, name, experts):
    for tokens, top_k in ((19, min(experts, 10)), (270, 1), (270, min(experts, 10))):
        sizes = {"hidden": 32, "inner": 32, "experts": experts, "top_k": top_k}
        draw(name, random, tokens=tokens, **sizes).check(device)


@each_trainable_op
@pytest.mark.parametrize("experts", [3, 20, 160, 512])
def test_fault_any_number_of_experts_in_the_backward(device, random, name, experts):
    sizes = {"hidden": 32, "inner": 32, "experts": experts, "top_k": min(experts, 10)}
    case = draw(name, random, dtype="float16", skew=0, **sizes)
    case.check_gradients(like(random, case.forward()))


@each_op
@each_path
@pytest.mark.parametrize(("hidden", "inner"), [(1025, 64), (64, 1025)])
def test_fault_unaligned_rows(device, random, name, tokens, hidden, inner):
    case = draw(name, random, dtype="float16", tokens=tokens, hidden=hidden, inner=inner, experts=3)
    y = case.check(device)
    if name in TRAINABLE and tokens > 100:
        case.check_gradients(like(random, y))


@pytest.mark.parametrize("name", ["fused_experts", "layer", "permute", "scatter", "masked"])
def test_fault_empty_experts_get_zero_gradients(device, random, name):
    case = draw(name, random, top_k=1, one_expert=True, dropped=0, bias=True)
    found = case.backward(like(random, case.forward()))
    stacks = [each for key, each in found.items() if key.removeprefix("experts.")[1:2] == "_"]
    assert [sum(expert.any() for expert in stack) for stack in stacks] == [1] * 4


@each_op
def test_fault_zero_tokens(device, random, name):
    case = draw(name, random, tokens=0, bias=True)
    y = case.check(device)
    if name in TRAINABLE:
        assert not any(gradient.any() for gradient in case.backward(y).values())


@pytest.mark.parametrize("format", FORMATS)
@each_path
@each_missing_id
def test_fault_id_out_of_range_in_quantized_experts(device, format, tokens, none):
    case = multiplying_experts(np.resize([[1, none], [none, none]], (tokens, 2)), experts=4)
    case["weights"][case["expert_ids"] == none] = np.nan
    y = call(ops.fused_experts, **quantized_cases(case, format)[0])
    assert_rows_close(y[::2], np.ones(y[::2].shape))
    assert not y[1::2].any()


def through_rows(family, x, weights, ids):
    """Copies tokens to their rows and sums them back. Only the first pair has an expert."""
    if family == "permute":
        return ops.unpermute(*ops.permute(x, ids), weights)
    if family == "scatter":
        counts, offsets = to_tensor(np.array([0, 1, 0, 0])), to_tensor(np.zeros((2, 2), int))
        rows, _, slots = ops.moe_scatter(x, counts, ids, offsets)
        return ops.moe_gather(rows, weights, slots)
    rows, _, positions = ops.moe_deepgemm_permute(x, ids, 4, 3)
    return ops.moe_deepgemm_depermute(rows, positions, ids, weights)


@pytest.mark.parametrize("family", ["permute", "scatter", "masked"])
@each_missing_id
def test_fault_id_out_of_range_in_the_row_ops(device, family, none):
    none = 4096 if (family, none) == ("permute", 4) else none  # it is not told E
    case = {"x": np.ones((2, 64), np.float16), "ids": np.array([[1, none], [none, none]])}
    case["weights"] = np.where(case["ids"] == none, np.nan, 0.5).astype(np.float32)
    function = partial(through_rows, family)
    assert call(function, **case).tolist() == [[0.5] * 64, [0] * 64]
    found = backward(function, case["x"], case)
    assert found["x"].tolist() == [[0.5] * 64, [0] * 64]
    assert found["weights"].tolist() == [[64, 0], [0, 0]]


@each_missing_id
def test_fault_id_out_of_range_is_not_counted(device, random, none):
    ids, logits = np.array([[1, none], [none, none]]), normal(random, "float32", 2, 4)
    assert call(ops.count_load_, np.zeros(4, np.int64), ids).tolist() == [0, 1, 0, 0]
    expected = reference.load_balance_loss(logits[:1], ids[:1, :1])
    np.testing.assert_allclose(call(ops.load_balance_loss, logits, ids), expected, 1e-5)


def assert_distinct_and_in_range(ids, count):
    assert all(len(set(row)) == len(row) and row.min() >= 0 and row.max() < count for row in ids)


def test_fault_nan_logits_in_gating_and_expert_choice(device, random):
    logits = normal(random, "float32", 4, 40)
    logits[0], logits[1], logits[2, 17] = np.nan, -np.inf, np.inf
    counts, scores, ids, _ = call(ops.top_k_gating, logits, 6)
    assert_distinct_and_in_range(ids, 40)
    assert np.array_equal(counts, reference.count_load(ids, 40))
    expected_scores, expected_ids = reference.route(logits[3:], 6)
    assert np.array_equal(ids[3:], expected_ids)
    assert_rows_close(scores[3:], expected_scores)
    weights, token_ids = call(ops.expert_choice_route, logits[None], 4)
    assert_distinct_and_in_range(token_ids[0], 4)
    assert_rows_close(
        weights[token_ids == 3], reference.expert_choice_route(logits[None, 3:], 1)[0].ravel()
    )


def layer_with_logits(logits, top_k, format, selection_bias=None, **options):
    """Its router gives every token `logits`, and its expert e multiplies by e + 1."""
    experts = multiplying_experts([[0]], len(logits))
    state = {f"experts.{name}": experts[name] for name in ("w_in", "w_out")}
    state["router.weight"] = np.zeros((len(logits), 64), np.float32)
    state["router.bias"] = np.array(logits, np.float32)
    if selection_bias:
        state["router.selection_bias"] = np.array(selection_bias, np.float32)
    options |= {"router_bias": True, "selection_bias": bool(selection_bias), "activation": None}
    layer = MoELayer(64, 64, len(logits), top_k, "bfloat16", router_dtype="float32", **options)
    for name, tensor in layer.state_dict().items():
        to_tensor(state[name])._share_buffer_to(tensor)
    return layer.quantize(format) if format else layer


def routed(layer, tokens):
    """y and the ids, for tokens of ones."""
    with paddle.no_grad():
        y, _, ids = call(layer, np.ones((tokens, 64), FLOATS["bfloat16"]), return_routing=True)
    return y, ids


@each_format_or_none
@each_path
@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 2}], ids=["all", "groups"])
def test_fault_nan_logits_in_a_layer(device, format, tokens, groups):
    for logits in ([np.nan] * 40, [-np.inf] * 40, [0] * 17 + [np.inf] + [0] * 22):
        _, ids = routed(layer_with_logits(logits, 6, format, **groups), tokens)
        assert_distinct_and_in_range(ids, 40)


@each_format_or_none
@each_path
def test_fault_rejected_groups_lose_to_negative_scores_in_a_layer(device, format, tokens):
    options = {"selection_bias": [-1, -1.1, -2, -2], "scoring": "sigmoid", "num_groups": 2}
    y, ids = routed(layer_with_logits([0] * 4, 2, format, **options), tokens)
    assert (ids == [0, 1]).all()
    assert_rows_close(y, np.full(y.shape, 1.5))


NEGATIVE_LOGITS = [-4, -1, -3, -2, -9, -9]


@each_format_or_none
@each_path
def test_fault_all_negative_logits_in_a_layer(device, format, tokens):
    y, ids = routed(layer_with_logits(NEGATIVE_LOGITS, 2, format, renormalize=True), tokens)
    assert (ids == [1, 3]).all()
    assert_rows_close(y, np.full(y.shape, 0.731 * 2 + 0.269 * 4))


def test_fault_all_negative_logits_in_gating_and_expert_choice(device):
    logits = np.array([NEGATIVE_LOGITS], np.float32)
    assert call(ops.top_k_gating, logits, 2)[2].tolist() == [[1, 3]]
    gate = np.stack([logits, np.full_like(logits, -5)], axis=-1)
    assert call(ops.expert_choice_route, gate, 2)[1].tolist() == [[[1, 3], [4, 5]]]


@each_op
@pytest.mark.parametrize("tokens", [33, 4096])
def test_fault_same_bits_on_every_run(device, random, name, tokens):
    case = draw(name, random, tokens=tokens, hidden=32, inner=32, experts=64, top_k=8, bias=True)
    y, runs = case.forward(), 1 if device == "cpu" else 49
    for _ in range(runs):
        assert_same_bits(case.forward(), y)
    if name in TRAINABLE and tokens > 128:  # the backward has no path of its own for fewer
        dy = like(random, y)
        first = case.backward(dy)
        for _ in range(runs):
            assert_same_gradients(case.backward(dy), first)


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("fp8")])
@each_path
def test_fault_zero_and_tiny_fp8_activations(device, random, name, tokens):
    case = draw(name, random, tokens=tokens, hidden=256, inner=128, dropped=0, variant=True)
    x = case.arguments["x"]
    x[1], x[2], x[3, :128], x[4, 128:] = 0, 6e-38, 0, 6e-38
    if name == "layer_fp8":
        case.arguments["mask"][1:5] = False  # their routing is a tie; the shared expert takes them
    y = case.check(device)
    assert not y[1].any()


@each_op
@each_path
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_token_reaches_no_other_token(device, random, name, tokens, poison):
    case = draw(name, random, tokens=tokens, bias=True, dropped=0)
    sick = np.isin(np.arange(tokens), [0, tokens // 2, tokens - 1])
    expected = [as_rows(each)[~sick] for each in case.expected()]
    for key, array in case.batch().items():
        if not is_float(array):
            continue
        spoilt = array.copy()
        as_rows(spoilt)[sick] = poison
        y = as_rows(case.forward(**{key: spoilt}))[~sick]
        if key == "gate":  # experts take other tokens instead
            assert np.isfinite(y.astype(np.float32)).all()
        else:
            assert_right(device, y, expected)


@each_trainable_op
@pytest.mark.parametrize("poisoned", ["input", "dy"])
def test_a_nan_token_reaches_no_other_tokens_gradient(device, random, name, poisoned):
    case = draw(name, random, bias=True)
    dy, sick = like(random, case.forward()), np.arange(Setting.tokens) % 50 == 0
    expected = case.reference_gradients(dy, **case.arguments)
    as_rows(dy if poisoned == "dy" else next(iter(case.batch().values())))[sick] = np.nan

    def spared(gradients):
        return {key: as_rows(gradients[key])[~sick] for key in case.batch() if key in gradients}

    assert_gradients_close(spared(case.backward(dy)), spared(expected), case.dtype)


def run_late(function, tensor):
    """function() on a busy side stream, which fills `tensor`, zero until then, just before."""
    values = to_numpy(tensor)
    source = to_tensor(values)
    tensor.copy_(to_tensor(np.zeros_like(values)), True)
    with busy_side_stream(function):
        tensor.copy_(source, False)
        return function()


@pytest.mark.gpu
@each_op
@each_path
def test_fault_work_lands_on_the_current_stream(device, random, name, tokens):
    case = draw(name, random, tokens=tokens, bias=True)
    given, _ = upload(case.arguments, frozen=case.arguments)
    with paddle.no_grad():
        y = run_late(lambda: case.function(**given), given[next(iter(case.batch()))])
    assert_same_bits(to_numpy(y), case.forward())


@pytest.mark.gpu
@each_trainable_op
def test_fault_gradients_land_on_the_current_stream(device, random, name):
    case = draw(name, random, bias=True)
    dy = like(random, case.forward())
    late_dy = to_tensor(dy)
    step = partial(forward_and_backward, case.function, late_dy, *upload(case.arguments))
    found = {key: to_numpy(each) for key, each in run_late(step, late_dy).items() if key != "y"}
    assert_same_gradients(found, case.backward(dy))


@pytest.mark.gpu
def test_fault_the_loss_and_the_load_land_on_the_current_stream(device, random):
    arrays = skewed_case(random, "float32", (3, 300, 20), 4)[:2]
    logits, ids = map(to_tensor, arrays)
    loss = run_late(lambda: ops.router_loss(logits, ids, **WEIGHTS), ids)
    assert_same_bits(to_numpy(loss), call(ops.router_loss, *arrays, **WEIGHTS))
    unused = [to_tensor(np.zeros(20, np.int64)) for _ in range(2)]
    counted = run_late(lambda: ops.count_load_(unused.pop(), ids), ids)
    assert_same_bits(to_numpy(counted), reference.count_load(arrays[1], 20))


def graph_of(case):
    given, _ = upload(case.arguments, frozen=case.arguments)

    def function(*tensors):
        with paddle.no_grad():
            return case.function(**given | dict(zip(case.batch(), tensors, strict=True)))

    return Graph(function, *case.batch().values())


@pytest.mark.gpu
@each_op
def test_fault_graphs_share_no_scratch(device, random, name):
    one, eight, many = (draw(name, random, tokens=tokens, dropped=0) for tokens in (1, 8, 4096))
    with graph_of(one) as first, graph_of(eight) as second:
        for _ in range(3):
            many.forward()
            for graph, case in ((first, one), (second, eight)):
                batch = {k: like(random, a) if is_float(a) else a for k, a in case.batch().items()}
                if "expert_ids" in batch:
                    batch["expert_ids"] = random.integers(-1, 5, (len(batch["x"]), 2), np.int32)
                assert_same_bits(graph.replay(*batch.values()), case.forward(**batch))
