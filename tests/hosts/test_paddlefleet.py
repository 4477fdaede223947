"""`integrations.paddlefleet.patch`, against a stand-in for PaddleFleet."""

import copy
from collections import Counter

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from paddle.nn import LayerDict, functional
from support import assert_rows_close, assert_same_bits, assert_same_state, call, normal, state_of
from support import paddlefleet_stand_in as host
from support.hosts import FAIL_IF_LEFT, as_parameter, left_to_host
from support.paddlefleet_stand_in import HIDDEN, GroupedMLPExpert, MoELayer

from paddle_moe import Activation, ops, reference, reference_gradients
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe._paddle import IS_PADDLE_2
from paddle_moe.integrations.paddlefleet import patch

pytestmark = FAIL_IF_LEFT
PARALLEL = {"ranks": 2, "rank": 1}
each_path = pytest.mark.parametrize("options", [{}, PARALLEL], ids=["one_card", "deepep"])


@pytest.fixture
def x(random):
    tokens = normal(random, "bfloat16", 21, HIDDEN).astype(np.float32)
    tokens[5] = 0  # padding
    return tokens


def patched(kind=MoELayer, **options):
    layer = kind(**options)
    assert patch(layer) == [""]
    return layer


def reference_arguments(layer, x):
    weights, ids = call(layer.gate, x)
    experts = layer.grouped_gemm_experts
    matrices = to_numpy(experts.weight1), to_numpy(experts.weight2)
    return x, ids - layer.local.start, weights, *matrices


def backward(function, x, dy):
    leaf = to_tensor(x)
    leaf.stop_gradient = False
    function(leaf).backward(to_tensor(dy))
    return leaf.grad.numpy()


def assert_is_hosts_result(layer, x, **options):
    assert_same_bits(call(layer, x), call(MoELayer(**options), x))


@pytest.mark.parametrize("options", [{}, PARALLEL, PARALLEL | {"limit": 0.5}], ids=str)
def test_a_patched_layer_runs_our_op_on_the_hosts_routing(x, options):
    layer, limit = patched(**options), options.get("limit")
    y = call(layer, x)
    activation = Activation("swiglu_limit_before", limit=limit) if limit else "swiglu"
    tokens, *rest = reference_arguments(layer, x)
    ours = call(ops.fused_experts, tokens.astype(FLOATS["bfloat16"]), *rest, activation=activation)
    assert_same_bits(y, ours.astype(np.float32))
    assert_rows_close(y, reference.fused_experts(x, *rest, activation=activation), "bfloat16")
    assert_rows_close(y, call(MoELayer(**options), x), "bfloat16")


@each_path
@pytest.mark.parametrize("way", ["plain", "recompute_moe_gate_up", "reentrant", "non-reentrant"])
def test_gradients_reach_main_grad_and_each_hook_runs_once(random, x, options, way):
    layer, dy, hooks = patched(**options), normal(random, "float32", *x.shape), Counter()
    layer.recompute_moe_gate_up = way == "recompute_moe_gate_up"
    MixPrecisionLayer(layer, "bfloat16")
    experts = dict(layer.grouped_gemm_experts.named_parameters())
    for name, weight in experts.items():
        weight._register_backward_hook(lambda name=name: hooks.update([name]))

    def run(leaf):
        if not way.endswith("reentrant"):
            return layer(leaf)
        return recompute(layer, leaf, use_reentrant=way == "reentrant", preserve_rng_state=False)

    dx = [backward(run, x, dy) for _ in range(2)]
    assert hooks == {"weight1": 2, "weight2": 2}
    assert_same_bits(*dx)
    expected = reference_gradients.fused_experts(dy, *reference_arguments(layer, x))
    for weight, name in zip(experts.values(), ("w_in", "w_out"), strict=True):
        assert weight.grad is None
        assert_rows_close(weight.main_grad.numpy(), 2 * expected[name], "bfloat16")


@each_path
def test_the_router_and_the_tokens_get_the_hosts_gradients(random, x, options):
    layers, dy = (patched(**options), MoELayer(**options)), normal(random, "float32", *x.shape)
    assert_rows_close(*(backward(each, x, dy) for each in layers), "bfloat16")
    assert_rows_close(*(each.gate.weight.grad.numpy().T for each in layers), "bfloat16")


