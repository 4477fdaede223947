"""With `batch_invariant`, a token's bits depend neither on its batch nor on the layer's mode."""

import numpy as np
import pytest
from support import Graph, assert_rows_close, call, experts_case, normal, random_layer
from support.backward import EVERYTHING, shared_step
from support.finetuning import adapted, each_rank, layer_case, with_adapters
from support.invariance import assert_invariant, assert_same_rows
from support.launches import DECODE, GEMM, SM80_GEMM, takes
from support.quantized import (
    ALL_FORMATS,
    FORMATS,
    assert_experts_close,
    each_format,
    quantized_cases,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_tensor

INVARIANT = {"batch_invariant": True}
ON_CPU = [1, 2, 17, 65, 300]
# Tokens at which a GPU changes the router's kernel, leaves decode, or plans in several launches.
TOKEN_EDGES = [1, 2, 8, 16, 32, 64, 128, 256, 1024, 2048, 6144]
# Rows of an expert at which it changes a tile's shape, folds rows in, sorts them or forms clusters.
ROW_EDGES = [8, 16, 32, 48, 64, 96, 128, 144, 160, 192, 256, 288, 384]
MOST_TOKENS = 8192
CHECKED = 24  # tokens, against the reference
WIDTHS = {"clusters": (1024, 1024), "sorted FP8 rows": (776, 1536), "sorted rows": (264, 4096)}
each_width = pytest.mark.parametrize("widths", WIDTHS.values(), ids=list(WIDTHS))


def batch_sizes(device, tokens_per_row=1):
    """In rising order, on both sides of every edge. `tokens_per_row` is E / K."""
    if device == "cpu":
        return ON_CPU
    edges = [*TOKEN_EDGES, *(tokens_per_row * rows for rows in ROW_EDGES)]
    near = {edge + step for edge in edges for step in (-1, 0, 1, tokens_per_row)}
    return sorted(near - {0} | {MOST_TOKENS})


def check_layer(device, random, sizes, dtype, options, format=None, rank=None, composed=False):
    case = layer_case(random, sizes, dtype, options | INVARIANT, format, rank, composed)
    hidden, _, experts, top_k = sizes

    def function(training, x):
        for each in case.layer.sublayers(include_self=True):
            each.training = training  # `eval()` would also switch Paddle's global mode
        y, logits, ids = case.layer(x, return_routing=True)
        return {"y": y, "ids": ids, "logits": logits}

    batches = batch_sizes(device, experts // top_k)
    x = normal(random, dtype, batches[-1], hidden)
    label = f"{format or 'unquantised'} {dtype} layer {sizes}, rank {rank}"
    y = assert_invariant(random, label, function, {"x": x}, batches)["y"]
    case.assert_output_close(y[:CHECKED], x[:CHECKED])


@pytest.mark.parametrize("format", [None, *ALL_FORMATS])
@each_rank
def test_a_layer_with_every_option(device, random, format, rank):
    """It has biases, a float32 router, and a shared expert with a gate."""
    check_layer(device, random, (264, 136, 8, 2), "bfloat16", EVERYTHING, format, rank)


@pytest.mark.parametrize("format", [None, "fp8", "int8", "int4", "mxfp4", "int4_g32_zp"])
@each_rank
def test_a_float16_layer(device, random, format, rank):
    options = {"activation": "gelu", "shared_intermediate_size": 72, "shared_gate": True}
    check_layer(device, random, (264, 136, 8, 2), "float16", options, format, rank)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "dtype"),
    [(each, "bfloat16") for each in (None, *ALL_FORMATS)]
    + [(each, "float16") for each in (None, *ALL_FORMATS) if each != "bf12"],
)
def test_a_layer_that_decode_takes(device, random, format, dtype):
    """With a shared expert's gate, a call would keep to the grouped GEMMs."""
    check_layer(
        device, random, (776, 392, 16, 4), dtype, EVERYTHING | {"shared_gate": False}, format
    )


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((136, 72, 64, 8), "bfloat16", {"renormalize": True}),
        ((136, 72, 8, 1), "bfloat16", {"weight_on_input": True, "scoring": "sigmoid"}),
        ((136, 72, 8, 2), "bfloat16", {"recompute": True, "shared_intermediate_size": 72}),
        ((136, 72, 8, 2), "float32", EVERYTHING),
        ((67, 35, 8, 2), "bfloat16", EVERYTHING),
    ],
    ids=["many experts", "weight_on_input", "recompute", "float32", "unaligned"],
)
def test_other_layers(device, random, sizes, dtype, options, format):
    check_layer(device, random, sizes, dtype, options, format)


