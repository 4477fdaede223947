"""Which kernels a call takes on a GPU. Every back end gives right results, so those cannot tell."""

import contextlib
import ctypes

from paddle_moe import _gpu, load_ops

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


def is_hopper(device):
    return device == "gpu" and _gpu.capability() == 90


def router_kernel(tokens):
    return FEW_TOKENS if tokens <= 16 else MANY_TOKENS


@contextlib.contextmanager
def takes(device, *on_hopper, elsewhere=(PORTABLE_GEMM,)):
    """Asserts that the body multiplies with just these kernels. The CPU has no choice to check."""
    if device == "cpu":
        yield
        return
    with launches() as names:
        yield
    chosen = {name for name in names if name.startswith(("Hopper", "mixed", "portable"))}
    expected = set(on_hopper if is_hopper(device) else elsewhere)
    if _gpu.capability() < 80:  # Its tensor cores have no bfloat16.
        portable = {PORTABLE_GEMM, PORTABLE_WEIGHT_GRADIENT}
        assert chosen and chosen <= portable, chosen
    else:
        assert chosen == expected, f"took {sorted(chosen)}, not {sorted(expected)}"
