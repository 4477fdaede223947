"""The GEMMs add each matrix's gradient to its float32 `main_grad`, without rounding it."""

from functools import partial

import numpy as np
import pytest
from support import each_dtype, each_half_dtype, normal
from support.backward import (
    ADAPTERS,
    EVERYTHING,
    RAGGED_COUNTS,
    assert_gradients_close,
    assert_same_gradients,
    backward,
    take_gradients,
    trainable,
    upload,
)
from support.finetuning import (
    as_parameters,
    each_rank,
    expected_gradients,
    layer_case,
    unfreeze,
    with_adapters,
)
from support.launches import (
    LORA_STEP,
    PORTABLE_STEP,
    WEIGHT_GRADIENT,
    takes,
)

from paddle_moe import ops, reference_gradients
from paddle_moe._bench.memory import peak_bytes
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

LAYER = 72, 40, 16, 3
FUSED = {"fuse_main_grad": True}
MATRICES = "w_in", "w_out", "weight", "router_weights", "gate", *ADAPTERS
# Float32's rounding, with room for long sums. Float16's is 20 times this, and bfloat16's 170.
UNROUNDED = 1e-5
EXACT_SCALE = 2.0
each_start = pytest.mark.parametrize("start", ["values", "None"])


def matrices_among(tensors):
    return {name: each for name, each in tensors.items() if name.rpartition(".")[2] in MATRICES}


def begin(random, matrices, start):
    """Gives each matrix a `main_grad`, and returns what they hold."""
    held = {}
    for name, matrix in matrices.items():
        held[name] = normal(random, "float32", *matrix.shape) * np.float32(start == "values")
        matrix.main_grad = to_tensor(held[name]) if start == "values" else None
    return held


def accumulate(random, function, parameters, passes, start):
    """Runs each pass, which is (dy, arguments, the reference's gradients).

    Checks the gradients that are not fused. Returns what each matrix's `main_grad` has gained, and
    what it should have.
    """
    matrices = matrices_among(parameters)
    others = {name: each for name, each in parameters.items() if name not in matrices}
    held = begin(random, matrices, start)
    totals, addresses = dict.fromkeys(matrices, 0.0), set()
    for dy, arguments, expected in passes:
        given, leaves = upload(arguments)
        function(**given).backward(to_tensor(dy))
        assert [name for name, each in matrices.items() if each.grad is not None] == []
        found = take_gradients(leaves | others)
        dtype = next(iter(arguments.values())).dtype.name
        assert_gradients_close(found, {name: expected[name] for name in found}, dtype)
        totals = {name: total + expected[name] for name, total in totals.items()}
        addresses.add(tuple(each.main_grad.data_ptr() for each in matrices.values()))
    assert len(addresses) == 1, "a main_grad was replaced rather than added to"
    sums = {name: to_numpy(each.main_grad) for name, each in matrices.items()}
    assert all(each.dtype == np.float32 for each in sums.values())
    return {name: sums[name].astype(np.float64) - held[name] for name in sums}, totals


def assert_unrounded(gained, expected, dtype):
    for name, wanted in expected.items():
        assert gained[name].shape == wanted.shape, name
        parts = len(wanted) if wanted.ndim == 3 else 1
        errors, sizes = (
            np.linalg.norm(each.reshape(parts, -1), axis=1)
            for each in (gained[name] - wanted, wanted)
        )
        bad = np.flatnonzero(~(errors <= UNROUNDED * sizes))
        assert not bad.size, f"{name}: parts {bad} are off by {errors[bad]} in {sizes[bad]}"
        if dtype != "float32":
            rounding = np.linalg.norm(wanted.astype(FLOATS[dtype]).astype(np.float64) - wanted)
            assert rounding > 3 * UNROUNDED * np.linalg.norm(wanted), f"{name} would not show it"


def signs(random, dtype, *shape, share):
    """−1, 0 and 1. GEMMs of these give small integers, which no dtype rounds.

    So with no activation, only the sums over tokens that make a matrix's gradient can be rounded.
    """
    values = random.choice([-1, 0, 1], shape, p=[share / 2, 1 - share, share / 2])
    return values.astype(FLOATS[dtype])


def exact_matrix(random, dtype, *shape):
    return signs(random, dtype, *shape, share=min(0.25, 2 / shape[-2]))


