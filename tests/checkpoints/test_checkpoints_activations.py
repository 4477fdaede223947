"""Activations against the feed-forward blocks of transformers that have them, with gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_rows_close, call, normal
from support.backward import assert_gradients_close, backward

from paddle_moe import Activation, ops

torch = pytest.importorskip("torch")

HIDDEN, INNER = 24, 40
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "mlp_bias": False}
# Our activation, then the model that has it, the class of its block, and that class's config.
BLOCKS = [
    ("geglu_tanh", "gemma2", "Gemma2MLP", {"hidden_activation": "gelu_pytorch_tanh"}),
    ("relu2", "nemotron_h", "NemotronHMLP", {"mlp_hidden_act": "relu2"}),
    (
        Activation("swiglu_limit_before", limit=1.5),
        "deepseek_v4",
        "DeepseekV4MLP",
        {"hidden_act": "silu", "swiglu_limit": 1.5},
    ),
    (
        Activation("swiglu_limit_after", limit=1.5),
        "step3p7",
        "Step3p7MLP",
        {"hidden_act": "silu", "swiglu_limits_shared": [1.5]},
    ),
]


@pytest.mark.parametrize(
    ("activation", "model", "name", "config"), BLOCKS, ids=[each[1] for each in BLOCKS]
)
def test_a_shared_expert_equals_the_block(random, activation, model, name, config):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    layer_index = [0] if model == "step3p7" else []  # It has a limit for each layer.
    block = getattr(module, name)(SimpleNamespace(**SIZES, **config), *layer_index)
    first = [block.gate_proj, block.up_proj] if hasattr(block, "gate_proj") else [block.up_proj]

    def as_ours(take):
        w_in = np.hstack([take(each.weight).numpy().T for each in first])
        return {"w_in": w_in.copy(), "w_out": take(block.down_proj.weight).numpy().T.copy()}

    for weight in block.parameters():
        weight.data = torch.from_numpy(normal(random, "float32", *weight.shape, scale=0.4))
    x, dy = (normal(random, "float32", 37, HIDDEN) for _ in range(2))
    given = torch.tensor(x, requires_grad=True)
    y = block(given)
    y.backward(torch.from_numpy(dy))

    case = {"x": x, **as_ours(lambda weight: weight.data), "activation": activation}
    assert_rows_close(call(ops.shared_expert, **case), y.detach().numpy())
    expected = {"x": given.grad.numpy(), **as_ours(lambda weight: weight.grad)}
    assert_gradients_close(backward(ops.shared_expert, dy, case), expected, "float32")
