"""Checks paddle_moe on this machine's GPU, and prints a table of the results.

Parts: the GPU tests, 2,000 random configurations, 12,000 graph replays, tensors past 2³¹ elements,
2 and 4 ranks over NCCL, and compute-sanitizer's three tools over each kernel family.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORKLOAD = "tests/kernels/test_kernel_families.py"
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
# These need downloads or other packages.
LEFT_OUT = ["examples/test_granite.py", "checkpoints/test_checkpoints_families.py"]
LEFT_OUT += ["checkpoints/test_checkpoints_hub.py", "checkpoints/test_checkpoints_libraries.py"]
LEFT_OUT += ["paddleformers_integration"]
BACK_ENDS = ["gpu", "sm80", "sm86", "portable"]
OTHER_PARTS = ["ops/test_random.py", "concurrency/test_replays.py", "distributed/test_nccl.py"]
# Each part's arguments for pytest, and whether several processes may share it. The replays measure
# the whole GPU's memory, and the large tensors fill it.
PYTEST_PARTS = {
    "tests": (["-m", "gpu and not large", *(f"--ignore=tests/{f}" for f in OTHER_PARTS)], True),
    "random": (["-m", "gpu", "tests/ops/test_random.py", "--configurations=0-1999"], True),
    "replays": (["-m", "gpu", "tests/concurrency/test_replays.py"], False),
    "large": (["-m", "gpu and large"], False),
    "nccl": (["-m", "gpu", "tests/distributed/test_nccl.py"], False),
}
PARTS = [*PYTEST_PARTS, *SANITIZER_TOOLS]
# Builds the library too, so that no job's time limit has to cover that.
PROBE = "import paddle_moe as m; print(*m._gpu.names(), sep='\\n'); m._gpu.count() and m.load_ops()"
PYTEST_SUMMARY = re.compile(r"^(\d+ \w+.*) in [\d.]+s", re.MULTILINE)
FAILED_TEST = re.compile(r"^(?:FAILED|ERROR) (tests/.*)", re.MULTILINE)
MOST_NAMED = 20
SANITIZER_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (.*)", re.MULTILINE)


@dataclass
class Job:
    part: str
    name: str
    command: list
    timeout: float
    environment: dict = field(default_factory=dict)


@dataclass
class Result:
    job: Job
    passed: bool
    summary: str
    seconds: float


def families():
    return re.findall(r"^def test_(\w+)", (ROOT / WORKLOAD).read_text(), re.MULTILINE)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    add("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="processes at a time")
    add("--logs", type=Path, default=ROOT / "build" / "verify-gpu", help="a folder for the logs")
    add("--families", nargs="+", choices=families(), default=families(), help="for the sanitizer")
    add(
        "--back-ends", nargs="+", choices=BACK_ENDS, default=BACK_ENDS, help="gpu is the card's own"
    )
    add("--timeout", type=float, default=900, help="seconds for each process")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"a part must be one of {', '.join(PARTS)}; got {unknown[0]}")
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    options.parts = [part for part in PARTS if part in (options.parts or PARTS)]
    return options


def environment(**more):
    """The processes share the cores, so each gets one thread for NumPy."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return {**os.environ, **threads, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **more}


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    return found or sys.exit(
        f"compute-sanitizer is neither on PATH nor in {toolkit}. Install the CUDA toolkit, "
        f"set CUDA_HOME, or name the parts that do without it: {' '.join(PYTEST_PARTS)}"
    )


def find_gpus():
    command = [sys.executable, "-c", PROBE]
    probe = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        sys.exit("paddle_moe did not load: see the error above")
    return re.findall(r".*\(sm_\d+\)", probe.stdout) or sys.exit(
        "Paddle sees no GPU. This needs an NVIDIA GPU, its driver and a GPU build of Paddle; "
        "`make test` runs what can run without them."
    )


def pytest_command(back_ends, *arguments):
    """Of the back ends, the tests run those that the card and the library have."""
    chosen = [f"--back-end={name}" for name in back_ends]
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", *chosen, *arguments]


def pytest_job(part, options):
    arguments, shareable = PYTEST_PARTS[part]
    ignored = [f"--ignore=tests/{name}" for name in LEFT_OUT]
    command = pytest_command(options.back_ends, *arguments, *ignored)
    if shareable and options.jobs > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(options.jobs)]
    return Job(part, part, [*command, "--durations=5"], options.timeout)


