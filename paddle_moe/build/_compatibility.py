"""Checks a library's toolkit and architectures against this machine's driver and cards.

Each function returns the problem with its remedy, or None.
"""

from __future__ import annotations

from .. import _gpu
from ._architectures import HOPPER, Coverage, coverage, visible_architectures
from ._stamp import Stamp
from ._toolchain import dotted, release_of

# The first driver for each major version of CUDA.
_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}


def driver_problem(stamp: Stamp) -> str | None:
    driver = _gpu.driver_release()
    if driver is None or not stamp.toolkit:
        return None
    toolkit = release_of(stamp.toolkit)
    mismatch = f"the NVIDIA driver supports CUDA {dotted(driver)}, but the ops use {stamp.toolkit}"
    if driver[0] < toolkit[0]:
        older = f", or build with CUDA_HOME set to a CUDA {driver[0]} toolkit"
        return f"{mismatch}: {_update_driver(toolkit[0])}{older if driver[0] >= 12 else ''}"
    # Machine code runs on any driver of its major version, but PTX needs one as new as itself.
    for card in visible_architectures():
        if driver < toolkit and coverage(stamp.architectures, card) is Coverage.PTX:
            return (
                f"{mismatch}, whose PTX it cannot compile for sm_{card}: update the driver, or "
                f"{_rebuild()}"
            )
    return None


def paddle_driver_problem(paddle_cuda: str) -> str | None:
    driver, needed = _gpu.driver_release(), release_of(paddle_cuda)
    if driver is None or driver[0] >= needed[0]:
        return None
    return (
        f"the NVIDIA driver supports CUDA {dotted(driver)}, but Paddle is built for {paddle_cuda}: "
        f"{_update_driver(needed[0])}, or install a Paddle that is built for CUDA {driver[0]}"
    )


def card_problem(stamp: Stamp) -> str | None:
    for card in visible_architectures():
        if coverage(stamp.architectures, card) is Coverage.NONE:
            return f"the op library has no code for sm_{card}: {_rebuild()}"
    return None


def hopper_problem(stamp: Stamp) -> str | None:
    if HOPPER in visible_architectures() and coverage(stamp.architectures, HOPPER) is Coverage.PTX:
        return (
            f"the op library is built for {stamp.target}, so on Hopper it runs only the slower "
            f"kernels of other cards: {_rebuild()}"
        )
    return None


def speed_problem(stamp: Stamp) -> str | None:
    if not stamp.slow_sources:
        return None
    flags = " and unset PADDLE_MOE_NVCC_FLAGS" if stamp.nvcc_flags else ""
    return (
        f"with {stamp.toolkit}, ptxas serialised wgmma or spilled registers in "
        f"{len(stamp.slow_sources)} of the Hopper sources, such as {stamp.slow_sources[0]}. "
        f"Results are right, but slower: set CUDA_HOME to CUDA Toolkit 12.6 or 13.0{flags}"
    )


def _update_driver(major: int) -> str:
    wanted = (
        f"{_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else f"one for {major}.0"
    )
    return f"update the driver to {wanted}"


def _rebuild() -> str:
    cards = ",".join(visible_architectures())
    return (
        f"build for these cards, by unsetting PADDLE_MOE_ARCHS and PADDLE_MOE_LIBRARY or with "
        f"`paddle-moe build --archs {cards} --output FILE`"
    )
