import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import paddle
import pytest
from support import ROOT, run_python
from support.libraries import TINY_BUILD, stand_in

import paddle_moe
from paddle_moe import BuildError, _gpu
from paddle_moe.build import _architectures, _cache, _library, _toolchain, build_library
from paddle_moe.build._builder import find_or_plan
from paddle_moe.build._stamp import check_library, digest, paddle_build, read_sources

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


DAMAGE = {
    "empty": lambda data: b"",
    "header only": lambda data: data[:40],
    "half": lambda data: data[: len(data) // 2],
    "last page lost": lambda data: data[:-4096],
    "last page zeroed": lambda data: data[:-4096] + bytes(4096),
    "one bit": lambda data: data[:99999] + bytes([data[99999] ^ 1]) + data[100000:],
    "stamp": lambda data: data.replace(b'"sources": "', b'"sources": ?'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_library_is_not_loaded(library, tmp_path, damage):
    copy = tmp_path / "ops.so"
    copy.write_bytes(DAMAGE[damage](Path(library).read_bytes()))
    with pytest.raises(BuildError, match="truncated or damaged. Rebuild it with `paddle-moe build"):
        check_library(copy)


def test_stripped_library_is_accepted(library, tmp_path):
    subprocess.run(["strip", library, "-o", tmp_path / "ops.so"], check=True)
    assert check_library(tmp_path / "ops.so") == check_library(Path(library))


def test_without_nvcc_a_cached_library_for_more_gpus_serves(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("PADDLE_MOE_NVCC_FLAGS", raising=False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
    stand_in(empty_cache, ["75"], ["-G"])
    both = stand_in(empty_cache, ["80", "90a"])
    assert build_library(archs="90") == both
    with pytest.raises(BuildError, match="(?s)nvcc was not.*NVCC_FLAGS.*no code for sm_75"):
        build_library(archs="75")


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    """Returns the folder that stands in for the cache."""
    for name in ("PADDLE_MOE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"paddle_moe-{os.getuid()}"


def test_without_a_home_the_cache_is_temporary_and_private(no_home):
    workspace = find_or_plan("cpu").workspace
    assert workspace.parent == no_home and not no_home.exists()
    with _cache.locked(workspace, on_wait=pytest.fail):
        assert no_home.stat().st_mode & 0o777 == 0o700


def test_a_temporary_cache_that_others_can_write_is_not_used(no_home):
    no_home.mkdir(mode=0o700)
    cached = stand_in(no_home, [])
    assert build_library(archs="cpu") == cached
    no_home.chmod(0o777)
    with pytest.raises(BuildError, match="Set PADDLE_MOE_CACHE to a writable folder"):
        build_library(archs="cpu")


# Its first compilation kills the builder and Ninja, which leads the session. Then it lingers, and
# writes half an object.
ORPHANED_COMPILER = """#!/bin/sh
here=$(dirname "$0")
case "$*" in *answer.cc*)
  if mkdir "$here/started" 2>/dev/null; then
    ninja=$(cut -d' ' -f6 /proc/$$/stat)
    [ "$(cut -d' ' -f4 "/proc/$ninja/stat")" = "$BUILDER" ] || exit 1
    kill -KILL "$BUILDER" "$ninja"
    while [ -d "$here/started" ] && [ ! -e "$here/released" ]; do sleep 0.05; done
    echo half >objects/kernels/cpu/answer.cc.o
    exit
  fi
esac
exec g++ "$@"
"""


def test_a_build_waits_for_the_compilers_of_a_killed_one(empty_cache, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(ORPHANED_COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    try:
        assert run_python("-c", TINY_BUILD).returncode == -signal.SIGKILL
        second = subprocess.Popen([sys.executable, "-c", TINY_BUILD], cwd=ROOT, **pipes)
        first_words = next(line for line in second.stderr if line.startswith("paddle_moe: "))
    finally:
        (tmp_path / "released").touch()
    printed, errors = second.communicate()
    assert "waiting for another process" in first_words and second.returncode == 0, errors
    assert ctypes.CDLL(printed.strip()).answer() == 42


def test_files_emptied_by_a_crash_of_the_machine_are_made_again(empty_cache):
    library = Path(run_python("-c", TINY_BUILD).stdout.strip())
    for path in (library, library.parent / "objects/kernels/cpu/answer.cc.o"):
        before = path.stat()
        path.write_bytes(b"")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    # The bindings must find this Paddle however Python was started.
    again = run_python("-c", TINY_BUILD, PYTHONSAFEPATH=1)
    assert again.stdout.strip() == str(library), again.stderr
    assert ctypes.CDLL(str(library)).answer() == 42


@pytest.mark.parametrize(
    ("variable", "setting", "message"),
    [("MAX_JOBS", "many", "MAX_JOBS must be a number"), ("CXX", "'g++", "cannot parse CXX=")],
)
def test_bad_settings(empty_cache, monkeypatch, variable, setting, message):
    monkeypatch.setenv(variable, setting)
    with pytest.raises(BuildError, match=message):
        build_library(archs="cpu")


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
    monkeypatch.setattr(paddle_moe.build._builder, "read_sources", lambda: broken)
    with pytest.raises(BuildError, match="(?s)kernels failed.*the planted fault.*failure.log"):
        build_library(archs="cpu")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("CPU", ()), ("90", ("90a",)), ("9.0a; 8.0", ("80", "90a")), ("sm_75,sm_120", ("75", "120"))],
)
def test_architecture_spellings(monkeypatch, setting, expected):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    assert _architectures.architectures(setting) == expected


@pytest.mark.parametrize("setting", ["70", "hopper", "9"])
def test_bad_architectures(setting):
    with pytest.raises(BuildError, match="cpu or a list from 75 up"):
        _architectures.architectures(setting)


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