def sanitizer_job(sanitizer, tool, family, port, options):
    """One test in one process, since compute-sanitizer hangs under pytest-xdist."""
    # Where Paddle has no kernels for the GPU, its own launches fail, which is no finding of ours.
    flags = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    flags += ["--port", str(port)]
    # The portable kernels are a family of their own.
    tuned = [name for name in options.back_ends if name != "portable"] or options.back_ends
    command = [sanitizer, *flags, *pytest_command(tuned, "-m", "gpu", f"{WORKLOAD}::test_{family}")]
    no_pool = {"FLAGS_use_system_allocator": "1"}  # the pool would hide overruns
    return Job(tool, f"{tool}-{family}", command, options.timeout, no_pool)


def judge(job, status, log):
    """Whether the job passed, and a summary. A run that checked nothing has not passed."""
    if status is None:
        return False, f"timed out after {job.timeout:g} s"
    tests = (PYTEST_SUMMARY.findall(log) or [f"no test result, exit status {status}"])[-1]
    passed = status == 0 and " passed" in tests
    if job.part not in SANITIZER_TOOLS:
        return passed, "\n    ".join([tests, *FAILED_TEST.findall(log)[:MOST_NAMED]])
    findings = SANITIZER_SUMMARY.findall(log) or ["no summary from compute-sanitizer"]
    # racecheck's warnings do not change its exit status.
    clean = all(set(re.findall(r"\d+", each)) == {"0"} for each in findings)
    return passed and clean, f"{tests}; {'; '.join(findings)}"


class Runner:
    """Runs each job in a process group of its own, which ends with the job or with this script."""

    def __init__(self, logs):
        self.logs, self.running = logs, set()

    def run(self, job):
        path, start = self.logs / f"{job.name}.log", time.monotonic()
        with path.open("w") as log:
            process = subprocess.Popen(
                job.command,
                cwd=ROOT,
                env=environment(**job.environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.running.add(process)
        try:
            status = process.wait(job.timeout)
        except subprocess.TimeoutExpired:
            status = None
            self.stop(process)
        self.running.remove(process)
        verdict = judge(job, status, path.read_text(errors="replace"))
        result = Result(job, *verdict, time.monotonic() - start)
        print(f"{job.name}: {result.summary} ({result.seconds:.0f} s)\n", end="", flush=True)
        return result

    def run_all(self, jobs, at_once):
        pool = ThreadPoolExecutor(at_once)
        try:
            return list(pool.map(self.run, jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(self.running):
                self.stop(process)

    @staticmethod
    def stop(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def table(results, parts):
    lines = [f"{'Part':<10} {'Result':<7} {'Seconds':>7}  Details"]
    for part in parts:
        mine = [result for result in results if result.job.part == part]
        failed = [result for result in mine if not result.passed]
        details = mine[0].summary.partition("\n")[0]
        if part in SANITIZER_TOOLS:
            details = (
                f"{len(mine) - len(failed)} of {len(mine)} families clean; time of the slowest"
            )
        verdict, seconds = "FAILED" if failed else "ok", max(result.seconds for result in mine)
        lines.append(f"{part:<10} {verdict:<7} {seconds:>7.0f}  {details}")
        lines += [f"  {result.job.name}.log: {result.summary}" for result in failed]
    return "\n".join(lines)


def main(arguments=None):
    options = parse(arguments)
    tools = [part for part in options.parts if part in SANITIZER_TOOLS]
    sanitizer = find_sanitizer() if tools else None
    gpus = find_gpus()
    options.logs.mkdir(parents=True, exist_ok=True)
    runner = Runner(options.logs)
    in_turn = [pytest_job(part, options) for part in options.parts if part in PYTEST_PARTS]
    # By default every compute-sanitizer uses the same ten ports, and there may be more jobs.
    ports = itertools.count(10_000, 10)
    at_once = [
        sanitizer_job(sanitizer, tool, family, next(ports), options)
        for tool in tools
        for family in options.families
    ]
    results = runner.run_all(in_turn, 1) + runner.run_all(at_once, options.jobs)
    print(f"\n{gpus[0]}; logs in {options.logs}\n{table(results, options.parts)}")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the jobs end too
    sys.exit(main())
