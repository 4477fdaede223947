"""Each way to install. `make test-oldest` builds the ops with the oldest setuptools."""

import json
import shutil
from pathlib import Path

import pytest
from environments import LAYER_SCRIPT, PADDLES, commit_all, run

# Packaging does not depend on Paddle, nor building on the route, so no case needs every mix.
# test_packages.py shows that the old setuptools makes the same wheel and sdist as the new one.
NEWEST, OLDEST = max(PADDLES), min(PADDLES)
CASES = [("new", NEWEST, "wheel"), ("new", OLDEST, "sdist"), ("new", NEWEST, "git")]
CASES += [("old", OLDEST, "git")]


@pytest.fixture(scope="module")
def outcomes(folder, snapshot, packages, bases, shared_cache):
    """By case: the environment and its first run, or what went wrong."""

    def install_and_run(age, paddle, route):
        environment = bases[paddle].clone(folder / f"{age} {paddle} {route}")
        if age == "old":
            environment.install_back_end(age)
        source = folder / "repository"
        if route == "git":
            commit_all(shutil.copytree(snapshot, source))
        # With isolation, pip would package with the newest setuptools.
        isolation = ["--no-build-isolation"] if age == "old" else []
        package = f"git+{source.as_uri()}" if route == "git" else packages[age][route]
        try:
            environment.install("--no-cache-dir", *isolation, package)
        finally:
            shutil.rmtree(source, ignore_errors=True)
        return environment, run(environment.python, LAYER_SCRIPT, PADDLE_MOE_CACHE=shared_cache)

    def attempt(case):
        try:
            return install_and_run(*case)
        except AssertionError as failure:
            return failure

    return {case: attempt(case) for case in CASES}


def outcome(outcomes, case):
    if isinstance(result := outcomes[case], AssertionError):
        raise result
    environment, process = result
    return environment, json.loads(process.stdout)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_installs_and_computes_a_layer(outcomes, shared_cache, case):
    age, paddle, _ = case
    environment, report = outcome(outcomes, case)
    package = environment.site_packages / "paddle_moe"
    assert Path(report["package"]).parent == package
    assert Path(report["library"]).is_relative_to(shared_cache)
    assert report["paddle"] == paddle
    assert (int(report["setuptools"].partition(".")[0]) >= 80) == (age == "new")
    assert (package / "py.typed").is_file() and environment.command.is_file()


def test_a_shared_cache_holds_one_library_for_each_paddle(outcomes, shared_cache):
    """A library's name is a hash of its sources, so every route installed the same ones."""
    reports = [outcome(outcomes, case)[1] for case in CASES]
    used = {(report["paddle"], report["library"]) for report in reports}
    assert len(used) == len(PADDLES)
    assert sorted(library for _, library in used) == sorted(map(str, shared_cache.glob("*/*.so")))