@pytest.mark.skipif(IS_PADDLE_2, reason="the stand-in's PyLayer cannot return an empty tensor")
def test_a_rank_that_receives_no_token_still_joins_in_and_has_gradients(x):
    layer = patched(**PARALLEL)
    MixPrecisionLayer(layer, "bfloat16")
    assert not backward(layer, 0 * x, x).any()
    assert layer.collectives == ["dispatch", "combine"] * 3
    assert not layer.grouped_gemm_experts.weight1.main_grad.numpy().any()


def test_the_comparison_runs_once_and_leaves_no_trace(x):
    layer = patched(**PARALLEL)
    layer.use_rr_deepep_combine = True
    MixPrecisionLayer(layer, "bfloat16")
    state, attributes = state_of(layer), set(vars(layer.grouped_gemm_experts))
    draws = []
    for work in (lambda: None, lambda: call(layer, x)):
        paddle.seed(0)
        np.random.seed(0)
        work()
        draws.append((paddle.rand([1]).item(), np.random.rand()))
    assert draws[0] == draws[1]
    assert (layer.gate.calls, layer.balance_logs, len(layer.collectives)) == (1, 1, 6)
    call(layer, x)
    assert len(layer.collectives) == 8
    assert all(each.grad is None and each.main_grad is None for each in layer.parameters())
    assert_same_state(state_of(layer), state)
    assert layer.use_rr_deepep_combine and not layer.using_sonic_moe
    assert set(vars(layer.grouped_gemm_experts)) == attributes


DIFFERENCES = {
    "swapped": lambda self, gate, up: functional.silu(up) * gate,
    "gelu": lambda self, gate, up: functional.gelu(gate) * up,
    "clamped": lambda self, gate, up: functional.silu(gate.clip(max=10)) * up.clip(-10, 10),
    "scaled": lambda self, gate, up: 1.05 * functional.silu(gate) * up,
}


@each_path
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_host_that_computes_something_else_raises(monkeypatch, x, options, difference):
    monkeypatch.setattr(GroupedMLPExpert, "activation_func", DIFFERENCES[difference])
    layer = patched(**options)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="PaddleFleet and paddle_moe give different results"):
            call(layer, 0 * x)
    assert len(layer.collectives) == (4 if options else 0)


