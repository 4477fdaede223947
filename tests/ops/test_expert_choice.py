import numpy as np
import paddle
import pytest
from support import (
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    experts_case,
    normal,
    randomize,
)

from paddle_moe import ExpertChoiceLayer, FusedEcMoe, ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

each_length = pytest.mark.parametrize("length", [1, 15, 128, 1000, 1025, 32768])


def moe_arguments(random, dtype, sequences, length, experts=5):
    case = experts_case(random, dtype, sequences * length, 24, 40, experts, 1, "gelu", bias=True)
    x, gate = (
        case["x"].reshape(sequences, length, 24),
        normal(random, dtype, sequences, length, experts),
    )
    return x, gate, case["w_in"], case["b_in"][:, None], case["w_out"], case["b_out"]


def expected_moe(x, gate, w_in, b_in, w_out, b_out, activation, **options):
    return reference.expert_choice(
        x, gate, w_in, w_out, b_in, b_out, activation=activation, residual=True, **options
    )


def test_example(device):
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 16, 1)
    gate = np.zeros((1, 16, 2), np.float32)
    gate[0, 3], gate[0, 5] = [np.log(3), 0], [9, 9]
    parameters = [np.full((2, 1, 1), value, np.float32) for value in (2, -1, 3, 1)]
    assert call(ops.expert_choice_route, gate, 1)[1].tolist() == [[[3], [0]]]
    expected = x.copy()
    expected[0, 3], expected[0, 0] = 20.5, 3
    np.testing.assert_allclose(call(ops.fused_ec_moe, x, gate, *parameters, "relu"), expected, 1e-6)


@each_length
@pytest.mark.parametrize("share", [0, 1 / 16, 1, 1.3])
@pytest.mark.parametrize("padded", [False, True])
def test_route(device, random, length, share, padded):
    gate, capacity = normal(random, "float32", 2, length, 3), int(share * length)
    mask = random.random((2, length)) < [[0.9], [0.03]] if padded else None
    weights, token_ids = call(ops.expert_choice_route, gate, capacity, mask)
    expected_weights, expected_ids = reference.expert_choice_route(gate, capacity, mask)
    np.testing.assert_allclose(weights, expected_weights, rtol=2e-6)
    # Tokens whose probabilities float32 cannot tell apart may swap places.
    everyone, order = reference.expert_choice_route(gate, length, mask)
    for b, e in np.ndindex(2, 3):
        taken = token_ids[b, e][expected_ids[b, e] >= 0]
        assert len(set(taken)) == len(taken) and (token_ids[b, e, len(taken) :] == -1).all()
        probability = dict(zip(order[b, e], everyone[b, e], strict=True))
        np.testing.assert_allclose(
            [probability[t] for t in taken], weights[b, e, : len(taken)], 2e-6
        )


@pytest.mark.parametrize("length", [100, 5000])
def test_earlier_token_wins_a_tie_and_nan_comes_last(device, length):
    gate = np.zeros((1, length, 2), np.float32)
    gate[0, 0] = np.nan
    gate[0, [70, 30], 1] = 1
    token_ids = call(ops.expert_choice_route, gate, length)[1][0]
    assert token_ids[:, :4].tolist() == [[1, 2, 3, 4], [30, 70, 1, 2]]
    assert token_ids[:, -1].tolist() == [0, 0]


