"""The FastDeploy plugin, against a stand-in for FastDeploy."""

import pkgutil
import re
import sys

import numpy as np
import paddle
import pytest
from support import ROOT, assert_rows_close, assert_same_bits, call, normal
from support import fastdeploy_stand_in as stand_in
from support.fastdeploy_stand_in import (
    BlockWiseFP8MoEMethod,
    CutlassMoEMethod,
    DeepGemmFusedMoeMethod,
)
from support.hosts import FAIL_IF_LEFT, as_parameter, left_to_host
from support.quantized import E4M3_ERROR, row_errors

from paddle_moe import ops
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe._paddle import IS_PADDLE_2
from paddle_moe.integrations import _takeover
from paddle_moe.integrations.fastdeploy import register

pytestmark = FAIL_IF_LEFT
HIDDEN, INTERMEDIATE, EXPERTS = 256, 128, 8
needs_fp8 = pytest.mark.skipif(IS_PADDLE_2, reason="Paddle 2.6 has no FP8 dtype")
FP8 = pytest.param(BlockWiseFP8MoEMethod, marks=needs_fp8)
both_formats = pytest.mark.parametrize("method", [CutlassMoEMethod, FP8])
BIAS = np.linspace(-0.1, 0.1, EXPERTS, dtype=np.float32)[None]
NOAUX = {"topk_method": "noaux_tc", "gate_correction_bias": BIAS, "routed_scaling_factor": 2.5}
ROUTINGS = {
    "softmax": {},
    "biased_softmax": NOAUX | {"topk_method": "", "n_group": 4, "topk_group": 2},
    "noaux_tc": NOAUX,
    "groups": NOAUX | {"n_group": 4, "topk_group": 2, "renormalize": True},
}


