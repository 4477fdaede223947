"""Every op takes the fastest kernel that can run it, and only that."""

import pytest
from support import each_half_dtype
from support.catalogue import NAMES, TRAINABLE, draw, like
from support.launches import (
    BACKWARD_GEMM,
    DECODE,
    GEMM,
    PORTABLE_STEP,
    TRAINING_GEMM,
    WEIGHT_GRADIENT,
    launches,
    router_kernel,
    takes,
)
from support.pipelines import PIPELINES

pytestmark = pytest.mark.gpu

# Eight experts make the rows of the logits' gradient aligned.
ALIGNED = {"hidden": 144, "inner": 80, "experts": 8}


def multiplying(names):
    return pytest.mark.parametrize("name", [name for name in names if name != "route"])


def forward_kernels(name, tokens):
    decodes = tokens <= 128 and name.startswith(("fused_experts", "layer"))
    scores = name.startswith(("router_gemm", "layer", "shared_expert"))
    experts = [] if name == "router_gemm" else [DECODE if decodes else GEMM]
    return experts + [router_kernel(tokens)] * scores


def step_kernels(name):
    if name in PIPELINES:
        return [GEMM, WEIGHT_GRADIENT]
    if name == "router_gemm":
        return [router_kernel(270), GEMM, WEIGHT_GRADIENT]
    kernels = [TRAINING_GEMM, GEMM, BACKWARD_GEMM, WEIGHT_GRADIENT]
    if name in ("layer", "shared_expert"):  # The shared expert's gate has rows of one element.
        kernels += [router_kernel(270), *PORTABLE_STEP]
    return kernels


@multiplying(NAMES)
@each_half_dtype
@pytest.mark.parametrize("tokens", [1, 16, 17, 128, 270])
def test_forward(device, random, name, dtype, tokens):
    case = draw(name, random, dtype=dtype, tokens=tokens, **ALIGNED)
    with takes(device, *forward_kernels(name, tokens)):
        case.forward()


@multiplying(TRAINABLE)
@each_half_dtype
def test_training_step(device, random, name, dtype):
    case = draw(name, random, dtype=dtype, **ALIGNED)
    dy = like(random, case.forward())
    with takes(device, *step_kernels(name), elsewhere=PORTABLE_STEP):
        case.backward(dy)


@multiplying(TRAINABLE)
@pytest.mark.parametrize(
    "setting", [{"dtype": "float32"}, {"hidden": 75, "inner": 67}], ids=["float32", "unaligned"]
)
def test_the_rest_is_portable(device, random, name, setting):
    case = draw(name, random, **setting)
    with takes(device, *PORTABLE_STEP, elsewhere=PORTABLE_STEP):
        case.backward(like(random, case.forward()))


def test_launches_come_in_order_and_only_while_observed(device, random):
    case = draw("fused_experts", random)
    with launches() as names:
        case.forward()
    case.forward()
    assert names[0] == "plan" and names[-1] == "combine" and names.count("combine") == 1
