"""Shape and dtype inference, to_static and export."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import assert_same_bits, call, normal, randomize, run_python

from paddle_moe import MoELayer, ops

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
    layer.eval()  # a training graph would need gradients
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


def test_inferred_shapes_and_dtypes():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            x = paddle.static.data("x", [-1, 16], "float16")
            w = paddle.static.data("w", [4, 24, 16], "float16")
            counts = paddle.static.data("counts", [4], "int64")
            router = paddle.static.data("router", [4, 16], "float16")
            logits = ops.router_gemm(x, router, "float32")
            outputs = [logits, ops.router_gemm(x, router), *ops.route(logits, 3)]
            outputs.append(ops.grouped_gemm(x, w, counts, trans_b=True, activation="swiglu"))
            assert [(list(each.shape), each.dtype) for each in outputs] == [
                ([-1, 4], paddle.float32),
                ([-1, 4], paddle.float16),
                ([-1, 3], paddle.float32),
                ([-1, 3], paddle.int32),
                ([-1, 12], paddle.float16),
            ]
    finally:
        paddle.disable_static()


def test_fault_exported_model_finds_its_op(random, tmp_path):
    layer, x = layer_with_everything(random), normal(random, "float32", 7, 64)
    expected = {tokens: call(layer, x[:tokens]) for tokens in (1, 7)}
    np.save(tmp_path / "x.npy", x)
    paddle.jit.save(layer, str(tmp_path / "layer"), input_spec=[InputSpec([None, 64])])
    result = run_python("-c", PREDICT, tmp_path)
    assert result.returncode == 0, result.stderr
    for tokens, y in expected.items():
        assert_same_bits(np.load(tmp_path / f"y{tokens}.npy"), y)
