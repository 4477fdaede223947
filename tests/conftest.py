"""Every test that takes `device` runs on each back end that this machine has."""

import ctypes

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import paddle_moe  # isort: skip  (before paddle: see its __init__)
import paddle
from ranks import Ranks

from paddle_moe import _gpu

M_PERTURB = -6  # glibc fills each allocation with the complement of this setting's low byte
POISON = np.full(8 << 20, -1, np.int32)  # NaN in every float dtype, and −1 as an index
GPU_BACK_ENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "portable")]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--configurations",
        default="0-99",
        metavar="FIRST[-LAST]",
        help="the numbers that test_random.py runs",
    )


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" not in metafunc.fixturenames or "device" in given:
        return
    back_ends = ["cpu", *GPU_BACK_ENDS] if _gpu.count() else ["cpu"]
    if metafunc.definition.get_closest_marker("gpu"):
        back_ends = GPU_BACK_ENDS
    metafunc.parametrize("device", back_ends, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _gpu.count():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def library():
    paddle.set_device("cpu")
    return paddle_moe.load_ops()


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def device(request, monkeypatch):
    """Makes the back end current, and fills the memory that it will hand out with NaN."""
    name = request.param
    monkeypatch.setenv("PADDLE_MOE_BACKEND", "portable" if name == "portable" else "auto")
    if name == "cpu":
        ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)
    else:
        paddle.set_device("gpu")
        paddle.device.cuda.empty_cache()
        paddle.to_tensor(POISON)  # freed at once, into the allocator's pool
    yield name
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    paddle.set_device("cpu")


@pytest.fixture(scope="session")
def on_ranks():
    """on_ranks(size, function, **arguments) runs function(group, **arguments) in each process."""
    groups = {}
    yield lambda size, function, **arguments: groups.setdefault(size, Ranks(size))(
        function, **arguments
    )
    for ranks in groups.values():
        ranks.stop()
