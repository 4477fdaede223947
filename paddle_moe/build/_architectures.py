"""Which GPU architectures to build for, and which cards a library then covers."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence

import paddle

from .. import _gpu
from ._errors import BuildError

# Hopper's own instructions need the suffix, and code built with it runs on no other card.
HOPPER = "90a"
_OLDEST_CAPABILITY = 75
_FIRST_WITH_SM80_KERNELS = 80


class Coverage(enum.IntEnum):
    """How a library serves a card, worst first."""

    NONE = 0
    PTX = 1  # The driver compiles all but Hopper's kernels when they are first used.
    NATIVE = 2


def architectures(setting: str | None = None) -> tuple[str, ...]:
    """Such as ("80", "90a"): from `setting`, PADDLE_MOE_ARCHS or the visible GPUs. () means CPU."""
    setting = setting or os.environ.get("PADDLE_MOE_ARCHS")
    if not setting:
        return visible_architectures()
    if setting.strip().lower() == "cpu":
        return ()
    words = re.split(r"[,;\s]+", setting.strip().lower())
    numbers = [re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", word) for word in words]
    wanted = {int(number[1] + number[2]) if number else 0 for number in numbers}
    if min(wanted) < _OLDEST_CAPABILITY:
        raise BuildError(
            f"the architectures (PADDLE_MOE_ARCHS or --archs) must be cpu or a list from "
            f"{_OLDEST_CAPABILITY} up, such as 80,90; got {setting!r}"
        )
    if not paddle.is_compiled_with_cuda():
        raise BuildError(
            f"building for {setting} needs paddlepaddle-gpu, but Paddle {paddle.__version__} here "
            "is the CPU build"
        )
    return _names(wanted)


def visible_architectures() -> tuple[str, ...]:
    present = {_gpu.capability(index) for index in range(_gpu.count())}
    return _names({each for each in present if each >= _OLDEST_CAPABILITY})


def _names(capabilities: set[int]) -> tuple[str, ...]:
    return tuple(HOPPER if each == 90 else str(each) for each in sorted(capabilities))


def capability_of(architecture: str) -> int:
    return int(architecture.removesuffix("a"))


def portable_targets(built_for: Sequence[str]) -> list[str]:
    """nvcc's flags for a portable source. Keeping the PTX costs no time: nvcc makes it anyway."""
    capabilities = map(capability_of, built_for)
    return [f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in capabilities]


def sm80_architectures(built_for: Sequence[str]) -> list[str]:
    """Those that the sm80 kernels are compiled for. A build for Hopper alone has none."""
    others = (each for each in built_for if each != HOPPER)
    return [each for each in others if int(each) >= _FIRST_WITH_SM80_KERNELS]


def sm80_targets(built_for: Sequence[str]) -> list[str]:
    """nvcc's flags for an sm80 source.

    Hopper gets the oldest PTX already assembled. Otherwise a driver that loads modules eagerly
    would compile it at the start, although only PADDLE_MOE_BACKEND runs it there.
    """
    cards = sm80_architectures(built_for)
    targets = portable_targets(cards)
    if HOPPER in built_for and cards and int(cards[0]) < capability_of(HOPPER):
        targets[0] = targets[0].replace("code=[", f"code=[sm_{capability_of(HOPPER)},")
    return targets


def has_sm80_kernels(built_for: Sequence[str], card: str) -> bool:
    return coverage(sm80_architectures(built_for), card) is not Coverage.NONE


def coverage(built_for: Sequence[str], card: str) -> Coverage:
    """Machine code also runs on later cards of its generation, and PTX on every later card."""
    wanted = capability_of(card)
    usable = [each for each in map(capability_of, built_for) if each <= wanted]
    if not usable:
        return Coverage.NONE
    return Coverage.NATIVE if max(usable) // 10 == wanted // 10 else Coverage.PTX
