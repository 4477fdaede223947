"""Toolkits, drivers and cards. They are stand-ins, so that every machine can try every mix."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from support import run_python
from support.libraries import TINY_BUILD, stand_in

import paddle_moe
from paddle_moe import BuildError, _gpu, build, cli
from paddle_moe.build import _library
from paddle_moe.build._compile import Compilation

NVCC = """#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' {cards} ;;
  --dryrun*) ;;
  *) for word; do shift; [ "$word" = -MD ] && break; done
     echo '{report}' >&2
     exec g++ -xc++ -MD "$@" ;;
esac
"""
CLEAN = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
SPILL = "8 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads"
SERIALISED = "ptxas info : (C7515) Potential Performance Loss: wgmma.mma_async are serialized"
HOPPER_SOURCE = "kernels/gemm/sm90/tiny.cu"
SM80_SOURCE = "kernels/gemm/sm80/tiny.cu"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(...) sets up a card, a driver and a toolkit, with an empty cache."""

    def set_up(card=90, driver=(13, 0), toolkit="13.0", report=CLEAN):
        cards = "75 80 86 89 90" + (" 100 120" if float(toolkit or 0) >= 12.8 else "")
        if toolkit:
            nvcc = tmp_path / "bin" / "nvcc"
            nvcc.parent.mkdir(exist_ok=True)
            nvcc.write_text(NVCC.format(release=toolkit, cards=cards, report=report))
            nvcc.chmod(0o755)
        monkeypatch.setattr(_gpu, "count", lambda: 1 if card else 0)
        monkeypatch.setattr(_gpu, "capability", lambda index=None: card)
        monkeypatch.setattr(_gpu, "is_default_device", lambda: bool(card))
        monkeypatch.setattr(_gpu, "driver_release", lambda: driver, raising=False)
        return tmp_path / "cache"

    for name in ("LIBRARY", "ARCHS", "NVCC_FLAGS", "BACKEND"):
        monkeypatch.delenv(f"PADDLE_MOE_{name}", raising=False)
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda index=None: "a card")
    monkeypatch.setattr(_gpu, "driver_is_present", lambda: True)
    monkeypatch.setattr(_gpu, "missing_kernels_problem", lambda: None)
    return set_up


@pytest.fixture
def tiny_sources(monkeypatch):
    """Makes a build take a moment: three empty sources, and bindings that are only the stamp."""
    sources = {HOPPER_SOURCE: b"", SM80_SOURCE: b"", "kernels/rows/tiny.cu": b""}
    for module in (build._builder, build._stamp):
        monkeypatch.setattr(module, "read_sources", lambda: sources)

    def run(self, command, step, run=Compilation._run):
        if command[0] == sys.executable:
            (self.workspace / "out").mkdir()
            command = ["g++", "-shared", "-fPIC", "bindings.cc", "-o", "out/paddle_moe_ops.so"]
        run(self, command, step)

    monkeypatch.setattr(Compilation, "_run", run)


def info(capsys, status):
    capsys.readouterr()
    assert cli.main(["info"]) == status
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("toolkit", "card", "needed"),
    [("12.0", 90, "12.1"), ("12.6", 100, "12.8"), ("12.6", 120, "12.8"), ("12.8", 121, "12.9")],
)
def test_a_toolkit_too_old_for_the_card_is_refused(
    machine, tiny_sources, capsys, toolkit, card, needed
):
    cache = machine(card, toolkit=toolkit)
    message = f"needs CUDA Toolkit {needed} or later"
    with pytest.raises(BuildError, match=f"sm_{card}a? {message}.* is {toolkit}.1: set CUDA_HOME"):
        build.build_library()
    assert info(capsys, 1).count(message) == 1
    assert not cache.exists()


def test_the_version_named_is_enough_for_every_card(machine, tiny_sources):
    machine(toolkit="12.0")
    with pytest.raises(BuildError, match="sm_120 needs CUDA Toolkit 12.8"):
        build.build_library(archs="80,90,120")


def test_a_card_that_the_toolkit_does_not_know_is_refused(machine, tiny_sources):
    machine(card=150)
    with pytest.raises(BuildError, match="sm_120 but not for sm_150"):
        build.build_library()