@pytest.mark.parametrize(("format", "rank"), [(None, None), (None, 4), ("fp8", None), ("int4", 16)])
def test_a_layer_that_calls_its_sublayers(device, random, format, rank):
    check_layer(device, random, (136, 72, 8, 2), "bfloat16", EVERYTHING, format, rank, True)


@pytest.mark.gpu
@each_width
@pytest.mark.parametrize(
    ("format", "rank"), [(None, None), (None, 16), ("fp8", None), ("int4", None), ("int4", 16)]
)
def test_a_wide_layer(device, random, widths, format, rank):
    options = {"shared_intermediate_size": widths[1], "shared_gate": True}
    check_layer(device, random, (*widths, 4, 2), "bfloat16", options, format, rank)


def check_experts(device, random, widths, format, rank=None):
    """Both experts get every token, so that their rows meet each edge exactly."""
    batches = batch_sizes(device)
    case = experts_case(random, "bfloat16", batches[-1], *widths, 2, 2, bias=True)
    case = adapted(random, case, (rank, rank))
    arrays = {name: case.pop(name) for name in ("x", "expert_ids", "weights")}
    case, exact = quantized_cases(case, format) if format else (case, case)
    given = {k: to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in case.items()}

    def function(_, **tensors):
        return {"y": with_adapters(ops.fused_experts)(**tensors, **given, **INVARIANT)}

    label = f"{format or 'unquantised'} experts {widths}, rank {rank}"
    y = assert_invariant(random, label, function, arrays, batches)["y"][:CHECKED]
    exact |= {name: array[:CHECKED] for name, array in arrays.items()}
    if rank:
        assert_rows_close(y, with_adapters(reference.fused_experts)(**exact))
    else:
        assert_experts_close(device, format, y, exact)


@pytest.mark.parametrize(
    ("format", "rank"), [(None, None), (None, 72), *((each, None) for each in FORMATS)]
)
def test_experts(device, random, format, rank):
    check_experts(device, random, (392, 200), format, rank)


@pytest.mark.gpu
@each_width
@pytest.mark.parametrize("format", [None, *FORMATS, "fp8_per_output"])
def test_wide_experts(device, random, widths, format):
    check_experts(device, random, widths, format)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_shared_expert(device, random, format):
    batches = batch_sizes(device)
    _, case = shared_step(random, "bfloat16", batches[-1], 264, 136)
    arrays = {name: case.pop(name) for name in ("x", "add_to")}
    case = quantized_cases(case, format)[0] if format else case
    given = {k: to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in case.items()}

    def function(_, **tensors):
        return {"y": ops.shared_expert(**tensors, **given, **INVARIANT)}

    assert_invariant(random, f"{format or 'unquantised'} shared expert", function, arrays, batches)


@pytest.mark.parametrize("float32_router", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("hidden", "experts"), [(1032, 1), (2048, 128), (4104, 520)], ids=str)
def test_router_gemm(device, random, hidden, experts, dtype, float32_router):
    """By default, how it splits K depends on the number of tokens."""
    batches, router_dtype = batch_sizes(device), "float32" if float32_router else dtype
    x, bias = normal(random, dtype, batches[-1], hidden), normal(random, router_dtype, experts)
    w = normal(random, router_dtype, experts, hidden, scale=hidden**-0.5)
    router, options = to_tensor(w), {"bias": to_tensor(bias), **INVARIANT}

    def function(_, x):
        return {"logits": ops.router_gemm(x, router, "float32", **options)}

    label = f"{router_dtype} router {w.shape} beside {dtype}"
    logits = assert_invariant(random, label, function, {"x": x}, batches)["logits"]
    assert_rows_close(logits[:CHECKED], reference.router_gemm(x[:CHECKED], w, bias=bias))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("tokens", [1, 128, 270])
def test_every_batch_takes_a_tuned_kernel(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 144, 80, 8, 2)
    case = quantized_cases(case, format)[0] if format else case
    with takes(device, DECODE if tokens <= 128 else GEMM, on_sm80=[SM80_GEMM]):
        call(ops.fused_experts, **case, **INVARIANT)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("tokens", [4, 300])
def test_a_graph_sees_refilled_weights(device, random, format, batch_invariant, tokens):
    options = EVERYTHING | {"dtype": "bfloat16", "batch_invariant": batch_invariant}
    old, new = (random_layer(random, (264, 136, 8, 2), **options)[0] for _ in range(2))
    served, x = old.quantize(format), normal(random, "bfloat16", tokens, 264)
    before, after = call(served, x), call(new.quantize(format), x)
    assert (before != after).any(axis=1).all()
    with Graph(served, x) as graph:
        assert_same_rows(f"{format}, y before the refill", graph.replay(x), before)
        for source, expected in [(new, after), (old, before)]:
            served.refill(source.state_dict())
            assert_same_rows(f"{format}, y after a refill", graph.replay(x), expected)