def random_matrices(random, intermediate=INTERMEDIATE):
    """Each block has a size of its own, so that a scale in the wrong place shows."""
    for inputs, outputs in ((HIDDEN, 2 * intermediate), (intermediate, HIDDEN)):
        sizes = random.uniform(0.4, 1.6, (EXPERTS, inputs // 64, outputs // 64)) * inputs**-0.5
        scale = sizes.repeat(64, axis=1).repeat(64, axis=2)
        yield normal(random, "bfloat16", EXPERTS, inputs, outputs, scale=scale)


@pytest.fixture(scope="module")
def matrices():
    return tuple(random_matrices(np.random.default_rng(1)))


@pytest.fixture
def host(monkeypatch):
    host = stand_in.install(monkeypatch)
    register()
    return host


@pytest.fixture
def make(host, matrices):
    def make(method=CutlassMoEMethod, matrices=matrices, **settings):
        settings = {k: to_tensor(v) if v is BIAS else v for k, v in settings.items()}
        return host.FusedMoE(method(), matrices, **settings)

    return make


@pytest.fixture
def x(random):
    return normal(random, "bfloat16", 13, HIDDEN)


def gate(x):
    return to_tensor(to_numpy(x)[:, :EXPERTS].astype(np.float32))


def hosts_result(layer, x, *more):
    return call(type(layer.quant_method).apply, layer.quant_method, layer, x, gate, *more)


def assert_near_host(y, layer, x):
    if layer.quant_method.quant_config is None:
        assert_rows_close(y, hosts_result(layer, x))
    else:
        # The host rounds to bfloat16 first, which moves a row's scale. So the second GEMM's input
        # has two independent errors, whose RMS is √2 times that of one.
        errors = row_errors(y, hosts_result(layer, x).astype(np.float64))
        assert np.sqrt(np.mean(errors**2)) <= 2**0.5 * E4M3_ERROR


def test_the_entry_point_names_register():
    group = re.escape('[project.entry-points."fastdeploy.model_register_plugins"]')
    found = re.search(rf'{group}\npaddle_moe = "(.+)"', (ROOT / "pyproject.toml").read_text())
    assert pkgutil.resolve_name(found[1]) is register


@pytest.mark.parametrize("routing", ROUTINGS)
@both_formats
def test_we_give_the_hosts_result_and_ids(make, x, method, routing):
    layer, ids = make(method, **ROUTINGS[routing]), []

    def hook(*, topk_ids):
        ids.append(topk_ids.numpy())

    call(layer, x, gate)
    y = call(layer, x, gate, hook, None, None, None)
    assert layer.quant_method.calls == 1  # the comparison
    assert_near_host(y, layer, x)
    hosts_result(layer, x, hook)
    np.testing.assert_array_equal(*ids)


@needs_fp8
@pytest.mark.parametrize("method", [BlockWiseFP8MoEMethod, DeepGemmFusedMoeMethod])
def test_the_hosts_fp8_is_our_stored_form(make, matrices, x, method):
    layer = make(method)
    values_in, scales_in, values_out, scales_out = layer.parameters()
    stored = ops.QuantizedWeight.from_stored
    w_in = stored(values_in, scales_in, "fp8", matrices[0].shape, gated=True)
    w_out = stored(values_out, scales_out, "fp8", matrices[1].shape)
    weights, ids = ops.route(gate(to_tensor(x)), layer.top_k, renormalize=True)
    assert_same_bits(call(layer, x, gate), call(ops.fused_experts, x, ids, weights, w_in, w_out))


@both_formats
def test_each_tensor_parallel_rank_gives_its_part(make, random, x, method):
    w_in, w_out = random_matrices(random, 2 * INTERMEDIATE)
    columns, rows = np.split(w_in, 4, axis=2), np.split(w_out, 2, axis=1)
    layers = [make(method, (np.concatenate(columns[rank::2], 2), rows[rank])) for rank in (0, 1)]
    total = sum(call(each, x, gate).astype(np.float32) for each in layers)
    assert_near_host(total.astype(x.dtype), make(method, (w_in, w_out)), x)


@both_formats
def test_the_hosts_memory_is_used_and_new_weights_are_seen(monkeypatch, make, random, x, method):
    layer, other = make(method), make(method, tuple(random_matrices(random)))
    call(layer, x, gate)
    for old, new in zip(layer.parameters(), other.parameters(), strict=True):
        old._clear_data()  # as between a trainer's updates
        new._share_buffer_to(old)
    expected, fused_experts, addresses = call(other, x, gate), ops.fused_experts, []

    def spy(*arguments):
        for each in arguments[3:]:
            tensors = [each] if isinstance(each, paddle.Tensor) else [each.values, each.scales]
            addresses.extend(tensor.data_ptr() for tensor in tensors)
        return fused_experts(*arguments)

    monkeypatch.setattr(ops, "fused_experts", spy)
    assert_same_bits(call(layer, x, gate), expected)
    assert addresses == [each.data_ptr() for each in layer.parameters()]


def test_an_empty_batch_reaches_neither_gate_nor_hook(make, x):
    y = call(make(), x[:0], pytest.fail, pytest.fail)
    assert (y.shape, y.dtype) == ((0, HIDDEN), x.dtype)


def test_the_comparison_calls_neither_gate_nor_hook_and_no_gradient_is_kept(make, x):
    calls = []
    y = make()(to_tensor(x), lambda x: calls.append(x) or gate(x), lambda topk_ids: calls.append(0))
    assert len(calls) == 2 and y.stop_gradient


@pytest.mark.parametrize(
    ("method", "dummy"),
    [(CutlassMoEMethod, np.nan), pytest.param(BlockWiseFP8MoEMethod, 0, marks=needs_fp8)],
)
def test_a_dummy_run_neither_fails_nor_hides_a_difference(monkeypatch, make, x, method, dummy):
    tokens = np.full_like(x, dummy)
    layer = make(method)
    call(layer, tokens, gate)
    assert_near_host(call(layer, x, gate), layer, x)
    activate = CutlassMoEMethod.activate
    monkeypatch.setattr(CutlassMoEMethod, "activate", lambda self, a, b: activate(self, b, a))
    layer = make(method)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="FastDeploy and paddle_moe give different results"):
            call(layer, tokens, gate)


@pytest.mark.parametrize(
    "unseen",
    [
        {"routed_scaling_factor": 2.0},
        {"renormalize": False},
        {"gate_correction_bias": None},
        {"n_group": -1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_host_that_routes_otherwise_raises(monkeypatch, make, x, unseen):
    select, other = stand_in.select, make(**ROUTINGS["groups"] | unseen)
    monkeypatch.setattr(stand_in, "select", lambda _, logits: select(other, logits))
    with pytest.raises(RuntimeError, match="of 64 tokens differ"):
        call(make(**ROUTINGS["groups"]), x, gate)


@needs_fp8
def test_a_host_that_reads_its_scales_otherwise_raises(monkeypatch, make, x):
    layer = make(BlockWiseFP8MoEMethod)
    theirs = list(layer.quant_method.matrices(layer))
    monkeypatch.setattr(BlockWiseFP8MoEMethod, "matrices", lambda *_: theirs)
    scales = layer.up_gate_proj_weight_scale_inv
    scales.set_value(scales.numpy().transpose(0, 2, 1).copy())
    with pytest.raises(RuntimeError, match="differ by more than 12%"):
        call(layer, x, gate)


@both_formats
@pytest.mark.parametrize("size", [1 / 16, 1, 4])
def test_rounding_uses_at_most_half_of_the_tolerance(monkeypatch, make, matrices, x, method, size):
    """In FP8 the host's scales are powers of two here, so its rounding is independent of ours."""
    monkeypatch.setattr(BlockWiseFP8MoEMethod, "has_ue8m0_scales", True)
    layer = make(method, [(size * each).astype(x.dtype) for each in matrices], **NOAUX)
    layer.quant_method.apply.tolerance /= 2
    call(layer, x, gate)
    assert layer.quant_method.calls == 1


@pytest.mark.parametrize(
    ("spoiled", "value", "problem"),
    [(4, 0, None), (5, 0, "5 of 64 tokens differ"), (1, np.nan, "1 of 64 tokens differ")],
)
def test_a_few_tokens_may_differ_but_none_may_be_nan(monkeypatch, make, x, spoiled, value, problem):
    fused_experts = ops.fused_experts

    def spoil(*arguments):
        y = to_numpy(fused_experts(*arguments))
        y[:spoiled] = value
        return to_tensor(y)

    monkeypatch.setattr(ops, "fused_experts", spoil)
    if problem is None:
        assert not call(make(), x, gate)[:spoiled].any()
    else:
        with pytest.raises(RuntimeError, match=problem):
            call(make(), x, gate)


def test_a_capture_never_compares(monkeypatch, make, x):
    layer = make()

    def host_calls(capturing):
        monkeypatch.setattr(_takeover, "is_capturing", lambda: capturing)
        before = layer.quant_method.calls
        call(layer, x, gate)
        return layer.quant_method.calls - before

    with left_to_host("a CUDA graph is captured before"):
        assert host_calls(capturing=True) == 1
    assert host_calls(capturing=False) == 1  # the comparison
    assert host_calls(capturing=True) == 0


def test_a_static_graph_is_left(monkeypatch, request, make):
    monkeypatch.setattr(CutlassMoEMethod, "apply", lambda self, layer, x, gate: x)
    layer = make()
    x = request.getfixturevalue("static_data")("bfloat16", 4, HIDDEN)
    with left_to_host("a static graph"):
        assert layer.forward(x, gate) is x


def test_an_older_host_has_three_arguments_and_a_float32_gate(make, x):
    def apply(self, layer, x, gate):
        return CutlassMoEMethod.apply(self, layer, x, lambda x: gate(x.cast("float32")))

    older, dtypes = type("CutlassMoEMethod", (CutlassMoEMethod,), {"apply": apply}), []
    layer = make(older)
    y = call(layer, x, lambda x: dtypes.append(x.dtype) or gate(x))
    assert dtypes == [paddle.float32] and layer.quant_method.calls == 1
    assert_near_host(y, layer, x)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ep_size": 8}, "expert parallelism"),
        ({"with_bias": True}, "with_bias=True"),
        ({"activation": "swigluoai"}, "activation='swigluoai'"),
        ({"redundant_table_manger": object()}, "redundant_table_manger is not"),
        ({"routed_scaling_factor_learnable": True}, "routed_scaling_factor_learnable"),
        ({"graph_opt_level": 1}, "graph_opt_level=1"),
        ({"method": type("CutlassW4A8MoEMethod", (CutlassMoEMethod,), {})}, "CutlassW4A8MoEMethod"),
        (
            {"method": type("CutlassMoEMethod", (CutlassMoEMethod,), {"apply": lambda s, x: x})},
            "the arguments of apply have changed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_we_do_not_honour_leaves_the_layer(make, settings, reason):
    with left_to_host(f"to FastDeploy: .*{reason}"):
        assert "apply" not in vars(make(**settings).quant_method)


def test_settings_outside_the_layer_leave_it_too(host, make):
    host.envs.FD_USE_PHI_MOE_TOPK = True
    with left_to_host("FD_USE_PHI_MOE_TOPK=True"):
        assert "apply" not in vars(make().quant_method)
    host.platform.is_cuda = lambda: False
    with left_to_host("only CUDA"):
        assert "apply" not in vars(make().quant_method)


@pytest.mark.parametrize(("place", "name"), [(1, "shared_experts"), (3, "fc2_latent_proj")])
def test_a_call_with_more_arguments_goes_to_the_host(make, x, place, name):
    layer, more = make(), [None] * place + [lambda y: to_tensor(-to_numpy(y))]
    with left_to_host(f"the argument {name} is not supported"):
        assert_same_bits(call(layer, x, gate, *more), hosts_result(layer, x, *more))


def test_a_method_that_another_layer_shares_leaves_that_layer(make, matrices, x):
    layer, other = make(), make(matrices=[-each for each in matrices])
    other.quant_method = layer.quant_method
    with left_to_host("shares its method"):
        assert_same_bits(call(other, x, gate), hosts_result(other, x))


def test_weights_in_another_form_are_left(make, matrices, x):
    layer = make(matrices=[each.astype(FLOATS["float16"]) for each in matrices])
    with left_to_host("up_gate_proj_weight must be .*16 of shape"):
        assert_same_bits(call(layer, x, gate), hosts_result(layer, x))


@needs_fp8
@pytest.mark.parametrize(
    "change", ["weight_block_size=", "multiples of 128", "int32", "contiguous"]
)
def test_fp8_in_another_form_is_left(make, x, change):
    layer = make(BlockWiseFP8MoEMethod)
    scales = layer.up_gate_proj_weight_scale_inv
    if change == "weight_block_size=":
        layer.quant_method.quant_config.weight_block_size = [64, 64]
    elif change == "multiples of 128":
        layer.moe_intermediate_size = 192
    elif change == "int32":
        layer.up_gate_proj_weight_scale_inv = as_parameter(np.ones(scales.shape, np.int32))
    else:
        del layer.up_gate_proj_weight_scale_inv
        layer.up_gate_proj_weight_scale_inv = scales.detach().transpose([0, 2, 1])
    with left_to_host(change):
        assert_same_bits(call(layer, x, gate), hosts_result(layer, x))


def test_registering_again_does_nothing(host):
    construct = host.FusedMoE.__init__
    register()
    assert host.FusedMoE.__init__ is construct


def test_a_host_without_the_layer_still_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastdeploy.model_executor.layers.moe.moe", None)
    with left_to_host("every MoE layer to FastDeploy: its FusedMoE was not found"):
        register()
