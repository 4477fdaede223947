"""An installed wheel in hard places: each ends in a right result or a message with the remedy."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from environments import LAYER_SCRIPT, PADDLES, PATIENCE, in_parallel, run, user_variables

# Root ignores permissions, unless it gives up the capabilities to do so.
CAPABILITIES = "-dac_override,-dac_read_search"
SETPRIV = shutil.which("setpriv") or "setpriv"  # found now, since some tests empty PATH
WITHOUT_CAPABILITIES = [SETPRIV, f"--bounding-set={CAPABILITIES}", f"--inh-caps={CAPABILITIES}"]
AS_USER = WITHOUT_CAPABILITIES if os.geteuid() == 0 else []
BUILDING = "building the ops for"
needs_both_paddles = pytest.mark.skipif(len(PADDLES) < 2, reason="no Paddle 2.6 for this Python")


@pytest.fixture(scope="module")
def users(folder, bases, packages):
    """By Paddle: an environment with the wheel."""

    def create(paddle):
        environment = bases[paddle].clone(folder / f"user {paddle}")
        environment.install(packages["new"]["wheel"])
        run(environment.command, "--version")
        return environment

    return in_parallel(create, list(PADDLES))


@pytest.fixture(scope="module")
def user(users):
    return users["3.3.1"]


@pytest.fixture(scope="module")
def libraries(users, shared_cache):
    """By Paddle: its library, in a cache that they share."""

    def build(paddle):
        built = run(users[paddle].command, "build", PADDLE_MOE_CACHE=shared_cache)
        return Path(built.stdout.removesuffix("\n"))

    return in_parallel(build, list(PADDLES))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a cache"


@pytest.fixture
def no_compiler(tmp_path):
    return {"PATH": tmp_path / "no programs", "CXX": None}


def copy_to(cache, library):
    """The library alone, where it belongs in another cache."""
    (cache / library.parent.name).mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(library, cache / library.parent.name))


@contextlib.contextmanager
def read_only(folder):
    folders = [path for path, _, _ in os.walk(folder)]
    try:
        for path in folders:
            os.chmod(path, 0o555)
        assert "denied" in run(*AS_USER, "touch", folder / "new", check=False, LC_ALL="C").stderr
        yield
    finally:
        for path in folders:
            os.chmod(path, 0o755)


def run_layer(user, *, check=True, **variables):
    return run(*AS_USER, user.python, LAYER_SCRIPT, check=check, **variables)


def library_of(result):
    return Path(json.loads(result.stdout)["library"])


def refusal(user, **variables):
    result = run_layer(user, check=False, **variables)
    assert result.returncode == 1, result.stderr  # not a crash
    _, found, message = result.stderr.rpartition("BuildError: ")
    assert found and "setup_ops.py" not in message, result.stderr
    return message


def test_no_compiler_and_the_remedy(
    folder, user, libraries, shared_cache, cache, no_compiler, tmp_path
):
    message = refusal(user, PADDLE_MOE_CACHE=cache, **no_compiler)
    assert "install g++" in message and "paddle-moe build --output" in message
    output = tmp_path / "ops.so"
    run(user.command, "build", "--archs", "cpu", "--output", output, PADDLE_MOE_CACHE=shared_cache)
    # Another environment, where Paddle is at another path than the library was linked to.
    elsewhere = user.clone(folder / "elsewhere")
    result = run_layer(elsewhere, PADDLE_MOE_LIBRARY=output, PADDLE_MOE_CACHE=cache, **no_compiler)
    assert library_of(result) == output and not cache.exists()


@pytest.mark.parametrize("paddle", PADDLES)
def test_no_compiler_and_a_filled_read_only_cache(users, libraries, cache, no_compiler, paddle):
    copies = {each: copy_to(cache, library) for each, library in libraries.items()}
    with read_only(cache):
        result = run_layer(users[paddle], PADDLE_MOE_CACHE=cache, **no_compiler)
    assert library_of(result) == copies[paddle]


def test_read_only_cache_filled_by_another_compiler(user, libraries, cache):
    copy = copy_to(cache, libraries["3.3.1"])
    with read_only(cache):
        assert library_of(run_layer(user, PADDLE_MOE_CACHE=cache, CXX="g++ -w")) == copy


def test_read_only_empty_cache(user, cache):
    cache.mkdir()
    with read_only(cache):
        message = refusal(user, PADDLE_MOE_CACHE=cache)
    assert str(cache) in message and "Set PADDLE_MOE_CACHE to a writable folder" in message


@needs_both_paddles
@pytest.mark.parametrize(("ours", "theirs"), [("3.3.1", "2.6.2"), ("2.6.2", "3.3.1")])
def test_library_of_the_other_paddle(users, libraries, cache, no_compiler, ours, theirs):
    named = refusal(users[ours], PADDLE_MOE_LIBRARY=libraries[theirs])
    copy_to(cache, libraries[theirs])
    cached = refusal(users[ours], PADDLE_MOE_CACHE=cache, **no_compiler)
    for message in (named, cached):
        assert f"built for Paddle {theirs}" in message and f"this is Paddle {ours}" in message
        assert "paddle-moe build" in message


def test_truncated_library(user, libraries, cache, no_compiler):
    shutil.copytree(libraries["3.3.1"].parents[1], cache)
    library = cache / Path(*libraries["3.3.1"].parts[-2:])
    os.truncate(library, library.stat().st_size // 2)
    assert "truncated or damaged" in refusal(user, PADDLE_MOE_CACHE=cache, **no_compiler)
    result = run_layer(user, PADDLE_MOE_CACHE=cache)
    assert library_of(result) == library and "truncated or damaged: replacing" in result.stderr


def test_eight_processes_build_once_with_nothing_writable_but_tmp(user, tmp_path):
    home, temporary = tmp_path / "home", tmp_path / "a tmp"
    home.mkdir()
    temporary.mkdir()
    with read_only(home), read_only(user.site_packages):
        results = in_parallel(lambda _: run_layer(user, HOME=home, TMPDIR=temporary), range(8))
    (library,) = {library_of(result) for result in results.values()}
    assert library.is_relative_to(temporary / f"paddle_moe-{os.getuid()}")
    said = "".join(result.stderr for result in results.values())
    assert said.count(BUILDING) == 1 and "waiting for another process" in said


def programs_in(folder):
    """The names of the processes that work in it."""
    names = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                names.append((process / "comm").read_text().strip())
    return names


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def interrupt(user, cache, signal_number, *, after):
    """Signals a build, as a terminal does, once it has said `after` and a compiler is running."""
    with subprocess.Popen(
        [user.command, "build"],
        env=user_variables(PADDLE_MOE_CACHE=cache),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `pytest &` ignores it
    ) as process:
        assert any(after in line for line in process.stderr)
        wait_until(lambda: "cc1plus" in programs_in(cache) or process.poll() is not None)
        os.killpg(process.pid, signal_number)
        said = process.stderr.read()
    assert "Traceback" not in said and not list(cache.glob("*/*.so"))
    return process.returncode


def test_interrupted_builds_resume(user, cache):
    for step in ("kernels/cpu/", "compiling the Paddle bindings"):
        assert interrupt(user, cache, signal.SIGINT, after=step) == 130
        wait_until(lambda: not programs_in(cache))
        assert not list(cache.glob("*/out/*.so"))  # The compilers were stopped, not left to finish.
        assert interrupt(user, cache, signal.SIGKILL, after=step) == -signal.SIGKILL
    result = run_layer(user, PADDLE_MOE_CACHE=cache)
    assert library_of(result).is_relative_to(cache)
    assert "kernels/cpu/" not in result.stderr  # What was compiled is kept.
    assert not programs_in(cache)