def test_a_host_that_normalises_the_weights_after_the_slot_raises(monkeypatch, x):
    forward = GroupedMLPExpert.forward
    monkeypatch.setattr(
        GroupedMLPExpert, "forward", lambda self, x, p: forward(self, x, p / p.sum(1, keepdim=True))
    )
    with pytest.raises(RuntimeError, match="of 64 tokens differ by more than 3%"):
        call(patched(), x)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("using_sonic_moe", True, "using_sonic_moe=True"),
        ("fp8", "e4m3", "fp8='e4m3'"),
        ("use_accuracy_compatible", True, "use_accuracy_compatible"),
        ("moe_subbatch_token_num_after_dispatch", 4096, "after_dispatch=4096"),
        ("defer_expert_down_dw", True, "defer_expert_down_dw"),
        ("moe_token_dispatcher_type", "hybridep", "'hybridep'"),
        ("moe_use_fusion_node", False, "moe_use_fusion_node=False"),
        ("_activation_type", "geglu", "not SwiGLU"),
        ("config.hidden_act", functional.gelu, "not SwiGLU"),
        ("config.gated_linear_unit", False, "not SwiGLU"),
        ("grouped_gemm_experts", None, "moe_expert_fusion=True"),
        ("grouped_gemm_experts.forward", print, "forward is replaced"),
        ("grouped_gemm_experts.activation_recompute", True, "activation_recompute"),
        ("grouped_gemm_experts.bias", np.zeros(3, np.float32), "with weight1, weight2, bias"),
        ("grouped_gemm_experts.weight1", np.zeros((4, 64, 96), np.float32), "weight1 must be"),
        ("fusion_moe_forward", print, "fusion_moe_forward is replaced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_we_do_not_honour_leaves_only_that_layer(path, value, reason):
    model = LayerDict({"ours": MoELayer(**PARALLEL), "theirs": MoELayer(**PARALLEL)})
    holder, _, name = path.rpartition(".")
    owner = getattr(model["theirs"], holder) if holder else model["theirs"]
    setattr(owner, name, as_parameter(value) if isinstance(value, np.ndarray) else value)
    attributes = dict(vars(model["theirs"]))
    with left_to_host(f"theirs to PaddleFleet: .*{reason}"):
        assert patch(model) == ["ours"]
    assert vars(model["theirs"]) == attributes


def test_settings_outside_the_layer_leave_it_too(monkeypatch):
    with left_to_host("activation_func_clamp_value needs expert parallelism"):
        assert patch(MoELayer(limit=7.0)) == []
    scheduled = type("TransformerLayerWithOverlap", (LayerDict,), {})({"mlp": MoELayer(**PARALLEL)})
    with left_to_host("forward_backward_overlap_scheduler"):
        assert patch(scheduled) == []
    monkeypatch.setattr(host, "use_accuracy_compatible_kernel", lambda: True)
    with left_to_host("FLAGS_use_accuracy_compatible_kernel"):
        assert patch(MoELayer()) == []


def test_a_method_with_other_arguments_is_left():
    class Older(MoELayer):
        def fusion_moe_forward(self, hidden_states, probs, routing_map, combine_overlap_handle):
            raise AssertionError

    with left_to_host("the arguments of fusion_moe_forward have changed.*topk_"):
        assert patch(Older(**PARALLEL)) == []


class WithoutSlot(MoELayer):
    def _forward_single_card_grouped_gemm_moe(
        self, hidden_states, routing_map, probs, topk_indices, topk_weights
    ):
        return self.grouped_gemm_experts.__class__.forward(
            self.grouped_gemm_experts, hidden_states, probs
        )


class WithNewOption(MoELayer):
    def run_slot(self, *routed):
        return super().run_slot(*routed, capacity=8)


class WithFewerArguments(MoELayer):
    def run_slot(self, *routed):
        return self.grouped_gemm_experts(*routed[:2])


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (WithoutSlot, "using_sonic_moe no longer leads"),
        (WithNewOption, "argument capacity is not supported"),
        (WithFewerArguments, "could not run: TypeError.*topk_scores"),
    ],
)
def test_a_changed_slot_is_left_on_first_use(x, kind, reason):
    layer = patched(kind)
    with left_to_host(reason):
        assert_is_hosts_result(layer, x)
    assert_is_hosts_result(layer, x)


def test_experts_that_lora_replaces_later_are_left(x):
    layer = patched()
    call(layer, x)
    layer.grouped_gemm_experts.__class__ = type("FleetLoRAMoeExperts", (GroupedMLPExpert,), {})
    with left_to_host("got a FleetLoRAMoeExperts"):
        assert_is_hosts_result(layer, x)


def test_tokens_in_another_dtype_are_left(x):
    with left_to_host("the tokens must be bfloat16"):
        assert_same_bits(call(patched(), x, "float32"), call(MoELayer(), x, "float32"))


@pytest.mark.parametrize("value", [0, np.nan])
def test_weights_that_allow_no_comparison_are_left(x, value):
    layer = patched()
    experts = layer.grouped_gemm_experts
    experts.weight2 = as_parameter(np.full(experts.weight2.shape, value, FLOATS["bfloat16"]))
    with left_to_host("zero or not finite"):
        call(layer, x)


def test_a_second_patch_does_nothing_and_a_copy_uses_its_own_weights(x):
    layer = patched()
    assert patch(layer) == []
    y, other = call(layer, x), copy.deepcopy(layer)
    experts = other.grouped_gemm_experts
    experts.weight2 = as_parameter(-to_numpy(experts.weight2))
    np.testing.assert_array_equal(call(other, x), -y)
    assert_same_bits(call(layer, x), y)


def test_a_model_without_such_a_layer_is_refused():
    with pytest.raises(ValueError, match="found no PaddleFleet MoE layer in Linear"):
        patch(paddle.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="model must be a paddle.nn.Layer, got list"):
        patch([MoELayer()])