def exact_tokens(random, dtype, tokens, hidden):
    """x, and a dy whose rows differ by powers of two, so that sums over tokens need many bits."""
    powers = 2.0 ** -random.integers(0, 10, (tokens, 1))
    dy = powers * signs(random, "float32", tokens, hidden, share=min(0.5, 16 / hidden))
    return signs(random, dtype, tokens, hidden, share=0.6), dy.astype(FLOATS[dtype])


def check_experts(random, dtype, hidden, inner, counts, rank, start, frozen=(), **options):
    experts = len(counts)
    shapes = {"w_in": (hidden, inner), "w_out": (inner, hidden)}
    if rank:
        low = (hidden, rank), (rank, inner), (inner, rank), (rank, hidden)
        shapes |= dict(zip(ADAPTERS, low, strict=True))
    state = {name: exact_matrix(random, dtype, experts, *each) for name, each in shapes.items()}
    passes = []
    for _ in range(3):
        ids = np.repeat([*range(experts), -1], [*counts, 10 + sum(counts) % 2])
        ids = random.permutation(ids).reshape(-1, 2)
        x, dy = exact_tokens(random, dtype, len(ids), hidden)
        weights = random.choice([0.5, 1], ids.shape).astype(np.float32)
        arguments = {"x": x, "expert_ids": ids, "weights": weights, "activation": None}
        passes.append((dy, arguments, expected_gradients(dy, arguments | state, (), EXACT_SCALE)))
    given, parameters = as_parameters(state, frozen)
    function = partial(with_adapters(ops.fused_experts, EXACT_SCALE), **given, **FUSED, **options)
    assert_unrounded(*accumulate(random, function, parameters, passes, start), dtype)


@each_dtype
@each_rank
@each_start
def test_experts_ragged_and_empty(device, random, dtype, rank, start):
    check_experts(random, dtype, 72, 40, RAGGED_COUNTS, rank, start)


@each_start
@pytest.mark.parametrize(
    ("hidden", "inner", "rank"), [(200, 136, 72), (264, 328, 8), (67, 35, 4)], ids=str
)
def test_experts_of_other_widths(device, random, hidden, inner, rank, start):
    check_experts(random, "bfloat16", hidden, inner, [70, 0, 200], rank, start, recompute=True)


@pytest.mark.parametrize("frozen", [["w_in"], ["w_out"], ["w_in", "w_out"]], ids="+".join)
def test_experts_with_frozen_matrices(device, random, frozen):
    check_experts(random, "bfloat16", 72, 40, [70, 0, 200], 16, "values", frozen)


@pytest.mark.gpu
@each_start
@pytest.mark.parametrize(
    ("hidden", "inner", "counts"),
    [(264, 136, [9000, 0, 700]), (1024, 1024, [450, 0, 700]), (200, 4096, [450, 0, 200])],
    ids=["row tiles", "clusters", "sorted rows"],
)
def test_experts_with_many_rows(device, random, hidden, inner, counts, start):
    with takes(device, *LORA_STEP, WEIGHT_GRADIENT, elsewhere=PORTABLE_STEP):
        check_experts(random, "bfloat16", hidden, inner, counts, 16, start)


@each_start
@pytest.mark.parametrize(
    ("dtype", "router_dtype"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "float16"), ("float32",) * 2],
    ids=str,
)
@pytest.mark.parametrize("sizes", [(211, 72, 16), (211, 37, 5), (4100, 136, 64)], ids=str)
def test_router_gemm(device, random, dtype, router_dtype, sizes, start):
    """With many tokens its gradient is a sum of splits, none of which may be rounded."""
    tokens, hidden, experts = sizes
    state = {"router_weights": normal(random, router_dtype, experts, hidden)}
    passes = []
    for _ in range(3):
        x, dy = (normal(random, dtype, tokens, width) for width in (hidden, experts))
        passes.append((dy, {"hidden_states": x}, reference_gradients.router_gemm(dy, x, **state)))
    given, parameters = as_parameters(state)
    function = partial(ops.router_gemm, **given, **FUSED)
    assert_unrounded(*accumulate(random, function, parameters, passes, start), dtype)


@each_half_dtype
@each_start
@pytest.mark.parametrize("tokens", [211, 4100])
def test_shared_expert_and_its_gate(device, random, dtype, tokens, start):
    state = {
        "w_in": exact_matrix(random, dtype, 72, 40),
        "w_out": exact_matrix(random, dtype, 40, 72),
        "gate": np.zeros((1, 72), FLOATS[dtype]),  # Its sigmoid is a half.
        "activation": None,
    }
    passes = []
    for _ in range(3):
        x, dy = exact_tokens(random, dtype, tokens, 72)
        passes.append((dy, {"x": x}, reference_gradients.shared_expert(dy, x, **state)))
    given, parameters = as_parameters(state)
    function = partial(ops.shared_expert, **given, **FUSED)
    assert_unrounded(*accumulate(random, function, parameters, passes, start), dtype)


