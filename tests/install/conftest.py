"""Each Paddle is installed once. Every path here has a space in it, on purpose."""

import shutil

import pytest
from environments import AGES, PADDLES, Environment, copy_project, in_parallel, run


@pytest.fixture(scope="session")
def library():
    """Replaces the ordinary suite's fixture: these tests load no ops into their own process."""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install") / "a folder"
    folder.mkdir()
    yield folder
    in_parallel(lambda each: run("rm", "-rf", each), list(folder.iterdir()))  # several gigabytes


@pytest.fixture(scope="session")
def snapshot(folder):
    """The working tree as it was when the tests began. Tests package copies of it."""
    return copy_project(folder / "snapshot")


@pytest.fixture(scope="session")
def packagers(folder):
    """By the age of their setuptools."""

    def create(age):
        environment = Environment.create(folder / f"{age} packager")
        environment.install_back_end(age)
        environment.install("build")
        return environment

    return in_parallel(create, AGES)


@pytest.fixture(scope="session")
def packages(folder, snapshot, packagers):
    """The wheel and the sdist that each setuptools makes, with their source deleted."""

    def package(age):
        source = shutil.copytree(snapshot, folder / f"{age} source")
        files = packagers[age].package(source, folder / f"{age} dist", "--wheel", "--sdist")
        shutil.rmtree(source)
        return dict(zip(["wheel", "sdist"], files, strict=True))

    return in_parallel(package, AGES)


@pytest.fixture(scope="session")
def bases(folder, packages):
    """By Paddle: an environment with it, the wheel's dependencies and the newest setuptools."""

    def create(paddle):
        environment = Environment.create(folder / f"base {paddle}")
        environment.install("--upgrade", "setuptools", PADDLES[paddle], packages["new"]["wheel"])
        run(environment.command, "--version")  # leaves the bytecode that every clone needs
        environment.pip("uninstall", "--yes", "paddle-moe")
        return environment

    return in_parallel(create, list(PADDLES))


@pytest.fixture(scope="session")
def shared_cache(folder):
    """The Paddles share it, and so their kernels are compiled once."""
    return folder / "shared cache"
