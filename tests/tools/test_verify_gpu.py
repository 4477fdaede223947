"""verify_gpu.py's own logic, on a stand-in project and with a stand-in for compute-sanitizer."""

import fcntl
import sys

import pytest
import verify_gpu
from support import run_python

# It runs the program, unless MOCK_TOOL names this tool: then it does as MOCK_DOES says.
SANITIZER = f"""#!{sys.executable}
import os, subprocess, sys
tool, program = sys.argv[2], sys.argv[9:]
assert sys.argv[3:8] == ["--report-api-errors", "no", "--error-exitcode", "1", "--port"]
open("port" + sys.argv[8], "x")  # This fails if two jobs have the same port.
assert os.environ["FLAGS_use_system_allocator"] == "1" and "-n" not in program
does = os.environ["MOCK_DOES"] if os.environ.get("MOCK_TOOL") == tool else ""
if does == "hang":
    hold = "import fcntl, time; f = open('lock', 'w'); fcntl.flock(f, 2); time.sleep(600)"
    program = [sys.executable, "-c", hold]
status = subprocess.run(program).returncode
if tool == "racecheck":
    n = int(does == "warn")
    print(f"========= RACECHECK SUMMARY: {{n}} hazards displayed (0 errors, {{n}} warnings)")
elif does != "nothing":
    print(f"========= ERROR SUMMARY: {{10 * (does == 'find')}} errors")
sys.exit(status or does == "find")
"""
CONFTEST = """
import pytest
def pytest_addoption(parser):
    parser.addoption("--configurations")
    parser.addoption("--back-end", action="append")
@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def device(request): assert request.param == "gpu"
"""
FILES = {
    "conftest.py": CONFTEST,
    "kernels/test_kernel_families.py": "def test_plan(device): pass\ndef test_gemm(device): pass",
    "ops/test_random.py": "def test_one(device, request):\n"
    "    assert request.config.getoption('configurations') == '0-1999'",
    "concurrency/test_replays.py": "def test_one(device): pass",
    "distributed/test_nccl.py": "def test_one(device): pass",
    "kernels/test_large.py": "import pytest\n@pytest.mark.large\ndef test_one(device): pass",
    "examples/test_granite.py": "raise ImportError",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "tests" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "tests" / name).write_text(text)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n gpu\n large")
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(verify_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(verify_gpu, "PROBE", "print('A card (sm_90)')")
    return tmp_path


def verify(capsys, *arguments):
    """The exit status and the table's lines."""
    status = verify_gpu.main(list(arguments))
    return status, capsys.readouterr().out.partition("Details\n")[2].splitlines()


def test_every_part_runs_its_own_tests(project, capsys):
    status, table = verify(capsys, "--jobs", "1", "--logs", str(project / "logs"))
    assert status == 0
    assert [line.split()[:2] for line in table] == [[part, "ok"] for part in verify_gpu.PARTS]
    assert [line.split()[3] for line in table] == ["2", "1", "1", "1", "1", "2", "2", "2"]
    assert len(list((project / "logs").iterdir())) == 5 + 3 * 2


@pytest.mark.parametrize(
    ("tool", "does", "message"),
    [
        ("memcheck", "find", "10 errors"),
        ("racecheck", "warn", "1 warnings"),
        ("synccheck", "nothing", "no summary"),
    ],
)
def test_a_finding_fails_and_names_its_log(project, capsys, monkeypatch, tool, does, message):
    monkeypatch.setenv("MOCK_TOOL", tool)
    monkeypatch.setenv("MOCK_DOES", does)
    status, (row, detail) = verify(capsys, tool, "--families", "gemm")
    assert status == 1 and row.split()[:2] == [tool, "FAILED"]
    assert f"{tool}-gemm.log" in detail and message in detail


@pytest.mark.parametrize("body", ["assert False", "pytest.skip()", "os._exit(0)"])
def test_a_test_that_does_not_pass_fails_its_family_alone(project, capsys, body):
    text = f"import os, pytest\ndef test_plan(device): pass\ndef test_gemm(device): {body}"
    (project / verify_gpu.WORKLOAD).write_text(text)
    status, (row, detail) = verify(capsys, "memcheck", "--jobs", "2")
    assert status == 1 and "1 of 2 families" in row and "memcheck-gemm.log" in detail


def test_the_table_names_each_failed_test(project, capsys):
    (project / "tests/concurrency/test_replays.py").write_text("def test_one(device): assert 0")
    status, (_, _, name) = verify(capsys, "replays")
    assert status == 1 and "tests/concurrency/test_replays.py::test_one[gpu]" in name


def test_a_hang_is_ended_with_its_children(project, capsys, monkeypatch):
    monkeypatch.setenv("MOCK_TOOL", "memcheck")
    monkeypatch.setenv("MOCK_DOES", "hang")
    status, (_, detail) = verify(capsys, "memcheck", "--families", "plan", "--timeout", "2")
    assert status == 1 and "timed out" in detail
    with (project / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a child that lived on would hold it


def test_no_sanitizer_is_refused_only_if_it_is_needed(project, capsys, monkeypatch):
    (project / "compute-sanitizer").unlink()
    monkeypatch.setenv("CUDA_HOME", str(project))
    with pytest.raises(SystemExit, match="compute-sanitizer is neither on PATH nor in"):
        verify_gpu.main([])
    assert verify(capsys, "replays")[0] == 0


@pytest.mark.parametrize("arguments", [["memchek"], ["--families", "gem"], ["--jobs", "0"]])
def test_bad_arguments_are_refused(project, capsys, arguments):
    with pytest.raises(SystemExit):
        verify_gpu.main(arguments)
    assert "error: " in capsys.readouterr().err


def test_no_gpu_is_refused():
    result = run_python(verify_gpu.__file__, "tests", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "Paddle sees no GPU" in result.stderr