@each_start
@each_rank
@pytest.mark.parametrize("router_dtype", [None, "float32"])
def test_every_matrix_of_a_layer(device, random, router_dtype, rank, start):
    """The router and the gate are zero, so that every routing weight is a half."""
    options = {"activation": None, "scoring": "sigmoid", "router_dtype": router_dtype, **FUSED}
    options |= {"shared_intermediate_size": 56, "shared_gate": True}
    case = layer_case(random, LAYER, "bfloat16", options)
    if rank:
        case.layer.add_lora(rank=rank, alpha=EXACT_SCALE * rank)
        unfreeze(case.layer)
    parameters = trainable(case.layer)
    for name, parameter in parameters.items():
        array = exact_matrix(random, to_numpy(parameter).dtype.name, *parameter.shape)
        case.state[name] = np.zeros_like(array) if name.endswith(("weight", "gate")) else array
        to_tensor(case.state[name])._share_buffer_to(parameter)
    passes = []
    for tokens in (211, 1100, 97):
        x, dy = exact_tokens(random, "bfloat16", tokens, 72)
        ids = random.random((tokens, 15)).argsort()[:, :3]  # The last expert gets no rows.
        arguments = {"x": x, "expert_ids": ids}
        passes.append((dy, arguments, case.expected_gradients(dy, **arguments, scale=EXACT_SCALE)))
    gained, expected = accumulate(random, case.layer, parameters, passes, start)
    assert len(gained) == (10 if rank else 6)
    assert_unrounded(gained, expected, "bfloat16")


def layer_passes(random, case, token_counts):
    for tokens in token_counts:
        x, dy = normal(random, case.dtype, 2, tokens, case.layer.experts.hidden_size)
        yield dy, {"x": x}, case.expected_gradients(dy, x)


@each_dtype
@each_start
@pytest.mark.parametrize(
    ("format", "rank"), [(None, None), (None, 8), ("int4", 16)], ids=["full", "LoRA", "QLoRA"]
)
def test_a_layer_with_every_option(device, random, dtype, format, rank, start):
    """Biases get their gradients as usual."""
    case = layer_case(random, LAYER, dtype, EVERYTHING | FUSED, format, rank)
    passes = layer_passes(random, case, (211, 97, 5))
    assert_gradients_close(
        *accumulate(random, case.layer, trainable(case.layer), passes, start), dtype
    )


@each_start
def test_a_batch_of_padding_adds_nothing(device, random, start):
    case = layer_case(random, LAYER, "bfloat16", FUSED, rank=8)
    unfreeze(case.layer)
    x, dy = normal(random, "bfloat16", 2, 19, 72)
    arguments = {"x": x, "mask": np.zeros(19, bool)}
    passes = [(dy, arguments, case.expected_gradients(dy, **arguments))]
    gained, _ = accumulate(random, case.layer, trainable(case.layer), passes, start)
    assert [name for name, each in gained.items() if each.any()] == []


def test_a_matrix_without_a_main_grad_gets_its_usual_gradient(device, random):
    case = layer_case(random, LAYER, "bfloat16", EVERYTHING)
    layer, (x, dy) = case.layer, normal(random, "bfloat16", 2, 211, 72)
    usual = backward(layer, dy, {"x": x})
    layer.fuse_main_grad = True
    assert_same_gradients(backward(layer, dy, {"x": x}), usual)
    others, (given, leaves) = trainable(layer), upload({"x": x})
    others.pop("experts.w_in").main_grad = None
    layer(**given).backward(to_tensor(dy))
    fused = {"experts.w_in": to_numpy(layer.experts.w_in.main_grad)}
    assert_gradients_close(fused, {"experts.w_in": usual.pop("experts.w_in")}, "bfloat16")
    assert_same_gradients(take_gradients(leaves | others), usual)


def test_no_half_precision_gradient_is_allocated(device, random):
    case = layer_case(random, (256, 128, 64, 2), "bfloat16", FUSED)
    x, dy = map(to_tensor, normal(random, "bfloat16", 2, 16, 256))
    begin(random, trainable(case.layer), "values")
    assert peak_bytes(lambda: case.layer(x).backward(dy)) < case.state["experts.w_out"].nbytes / 2
