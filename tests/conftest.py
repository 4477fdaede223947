"""Every test that takes `device` runs on each back end that this machine has."""

import ctypes
import itertools
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import paddle_moe  # isort: skip  (before paddle: see its __init__)
import paddle
from support.back_ends import GPU_BACK_ENDS, gpu_back_ends, select
from support.ranks import Ranks

from paddle_moe import _gpu

M_PERTURB = -6  # glibc fills each allocation with the complement of this setting's low byte
POISON = np.full(8 << 20, -1, np.int32)  # NaN in every float dtype, and −1 as an index
# These files test arithmetic or our own tools, so CI leaves them out on its second Paddle.
ANY_PADDLE = {"cache_permissions", "chart", "decode_queue", "tiling", "toolchains", "verify_gpu"}
ANY_PADDLE |= {"decode", "grad_properties", "grad_reference", "losses", "properties", "random"}
ANY_PADDLE |= {"activation_forms", "faults", "float32_router", "fused_experts", "grad_experts"}
ANY_PADDLE |= {"backend_choice", "bench_models", "bench_timing"}
ANY_PADDLE |= {"checkpoints_options", "checkpoints_published", "dispatched_fp8"}
ANY_PADDLE |= {"checkpoints_gptq_awq", "checkpoints_save", "format_variants"}
ANY_PADDLE |= {"grad_gemms", "many_rows", "quantized_experts", "router_gemm"}
ANY_PADDLE |= {"batch_invariant", "bench_finetuning", "lora_gradients", "quantized_gradients"}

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
    parser.addoption(
        "--back-end",
        action="append",
        choices=GPU_BACK_ENDS,
        help="on a GPU, test only this back end; it may be given more than once",
    )


def pytest_configure(config):
    """For the processes that pytest starts. They share the cores, so none may spin as it waits."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if config.getoption("numprocesses", 0):
        # They inherit the OMP_NUM_THREADS=1 that Paddle has set here, which would hide races.
        os.environ.setdefault("PADDLE_MOE_THREADS", "2")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        topic = item.path.stem.removeprefix("test_")
        if topic in ANY_PADDLE:
            item.add_marker(pytest.mark.any_paddle)
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group_of(item, topic)))


def group_of(item, topic):
    """Under `--dist loadgroup`, one process runs all the tests of a group, one after another."""
    if item.get_closest_marker("large") or topic == "granite":
        return "memory"  # Two of them at once might not fit.
    return "ranks" if "on_ranks" in item.fixturenames else topic  # Fixtures are made once.


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" not in metafunc.fixturenames or "device" in given:
        return
    on_gpu = [pytest.param(name, marks=pytest.mark.gpu) for name in gpu_back_ends(metafunc.config)]
    back_ends = ["cpu", *on_gpu] if _gpu.count() else ["cpu"]
    if metafunc.definition.get_closest_marker("gpu"):
        back_ends = on_gpu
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
    select(name, monkeypatch)
    if name == "cpu":
        ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)
    else:
        paddle.set_device("gpu")
        paddle.device.cuda.empty_cache()
        paddle.to_tensor(POISON)  # freed at once, into the allocator's pool
    yield name
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    paddle.set_device("cpu")


@pytest.fixture
def static_data():
    paddle.enable_static()
    names = (f"input{i}" for i in itertools.count())
    with paddle.static.program_guard(paddle.static.Program()):
        yield lambda dtype, *shape: paddle.static.data(next(names), shape, dtype)
    paddle.disable_static()


@pytest.fixture(scope="session")
def on_ranks():
    """on_ranks(size, function, **arguments) runs function(group, **arguments) in each process."""
    groups = {}
    yield lambda size, function, **arguments: groups.setdefault(size, Ranks(size))(
        function, **arguments
    )
    for ranks in groups.values():
        ranks.stop()
