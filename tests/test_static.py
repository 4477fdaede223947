"""Shape and dtype inference, to_static and export."""

import functools
import itertools

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import assert_same_bits, call, gradients, normal, randomize, run_python

from paddle_moe import ExpertChoiceLayer, MoELayer, ops

PREDICT = """
import sys, numpy as np, paddle_moe
from pathlib import Path
from paddle import inference
paddle_moe.load_ops()
folder = Path(sys.argv[1])
(model,) = [*folder.glob("layer.json"), *folder.glob("layer.pdmodel")]
config = inference.Config(str(model), str(folder / "layer.pdiparams"))
predictor = inference.create_predictor(config)
for tokens in (1, 7):
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(
        np.load(folder / "x.npy")[:tokens].copy())
    predictor.run()
    y = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    np.save(folder / f"y{tokens}.npy", y)
"""


def layer_with_everything(random):
    options = {"bias": True, "selection_bias": True, "shared_gate": True}
    layer = MoELayer(64, 24, 6, 2, shared_intermediate_size=16, **options)
    randomize(layer, random)
    layer.eval()
    return layer


@pytest.mark.parametrize("composed", [False, True])
def test_to_static_with_any_number_of_tokens(random, composed):
    layer = layer_with_everything(random)
    if composed:
        layer.router.register_forward_post_hook(lambda *_: None)
    batches = [normal(random, "float32", tokens, 64) for tokens in (1, 7)]
    eager = [call(layer, x) for x in batches]
    static = paddle.jit.to_static(layer, input_spec=[InputSpec([None, 64])], full_graph=True)
    with paddle.no_grad():
        for x, expected in zip(batches, eager, strict=True):
            assert_same_bits(call(static, x), expected)


@pytest.fixture
def static_data():
    paddle.enable_static()
    names = (f"input{i}" for i in itertools.count())
    with paddle.static.program_guard(paddle.static.Program()):
        yield lambda dtype, *shape: paddle.static.data(next(names), shape, dtype)
    paddle.disable_static()


@pytest.mark.parametrize("tokens", [-1, 5])
def test_inferred_shapes_and_dtypes(static_data, tokens):
    def check(outputs, *expected):
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        found = [(str(each.dtype).split(".")[-1].lower(), *each.shape) for each in outputs]
        assert found == list(expected)
        return outputs

    pairs = -1 if tokens < 0 else 3 * tokens
    like_x, int_pairs, float_pairs = (
        ("float16", tokens, 16),
        ("int32", tokens, 3),
        ("float32", tokens, 3),
    )
    x, w, router = (
        static_data(*each) for each in (like_x, ("float16", 4, 24, 16), ("float16", 4, 16))
    )
    check(ops.router_gemm(x, router), ("float16", tokens, 4))
    (logits,) = check(ops.router_gemm(x, router, "float32"), ("float32", tokens, 4))
    weights, ids = check(ops.route(logits, 3), float_pairs, int_pairs)
    counts, _, _, offsets = check(
        ops.top_k_gating(logits, 3), ("int32", 4), float_pairs, int_pairs, int_pairs
    )

    rows, row_id_map = check(ops.permute(x, ids), ("float16", pairs, 16), ("int32", pairs))
    check(ops.permute(x, ids, 7), ("float16", 7, 16), ("int32", pairs))
    check(ops.grouped_gemm(rows, w, counts, True, activation="swiglu"), ("float16", pairs, 12))
    check(ops.unpermute(rows, row_id_map, weights), like_x)
    check(ops.unpermute(rows, row_id_map, top_k=3), like_x)
    check(ops.moe_scatter(x, counts, ids, offsets), ("float16", pairs, 16), ("int64", 4), int_pairs)
    check(ops.moe_gather(rows, weights, offsets), like_x)
    rows, _, _ = check(
        ops.moe_deepgemm_permute(x, ids, 4, 9), ("float16", 4, 9, 16), ("int32", 4), int_pairs
    )
    check(ops.masked_grouped_gemm(rows, w, counts, True), ("float16", 4, 9, 24))
    check(ops.moe_deepgemm_depermute(rows, offsets, ids, weights), like_x)
    gate = static_data("float16", tokens, tokens, 4)
    check(ops.expert_choice_route(gate, 2), ("float32", tokens, 4, 2), ("int32", tokens, 4, 2))


def test_expert_choice_under_to_static_follows_the_sequence_length(random):
    layer = ExpertChoiceLayer(16, 8, 4, 1.5)
    layer.eval()
    batches = [normal(random, "float32", 2, length, 16) for length in (3, 40)]
    eager = [call(layer, x) for x in batches]
    static = paddle.jit.to_static(layer, input_spec=[InputSpec([None, None, 16])], full_graph=True)
    for x, expected in zip(batches, eager, strict=True):
        assert_same_bits(call(static, x), expected)


def test_permute_gradients_under_to_static(random):
    def round_trip(x, probs, ids):
        rows, row_id_map = ops.permute(x, ids)
        return ops.unpermute(rows, row_id_map, probs)

    x, probs, dy = (normal(random, "float32", 7, width) for width in (16, 2, 16))
    ids = paddle.to_tensor(random.integers(-1, 4, (7, 2)))
    eager, static = (
        gradients(functools.partial(function, ids=ids), [x, probs], dy)
        for function in (round_trip, paddle.jit.to_static(round_trip, full_graph=True))
    )
    for actual, expected in zip(static, eager, strict=True):
        assert_same_bits(actual, expected)


def test_fault_exported_model_finds_its_op(random, tmp_path):
    layer, x = layer_with_everything(random), normal(random, "float32", 7, 64)
    expected = {tokens: call(layer, x[:tokens]) for tokens in (1, 7)}
    np.save(tmp_path / "x.npy", x)
    paddle.jit.save(layer, str(tmp_path / "layer"), input_spec=[InputSpec([None, 64])])
    result = run_python("-c", PREDICT, tmp_path)
    assert result.returncode == 0, result.stderr
    for tokens, y in expected.items():
        assert_same_bits(np.load(tmp_path / f"y{tokens}.npy"), y)
