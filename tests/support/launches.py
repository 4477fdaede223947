"""Which kernels a call takes on a GPU. Every back end gives right results, so those cannot tell."""

import contextlib
import ctypes

from paddle_moe import _gpu, load_ops
from support.back_ends import is_hopper, is_tuned

DECODE = "Hopper decode"
GEMM = "Hopper grouped GEMM"
TRAINING_GEMM = "Hopper training GEMM"
BACKWARD_GEMM = "Hopper backward GEMM"
WEIGHT_GRADIENT = "Hopper weight gradient"
FEW_TOKENS = "Hopper router GEMM for few tokens"
MANY_TOKENS = "Hopper router GEMM for many tokens"
MIXED_GEMM = "mixed GEMM"
PORTABLE_GEMM = "portable grouped GEMM"
PORTABLE_WEIGHT_GRADIENT = "portable weight gradient"
SM80_GEMM = "sm80 grouped GEMM"
# Both tuned back ends run these for adapters.
LOW_RANK_GEMM = "low-rank GEMM"
LOW_RANK_WEIGHT_GRADIENT = "low-rank weight gradient"
LORA_STEP = TRAINING_GEMM, GEMM, BACKWARD_GEMM, LOW_RANK_GEMM, LOW_RANK_WEIGHT_GRADIENT
PORTABLE_STEP = PORTABLE_GEMM, PORTABLE_WEIGHT_GRADIENT
# What the sm80 back end runs in the place of each Hopper kernel.
ON_SM80 = dict.fromkeys([GEMM, TRAINING_GEMM, FEW_TOKENS, MANY_TOKENS], SM80_GEMM) | {
    DECODE: "sm80 decode",
    BACKWARD_GEMM: "sm80 backward GEMM",
    WEIGHT_GRADIENT: "sm80 weight gradient",
}
# Only Hopper has other kernels for a float32 router.
ONLY_MIXED = {"on_sm80": [MIXED_GEMM], "elsewhere": [MIXED_GEMM]}

_MULTIPLYING = "Hopper", "sm80", "mixed", "portable", "low-rank"
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


@contextlib.contextmanager
def launches(note=lambda name: name):
    """Yields a list, which gets note(name) just before any thread launches a kernel."""
    notes = []
    observer = _Observer(lambda name: notes.append(note(name.decode())))
    observe = ctypes.CDLL(load_ops()).paddle_moe_observe_launches
    observe(observer)
    try:
        yield notes
    finally:
        observe(None)


def router_kernel(tokens):
    return FEW_TOKENS if tokens <= 16 else MANY_TOKENS


@contextlib.contextmanager
def takes(device, *on_hopper, on_sm80=None, elsewhere=(PORTABLE_GEMM,)):
    """Asserts that the body multiplies with just these kernels. The CPU has no choice to check."""
    if device == "cpu":
        yield
        return
    with launches() as names:
        yield
    chosen = {name for name in names if name.startswith(_MULTIPLYING)}
    expected = set(on_hopper if is_tuned(device) else elsewhere)
    if is_tuned(device) and not is_hopper(device):
        expected = {ON_SM80.get(name, name) for name in on_sm80 or on_hopper}
    if _gpu.capability() < 80:  # Its tensor cores have no bfloat16.
        assert chosen and chosen <= set(PORTABLE_STEP), chosen
    else:
        assert chosen == expected, f"took {sorted(chosen)}, not {sorted(expected)}"
