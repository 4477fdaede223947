import shutil
import warnings
from pathlib import Path

import paddle
import pytest
from support import ROOT, run_python

import paddle_moe
from paddle_moe import BuildError, _gpu, _library, _toolchain
from paddle_moe._stamp import check_library, digest, paddle_build, read_sources
from paddle_moe.build import build_library

ROUTE = """
import paddle_moe, paddle
paddle.set_device("cpu")
print(paddle_moe.ops.route(paddle.to_tensor([[1.0, 2.0]]), 1)[1].item())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_loading_twice_registers_once(library):
    assert paddle_moe.load_ops() == library and Path(library).is_file()


def test_importing_never_compiles(empty_cache):
    assert run_python("-c", "import paddle_moe").returncode == 0
    assert not empty_cache.exists()


def test_ahead_of_time_build_needs_no_compiler_to_run(tmp_path):
    output = tmp_path / "a folder" / "ops.so"
    assert run_python(ROOT / "setup_ops.py", "--output", output).stdout.strip() == str(output)
    cache = tmp_path / "unused"
    result = run_python(
        "-c", ROUTE, PADDLE_MOE_LIBRARY=output, CXX="absent", PADDLE_MOE_CACHE=cache
    )
    assert result.stdout.strip() == "1", result.stderr
    assert not cache.exists()


def test_fault_library_built_for_another_paddle(library, tmp_path):
    ours = paddle_build()
    theirs = ours.replace(paddle.__version__, "9.8.7", 1)
    copy = tmp_path / "ops.so"
    copy.write_bytes(Path(library).read_bytes().replace(ours.encode(), theirs.encode()))
    message = run_python("-c", ROUTE, PADDLE_MOE_LIBRARY=copy).stderr.splitlines()[-1]
    assert f"built for Paddle {theirs}, but this is Paddle {ours}" in message
    assert "paddle-moe build" in message


def test_other_files_are_not_loaded(library, tmp_path):
    stale = tmp_path / "stale.so"
    stale.write_bytes(Path(library).read_bytes().replace(digest(read_sources()).encode(), b"0"))
    with pytest.raises(BuildError, match="another version of paddle_moe"):
        check_library(stale)
    with pytest.raises(BuildError, match="not a paddle_moe op library"):
        check_library(Path(shutil.which("sh")))
    with pytest.raises(BuildError, match="cannot read .* No such file"):
        check_library(tmp_path / "absent.so")


def test_no_compiler(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BuildError, match=r"absent\+\+ was not found: install g\+\+"):
        build_library()


def test_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match="nvcc was not found .* set CUDA_HOME"):
        _toolchain.find_cuda()


def test_cache_that_cannot_be_written(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(BuildError, match="Set PADDLE_MOE_CACHE to a writable folder"):
        build_library()


def test_compiler_error_is_shown(empty_cache, monkeypatch):
    broken = {"kernels/cpu/broken.cc": b"#error the planted fault\n"}
    monkeypatch.setattr(paddle_moe.build, "read_sources", lambda: broken)
    with pytest.raises(BuildError, match="(?s)kernels failed.*the planted fault.*failure.log"):
        build_library(archs="cpu")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("CPU", ()), ("90", ("90a",)), ("9.0a; 8.0", ("80", "90a")), ("sm_75,sm_120", ("75", "120"))],
)
def test_architecture_spellings(monkeypatch, setting, expected):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    assert _toolchain.architectures(setting) == expected


@pytest.mark.parametrize("setting", ["70", "hopper", "9"])
def test_bad_architectures(setting):
    with pytest.raises(BuildError, match="cpu or a list from 75 up"):
        _toolchain.architectures(setting)


def test_missing_paddle_kernels_warn_once(library, monkeypatch):
    monkeypatch.setattr(_library, "_loaded", None)
    monkeypatch.setattr(_library, "_register", lambda _: library)
    monkeypatch.setattr(_gpu, "missing_kernels_problem", lambda: "no kernels")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paddle_moe.load_ops()
        paddle_moe.load_ops()
    assert [str(each.message) for each in caught] == ["no kernels"]


@pytest.mark.gpu
def test_missing_paddle_kernels_are_detected(device):
    kernels_work = (paddle.to_tensor([41.0]) * 3).item() == 123
    problem = _gpu.missing_kernels_problem()
    assert problem is None if kernels_work else "Install Paddle 3" in problem
