"""The back ends that the tests run on. "gpu" is the one that the card gets by itself."""

import functools

from paddle_moe import _gpu
from paddle_moe.build._architectures import has_sm80_kernels
from paddle_moe.build._info import _stamp

GPU_BACK_ENDS = ["gpu", "sm80", "sm86", "portable"]


@functools.cache
def _has_sm80():
    return _gpu.count() > 0 and has_sm80_kernels(_stamp().architectures, str(_gpu.capability()))


def gpu_back_ends(config):
    """Those that this card and library have, and that `--back-end` allows."""
    has = {"sm80": _has_sm80() and _gpu.capability() == 90, "sm86": _has_sm80()}
    allowed = config.getoption("back_end") or GPU_BACK_ENDS
    return [name for name in GPU_BACK_ENDS if has.get(name, True) and name in allowed]


def select(back_end, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_BACKEND", "auto" if back_end in ("cpu", "gpu") else back_end)


def is_tuned(device):
    return device in ("sm80", "sm86") or (device == "gpu" and _gpu.capability() >= 80)


def is_hopper(device):
    return device == "gpu" and _gpu.capability() == 90
