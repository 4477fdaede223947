"""What the wheel and the sdist hold."""

import shutil
import sys
import tarfile
import zipfile
from email import message_from_bytes

import pytest
from environments import AGES

from paddle_moe import __version__

METADATA = f"paddle_moe-{__version__}.dist-info/"


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def wheel_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def installed_files(wheel):
    return {
        name: data for name, data in wheel_files(wheel).items() if not name.startswith(METADATA)
    }


def expected_files(source):
    python = {f"paddle_moe/{name}": data for name, data in files_in(source / "paddle_moe").items()}
    native = files_in(source / "custom_ops")
    return python | {f"paddle_moe/_csrc/{name}": data for name, data in native.items()}


@pytest.mark.parametrize("age", AGES)
def test_wheel_holds_every_source_and_nothing_else(snapshot, packages, age):
    wheel = packages[age]["wheel"]
    assert wheel.name == f"paddle_moe-{__version__}-py3-none-any.whl"
    assert installed_files(wheel) == expected_files(snapshot)
    files = wheel_files(wheel)
    assert "paddle_moe/py.typed" in files
    licences = [data for name, data in files.items() if name.endswith("/LICENSE")]
    assert licences == [(snapshot / "LICENSE").read_bytes()]
    assert message_from_bytes(files[f"{METADATA}METADATA"])["License"] == "Apache-2.0"


@pytest.mark.parametrize("age", AGES)
def test_sdist_holds_the_project_and_builds_the_wheel(snapshot, packages, packagers, tmp_path, age):
    sdist = packages[age]["sdist"]
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    wanted = {name for name in files_in(snapshot) if not name.startswith(".")}
    assert {"setup_ops.py", "docs/building.md", "tests/conftest.py"} <= wanted
    assert wanted - held == set()
    isolation = "--no-build-isolation"
    packagers[age].pip("wheel", "--no-deps", "--no-cache-dir", isolation, "-w", tmp_path, sdist)
    (wheel,) = tmp_path.iterdir()
    assert installed_files(wheel) == expected_files(snapshot)


@pytest.mark.parametrize("age", AGES)
def test_wheel_follows_a_changing_checkout(snapshot, packagers, tmp_path, age):
    source = shutil.copytree(snapshot, tmp_path / "source")
    removed = [source / "custom_ops/ops/removed.cc", source / "paddle_moe/_removed.py"]
    for path in removed:
        path.touch()
    packagers[age].package(source, tmp_path / "first", "--wheel")
    for path in removed:
        path.unlink()
    (source / "paddle_moe/new/deeper").mkdir(parents=True)
    for name in ("new/__init__.py", "new/deeper/__init__.py"):
        (source / "paddle_moe" / name).touch()
    expected = expected_files(source)
    for stray in ("custom_ops/ops/route.o", "custom_ops/ops/route.cc.orig", "paddle_moe/notes.txt"):
        (source / stray).touch()
    (wheel,) = packagers[age].package(source, tmp_path / "second", "--wheel")
    assert installed_files(wheel) == expected


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="these setuptools do not import here")
@pytest.mark.parametrize(
    ("version", "remedy"),
    [("59.6.0", "pip install --upgrade pip setuptools"), ("65.5.0", "pip install wheel")],
)
def test_a_back_end_that_cannot_work_says_so(
    folder, snapshot, packagers, tmp_path, version, remedy
):
    environment = packagers["new"].clone(folder / f"setuptools {version}")
    environment.install(f"setuptools=={version}")
    source = shutil.copytree(snapshot, tmp_path / "source")
    result = environment.install("--no-build-isolation", "--no-deps", source, check=False)
    assert result.returncode != 0 and remedy in result.stderr
    installed = environment.pip("list").stdout
    assert "UNKNOWN" not in installed and "paddle" not in installed