@each_dtype
@each_length
def test_theirs_is_right_only_for_128_tokens_and_lacks_bfloat16(device, random, dtype, length):
    arguments = moe_arguments(random, dtype, 2, length)
    y = call(ops.moe, *arguments, "gelu")
    assert_rows_close(y, expected_moe(*arguments, "gelu"))
    changed = (y != arguments[0]).any(axis=2).sum(axis=1)
    assert (length // 16 <= changed).all() and (changed <= 5 * (length // 16)).all()


@pytest.mark.parametrize("capacity", [0, 1, 40, 1000])
def test_a_token_may_get_no_expert_or_all(device, random, capacity):
    arguments, mask = (
        moe_arguments(random, "bfloat16", 3, 40, experts=150),
        random.random((3, 40)) < 0.7,
    )
    mask[1] = False
    y = call(ops.moe, *arguments, "relu", capacity, mask=mask)
    assert_rows_close(y, expected_moe(*arguments, "relu", capacity=capacity, mask=mask))
    assert_same_bits(y[~mask], arguments[0][~mask])


@pytest.mark.parametrize(("sequences", "length"), [(0, 32), (2, 0)])
def test_no_tokens(device, random, sequences, length):
    arguments = moe_arguments(random, "float16", sequences, length)
    assert call(ops.moe, *arguments, "relu").shape == (sequences, length, 24)
    token_ids = call(ops.expert_choice_route, arguments[1], 3)[1]
    assert token_ids.shape == (sequences, 5, 3) and (token_ids == -1).all()


def test_theirs_overwrites_the_gate(device, random):
    arguments = moe_arguments(random, "float16", 2, 128)
    tensors = [to_tensor(array) for array in arguments]
    ops.moe(*tensors, "gelu")
    for tensor, array in zip(tensors, arguments, strict=True):
        assert_same_bits(to_numpy(tensor), array)


def test_theirs_takes_an_unknown_activation_for_relu(random):
    with pytest.raises(ValueError, match="act_type must be one of gelu, relu; got 'swish'"):
        call(ops.moe, *moe_arguments(random, "float32", 1, 16), "swish")
    with pytest.raises(ValueError, match="act_type must be one of"):
        FusedEcMoe(8, 8, 2, "swish")


@pytest.mark.parametrize("factor", [1.1, 0.3, 2, 0.001, 50])
def test_capacity_factor_rounds_up(device, random, factor):
    x, gate, w_in, _, w_out, _ = moe_arguments(random, "float32", 1, 100, experts=10)
    assert_matches_reference(
        "expert_choice", x, gate, w_in, w_out, activation="silu", capacity_factor=factor
    )


@each_dtype
def test_expert_choice_layer(device, random, dtype):
    layer = ExpertChoiceLayer(72, 40, 6, 1.5, dtype, bias=True)
    state, x, mask = (
        randomize(layer, random),
        normal(random, dtype, 2, 111, 72),
        random.random((2, 111)) < 0.9,
    )
    gate = reference.router_gemm(x, state["router.weight"])
    matrices = [state[f"experts.{name}"] for name in ("w_in", "w_out", "b_in", "b_out")]
    expected = reference.expert_choice(x, gate, *matrices, capacity_factor=1.5, mask=mask)
    assert_rows_close(call(layer, x, mask=mask), expected)


def test_fused_ec_moe_loads_paddle_2_6_state_dicts(random, tmp_path):
    x, gate, *parameters = moe_arguments(random, "float32", 2, 48)
    state = dict(
        zip(["bmm_weight0", "bmm_bias0", "bmm_weight1", "bmm_bias1"], parameters, strict=True)
    )
    if hasattr(paddle.incubate.nn, "FusedEcMoe"):
        original = paddle.incubate.nn.FusedEcMoe(24, 40, 5, "gelu")
        assert original.set_state_dict(state) == ([], [])
        state = original.state_dict()
    paddle.save(state, str(tmp_path / "layer.pdparams"))
    layer = FusedEcMoe(24, 40, 5, "gelu")
    assert layer.set_state_dict(paddle.load(str(tmp_path / "layer.pdparams"))) == ([], [])
    assert_rows_close(call(layer, x, gate), expected_moe(x, gate, *parameters, "gelu"))


def test_fused_ec_moe_parameter_attributes(random):
    ones = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(1.0))
    layer = FusedEcMoe(24, 40, 5, "relu", ones, False)
    assert list(layer.state_dict()) == ["bmm_weight0", "bmm_weight1"]
    x, gate, w_in, _, w_out, _ = moe_arguments(random, "float32", 1, 32)
    expected = expected_moe(x, gate, np.ones_like(w_in), None, np.ones_like(w_out), None, "relu")
    assert_rows_close(call(layer, x, gate), expected)