@pytest.mark.parametrize(("toolkit", "card"), [("12.0", 89), ("12.1", 90), ("12.8", 120)])
def test_the_first_toolkit_for_a_card_is_accepted(machine, capsys, toolkit, card):
    machine(card, toolkit=toolkit)
    printed = info(capsys, 0)
    assert "will build in" in printed and ("launches overlap only" in printed) == (card == 90)


@pytest.mark.parametrize("card", [80, 86, 89, 90, 100, 120])
def test_a_library_for_80_and_90_serves_every_later_card(machine, monkeypatch, capsys, card):
    library = stand_in(machine(card, toolkit=None), ["80", "90a"])
    assert build.build_library() == library
    info(capsys, 0)
    monkeypatch.setenv("PADDLE_MOE_LIBRARY", str(library))
    assert ("Hopper" in info(capsys, 0)) == (card == 90)


@pytest.mark.parametrize(("built_for", "card"), [("80", 75), ("86", 80), ("90a", 89)])
def test_a_library_serves_no_earlier_card(machine, monkeypatch, capsys, built_for, card):
    library = stand_in(machine(card, toolkit=None), [built_for])
    with pytest.raises(BuildError, match=f"no code for sm_{card}"):
        build.build_library()
    monkeypatch.setenv("PADDLE_MOE_LIBRARY", str(library))
    printed = info(capsys, 1)
    assert f"no code for sm_{card}" in printed and f"--archs {card}" in printed


def test_ptx_is_the_last_resort_on_hopper_and_says_so(machine, monkeypatch, capsys):
    cache = machine(90, toolkit=None)
    ampere = stand_in(cache, ["80"])
    assert build.build_library() == ampere
    assert "only the slower kernels of other cards" in info(capsys, 1)
    monkeypatch.setattr(_library, "_loaded", None)
    monkeypatch.setattr(_library, "_register", str)
    with pytest.warns(RuntimeWarning, match="only the slower kernels of other cards"):
        paddle_moe.load_ops()
    with pytest.raises(BuildError, match="no code for sm_90a"):
        build.build_library(archs="90")
    hopper = stand_in(cache, ["90a"])
    assert build.build_library() == hopper


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_all_but_hoppers_sources_carry_ptx(machine, tiny_sources, monkeypatch):
    machine()
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv("PADDLE_MOE_NVCC_FLAGS", "--no-compress")
    objects = build.build_library(archs="80,90").parent / "objects"
    portable = (objects / "kernels/rows/tiny.cu.o").read_bytes()
    assert b".target sm_80\n" in portable and b".target sm_90\n" in portable
    assert b".target" not in (objects / f"{HOPPER_SOURCE}.o").read_bytes()
    sm80 = (objects / f"{SM80_SOURCE}.o").read_bytes()
    assert b".target sm_80\n" in sm80 and b".target sm_90" not in sm80


@pytest.mark.parametrize(
    ("archs", "compiled"),
    [
        ("75", []),
        ("90", [HOPPER_SOURCE]),
        ("75,89", [SM80_SOURCE]),
        ("120", [SM80_SOURCE]),
        ("80,90", [HOPPER_SOURCE, SM80_SOURCE]),
    ],
)
def test_only_the_back_ends_of_the_cards_are_compiled(machine, tiny_sources, archs, compiled):
    machine()
    objects = build.build_library(archs=archs).parent / "objects"
    assert [s for s in (HOPPER_SOURCE, SM80_SOURCE) if (objects / f"{s}.o").exists()] == compiled


@pytest.mark.parametrize(
    ("card", "built_for", "setting", "status", "answer"),
    [
        (75, ["75", "80"], "auto", 0, "portable GPU"),
        (86, ["80"], "auto", 0, "sm80 ("),
        (120, ["80", "90a"], "auto", 0, "sm80 ("),
        (120, ["90a"], "auto", 0, "portable GPU"),
        (89, ["89"], "portable", 0, "portable GPU"),
        (90, ["80", "90a"], "sm80", 0, "sm80 ("),
        (90, ["80", "90a"], "sm86", 0, "sm80 ("),
        (90, ["90a", "120"], "sm80", 1, "no sm80 kernels for sm_90"),
        (75, ["75", "80"], "sm80", 1, "no sm80 kernels for sm_75"),
    ],
)
def test_info_names_the_back_end(
    machine, monkeypatch, capsys, card, built_for, setting, status, answer
):
    library = stand_in(machine(card, toolkit=None), built_for)
    monkeypatch.setenv("PADDLE_MOE_LIBRARY", str(library))
    monkeypatch.setenv("PADDLE_MOE_BACKEND", setting)
    assert answer in info(capsys, status)


