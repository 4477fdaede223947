"""Runs a step of the build in a child process, and reports on it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from ._errors import BuildError
from ._permissions import UMASK, write_file


def say(message: str) -> None:
    print(f"paddle_moe: {message}", file=sys.stderr, flush=True)


def run_step(
    step: str, command: list[str], *, workspace: Path, lock: int, variables: dict[str, str]
) -> None:
    output = []
    with subprocess.Popen(
        command,
        cwd=workspace,
        env={**os.environ, "NINJA_STATUS": "[%f/%t] ", **variables},
        stdin=subprocess.PIPE,  # When this pipe closes, _link.py knows that we have died.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        pass_fds=[lock],
        umask=UMASK,
        start_new_session=True,  # One signal then reaches its compilers too.
    ) as process:
        try:
            for line in process.stdout or ():
                output.append(line)
                if re.match(r"\[\d+/\d+\] ", line):
                    say(line.rstrip())
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.communicate()
            raise
    if process.returncode != 0:
        log = workspace / "failure.log"
        write_file(log, "".join(output).encode())
        errors = [line for line in output if "error" in line.lower()] or output[-10:]
        killed = process.returncode == -signal.SIGKILL or any("Killed" in line for line in output)
        remedy = (
            "A compiler was killed, most often for lack of memory: try again with MAX_JOBS=1."
            if killed
            else "`paddle-moe info` shows the compilers in use; CXX and CUDA_HOME choose others."
        )
        raise BuildError(
            f"{step} failed:\n{''.join(errors[:10])}The whole output is in {log}. {remedy}"
        )
