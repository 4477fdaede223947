"""A server calls the GPU from worker threads, which have no CUDA context and share a stream."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from support import ROOT, assert_same_bits, experts_case, normal, run_python
from support.back_ends import is_hopper
from support.backward import (
    assert_same_gradients,
    experts_step,
    first_float,
    forward_and_backward,
    take_gradients,
    trainable,
    upload,
)
from support.catalogue import NAMES, TRAINABLE, draw, like
from support.launches import BACKWARD_GEMM, GEMM, WEIGHT_GRADIENT, launches

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

pytestmark = pytest.mark.gpu

OPS = {getattr(ops, name).__name__ for name in set(ops.__all__) - {"LoRA", "QuantizedWeight"}}


def in_new_thread(function, *args, **kwargs):
    """The arguments are already on the GPU, since copying them there would give it a context."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def move_ops_to_new_threads(monkeypatch):
    """Makes each call of a public op the first of its thread."""

    def moved(op):
        return lambda *args, **kwargs: in_new_thread(op, *args, **kwargs)

    for name in OPS:
        monkeypatch.setattr(ops, name, moved(getattr(ops, name)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [4, 270])
def test_a_new_thread_gives_the_main_threads_bits(device, monkeypatch, name, tokens):
    expected = draw(name, np.random.default_rng(0), tokens=tokens).forward()
    move_ops_to_new_threads(monkeypatch)
    case = draw(name, np.random.default_rng(0), tokens=tokens)
    given, _ = upload(case.arguments, frozen=case.arguments)

    def infer():
        with paddle.no_grad():
            return case.function(**given)

    assert_same_bits(to_numpy(in_new_thread(infer)), expected)


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_step_in_new_threads_gives_the_main_threads_bits(device, random, name):
    case = draw(name, random)
    dy = like(random, case.forward())
    expected = case.backward(dy)
    given, leaves = upload(case.arguments)
    y = first_float(in_new_thread(case.function, **given))
    in_new_thread(y.backward, to_tensor(dy))
    assert_same_gradients(take_gradients(leaves | trainable(case.function)), expected)


def arguments_of_every_op(random):
    case = experts_case(random, "bfloat16", 32, 128, 128, 4, 2)
    x, ids, weights, w_in, w_out = list(case.values())[:5]
    logits = normal(random, "float32", 32, 4)
    counts, scores, chosen, offsets = reference.top_k_gating(logits, 2)
    rows, row_id_map = reference.permute(x, ids)
    masked, masked_counts, positions = reference.moe_deepgemm_permute(x, ids, 4, 32)
    slots = reference.moe_scatter(x, counts, chosen, offsets)[2]
    rows, masked, bias = rows.astype(x.dtype), masked.astype(x.dtype), np.zeros_like(w_out[:, :1])
    losses = ("load_balance_loss", "router_loss", "sequence_loss")
    return {
        "balance_bias_": (np.zeros(4, np.float32), counts.astype(np.int64), 0.5),
        "count_load_": (np.zeros(4, np.int64), ids),
        "expert_choice": (x[None], logits[None], w_in, w_out),
        "expert_choice_route": (logits[None], 3),
        "fused_experts": (x, ids, weights, w_in, w_out),
        "grouped_gemm": (rows, w_in, counts),
        "masked_grouped_gemm": (masked, w_in, masked_counts * 0 + 32),
        "moe": (x[None], logits[None], w_out, bias, w_out, bias, "relu"),
        "moe_deepgemm_depermute": (masked, positions, ids, weights),
        "moe_deepgemm_permute": (x, np.arange(64).reshape(32, 2) % 4, 4, 16),
        "moe_gather": (rows, scores.astype(np.float32), slots),
        "moe_scatter": (x, counts, chosen, offsets),
        "permute": (x, ids),
        "quantize_rows": (x,),
        "quantize_weight": (w_out, "int4"),
        "route": (logits, 2),
        "router_gemm": (x, x),
        "shared_expert": (x, w_in[0], w_out[0]),
        "top_k_gating": (logits, 2),
        "unpermute": (rows, row_id_map, weights),
        "unpermute_backward": (x, rows, row_id_map, weights),
        "z_loss": (logits,),
        **dict.fromkeys(losses, (logits[None], chosen[None])),
    }


@pytest.mark.parametrize("name", sorted(OPS))
def test_every_op_may_be_a_threads_first_call(device, name):
    def result(run):
        given = arguments_of_every_op(np.random.default_rng(0))[name]
        found = run(
            getattr(ops, name), *(to_tensor(a) if isinstance(a, np.ndarray) else a for a in given)
        )
        if isinstance(found, ops.QuantizedWeight):
            found = found.stored()
        return [to_numpy(each) for each in (found if isinstance(found, tuple) else [found])]

    first, expected = result(in_new_thread), result(lambda op, *given: op(*given))
    for actual, wanted in zip(first, expected, strict=True):
        assert_same_bits(np.atleast_1d(actual), np.atleast_1d(wanted))


FIRST_IN_A_THREAD = """
import sys
sys.path.insert(0, sys.argv[1])
from concurrent.futures import ThreadPoolExecutor
import numpy as np, paddle_moe
from support.backward import upload
from support import multiplying_experts, to_numpy
case = multiplying_experts([[0, 1]] * 4, experts=2)
given = upload(case, frozen=case)[0]
y = ThreadPoolExecutor(1).submit(paddle_moe.ops.fused_experts, **given).result()
print(np.unique(to_numpy(y).astype(float)))
"""


def test_a_thread_may_make_the_first_call_of_the_process(device):
    run = run_python("-c", FIRST_IN_A_THREAD, ROOT / "tests")
    assert run.stdout.split()[-1:] == ["[1.5]"], run.stderr


def test_the_backward_allocates_nothing_between_launches_that_overlap(device, random):
    """Scratch that another thread has freed may still be in use when a launch starts early."""
    if not is_hopper(device):
        pytest.skip("only the Hopper kernels start early")
    dy, case = experts_step(random, "bfloat16", 270, 72, 40, 5, 2)
    y = ops.fused_experts(**upload(case)[0])
    with launches(lambda name: (name, paddle.device.cuda.memory_allocated())) as notes:
        y.backward(to_tensor(dy))
    names, allocated = zip(*notes, strict=True)
    first = names.index(BACKWARD_GEMM)
    assert names[first + 1 : first + 3] == (GEMM, WEIGHT_GRADIENT)
    assert len(set(allocated[first : first + 3])) == 1
    assert names[-2:] == (WEIGHT_GRADIENT, "combine")
    assert allocated[-1] <= allocated[-2]


def test_a_backward_beside_another_threads_ops(device, random):
    sizes = 2048, 512, 256, 8, 4
    dy, case = experts_step(random, "bfloat16", *sizes)
    (given, leaves), dy = upload(case), to_tensor(dy)
    other = experts_case(random, "bfloat16", *sizes)
    other, _ = upload(other, frozen=other)

    def step():
        return forward_and_backward(ops.fused_experts, dy, given, leaves)

    def arrays(tensors):
        return {name: to_numpy(tensor) for name, tensor in tensors.items()}

    expected, expected_y = arrays(step()), to_numpy(ops.fused_experts(**other))
    done = threading.Event()

    def disturb():
        while not done.is_set():
            for y in [ops.fused_experts(**other) for _ in range(20)]:
                assert_same_bits(to_numpy(y), expected_y)

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(disturb) for _ in range(2)]
        try:
            for _ in range(15):
                for found in [step() for _ in range(10)]:
                    assert_same_gradients(arrays(found), expected)
        finally:
            done.set()
        for each in others:
            each.result()