def test_a_driver_too_old_for_the_toolkit_is_named(machine, tiny_sources, monkeypatch, capsys):
    machine(driver=(12, 8))
    message = "driver supports CUDA 12.8, but the ops use nvcc 13.0.1: update the driver to 580"
    assert message in info(capsys, 1)
    library = build.build_library()
    assert message in capsys.readouterr().err
    machine(driver=(12, 2), toolkit="12.6")  # A driver runs machine code of its major version.
    assert "launches overlap only" in info(capsys, 0)
    machine(driver=(12, 8), toolkit="12.6")  # What counts is the toolkit that made the library.
    monkeypatch.setenv("PADDLE_MOE_LIBRARY", str(library))
    assert message in info(capsys, 1)


def test_ptx_needs_a_driver_as_new_as_its_toolkit(machine, monkeypatch, capsys):
    monkeypatch.setenv("PADDLE_MOE_ARCHS", "80")
    machine(120, driver=(12, 8), toolkit="12.9")
    assert "whose PTX it cannot compile for sm_120" in info(capsys, 1)
    machine(120, driver=(12, 9), toolkit="12.9")
    info(capsys, 0)


@pytest.mark.parametrize(
    ("driver", "remedy"), [((11, 8), "update the driver to 525"), ((12, 0), "CUDA_VISIBLE_DEVICES")]
)
def test_why_paddle_sees_no_gpu(machine, capsys, driver, remedy):
    machine(card=None, driver=driver)
    assert remedy in info(capsys, 1)


def test_the_drivers_version_is_read_from_the_driver(tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }'
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    program = "import paddle_moe; print(paddle_moe._gpu.driver_release())"
    result = run_python("-c", program, LD_LIBRARY_PATH=tmp_path)
    assert result.stdout.strip() == "(12, 4)", result.stderr


@pytest.mark.parametrize("report", [CLEAN, SPILL, SERIALISED], ids=["clean", "spill", "serialised"])
def test_a_build_that_ptxas_slows_says_so(machine, tiny_sources, monkeypatch, capsys, report):
    machine(report=report)
    slow = report != CLEAN
    message = f"spilled registers in 1 of the Hopper sources, such as {HOPPER_SOURCE}"
    library = build.build_library()
    assert (message in capsys.readouterr().err) == slow
    assert (message in info(capsys, slow)) == slow
    monkeypatch.setenv("PADDLE_MOE_LIBRARY", shutil.move(library, library.parents[2]))
    assert (message in info(capsys, slow)) == slow


@pytest.mark.parametrize(("card", "index"), [(90, "cu126"), (100, "cu129"), (120, "cu129")])
def test_the_paddle_advised_has_kernels_for_the_card(monkeypatch, card, index):
    monkeypatch.setattr(_gpu, "is_default_device", lambda: True)
    monkeypatch.setattr(_gpu, "capability", lambda: card)
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: False, raising=False)
    monkeypatch.setattr(paddle, "to_tensor", lambda values: paddle.zeros(values.shape))
    assert _gpu.missing_kernels_problem().endswith(f"/{index}/")


def test_paddles_own_list_of_architectures_does_not_stop_the_build(tmp_path):
    # Every process of the build takes this Paddle for a GPU wheel.
    patch = "import zlib, paddle\npaddle.base.core.is_compiled_with_cuda = lambda: True\n"
    (tmp_path / "sitecustomize.py").write_text(patch)
    result = run_python(
        "-c",
        TINY_BUILD,
        PYTHONPATH=f"{Path(paddle_moe.__file__).parents[1]}:{tmp_path}",
        PADDLE_MOE_CACHE=tmp_path / "cache",
        PADDLE_CUDA_ARCH_LIST="8.0 9.0a",
    )
    assert result.returncode == 0, result.stderr
    assert ctypes.CDLL(result.stdout.strip()).answer() == 42
