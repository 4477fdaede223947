"""What Paddle can see of the GPUs, and whether it can use them."""

from __future__ import annotations

import ctypes
from pathlib import Path

import numpy as np
import paddle

from ._paddle.device import eager_mode, is_capturing


def count() -> int:
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def is_default_device() -> bool:
    return bool(paddle.get_device().startswith("gpu"))


def capability(index: int | None = None) -> int:
    """90 for Hopper."""
    major, minor = paddle.device.cuda.get_device_capability(index)
    return int(10 * major + minor)


def names() -> list[str]:
    name = paddle.device.cuda.get_device_name
    return [f"{name(index)} (sm_{capability(index)})" for index in range(count())]


def driver_is_present() -> bool:
    return Path("/proc/driver/nvidia/version").exists()


def driver_release() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, such as (12, 6), or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return divmod(version.value // 10, 100) if version.value else None


def missing_kernels_problem() -> str | None:
    """Says so if Paddle's own ops do nothing on the current GPU. Only running one can tell."""
    if not is_default_device() or is_capturing():
        return None
    values = np.array([1.25, -3.5, 77.0], np.float32)
    with eager_mode():
        try:
            tensor = paddle.to_tensor(values)
            if np.array_equal((tensor + tensor).numpy(), 2 * values):
                return None
        except (OSError, RuntimeError):
            pass
    # Blackwell is newer than CUDA 12.6, so that build has no kernels for it either.
    index, later = ("cu129", " (or a later one)") if capability() >= 100 else ("cu126", "")
    return (
        f"Paddle {paddle.__version__} has no kernels for {paddle.device.cuda.get_device_name()} "
        f"(sm_{capability()}): its own ops and initialisers return zeros or stale memory, without "
        "an error. paddle_moe's ops are not affected. Install Paddle 3 from Paddle's own "
        f"index{later}: pip uninstall paddlepaddle-gpu && pip install paddlepaddle-gpu "
        f"-i https://www.paddlepaddle.org.cn/packages/stable/{index}/"
    )
