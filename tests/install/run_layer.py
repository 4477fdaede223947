"""A user's first program. It checks a layer against the reference, and prints what it ran on."""

import json

import numpy as np

import paddle_moe  # isort: skip  (before paddle: see its __init__)
import paddle
import setuptools

from paddle_moe import reference

paddle.seed(0)
layer = paddle_moe.MoELayer(32, 16, 8, 2)
x = np.random.default_rng(0).normal(size=(19, 32)).astype(np.float32)
y = layer(paddle.to_tensor(x))
y.sum().backward()

weights, expert_ids = reference.route(reference.router_gemm(x, layer.router.weight.numpy()), 2)
matrices = layer.experts.w_in.numpy(), layer.experts.w_out.numpy()
expected = reference.fused_experts(x, expert_ids, weights, *matrices)
assert np.abs(y.numpy() - expected).max() < 1e-5 * np.abs(expected).max()
assert layer.experts.w_in.grad.numpy().any()

report = {
    "package": paddle_moe.__file__,
    "library": paddle_moe.load_ops(),
    "paddle": paddle.__version__,
    "setuptools": setuptools.__version__,
}
print(json.dumps(report))
