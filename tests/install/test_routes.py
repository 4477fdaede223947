"""Each way to install, on each Paddle, with old and new setuptools."""

import json
import shutil
from pathlib import Path

import pytest
from environments import AGES, LAYER_SCRIPT, OLD_TO_RUN, PADDLES, commit_all, in_parallel, run

ROUTES = ["wheel", "sdist", "git"]


@pytest.fixture(scope="module")
def outcomes(folder, snapshot, packages, bases, caches):
    """By age, Paddle and route: the environment and its first run, or what went wrong."""

    def install_and_run(age, paddle, route):
        environment = bases[paddle].clone(folder / f"{age} {paddle} {route}")
        if age == "old" and route != "wheel":
            environment.install_back_end(age)
        source = folder / f"{age} repository"
        if route == "git":
            commit_all(shutil.copytree(snapshot, source))
        # With isolation, pip would package with the newest setuptools.
        isolation = ["--no-build-isolation"] if age == "old" else []
        package = f"git+{source.as_uri()}" if route == "git" else packages[age][route]
        try:
            environment.install("--no-cache-dir", *isolation, package)
        finally:
            shutil.rmtree(source, ignore_errors=True)
        if age == "old":
            environment.install(f"setuptools=={OLD_TO_RUN}")
        return environment, run(environment.python, LAYER_SCRIPT, PADDLE_MOE_CACHE=caches[age])

    def attempt(*case):
        try:
            return install_and_run(*case)
        except AssertionError as failure:
            return failure

    def each_case(age):
        return {(p, route): attempt(age, p, route) for p in PADDLES for route in ROUTES}

    return in_parallel(each_case, AGES)


def outcome(outcomes, age, paddle, route):
    if isinstance(result := outcomes[age][paddle, route], AssertionError):
        raise result
    environment, process = result
    return environment, json.loads(process.stdout)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("paddle", PADDLES)
@pytest.mark.parametrize("age", AGES)
def test_installs_and_computes_a_layer(outcomes, caches, age, paddle, route):
    environment, report = outcome(outcomes, age, paddle, route)
    package = environment.site_packages / "paddle_moe"
    assert Path(report["package"]).parent == package
    assert Path(report["library"]).is_relative_to(caches[age])
    assert report["paddle"] == paddle
    if age == "old":
        assert report["setuptools"] == OLD_TO_RUN
    else:
        assert int(report["setuptools"].partition(".")[0]) >= 80
    assert (package / "py.typed").is_file() and environment.command.is_file()


@pytest.mark.parametrize("age", AGES)
def test_a_shared_cache_holds_one_library_for_each_paddle(outcomes, caches, age):
    """A library's name is a hash of its sources, so every route installed the same ones."""
    used = [{outcome(outcomes, age, p, route)[1]["library"] for route in ROUTES} for p in PADDLES]
    assert [len(each) for each in used] == [1] * len(PADDLES)
    assert sorted(set.union(*used)) == sorted(map(str, caches[age].glob("*/*.so")))
    assert len(set.union(*used)) == len(PADDLES)
