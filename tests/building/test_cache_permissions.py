"""A cache holds code that we run, so only its user and root may be able to write to it."""

import grp
import os
import pwd
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import run_python
from support.libraries import TINY_BUILD, stand_in

from paddle_moe import BuildError
from paddle_moe.build import build_library
from paddle_moe.build._builder import find_or_plan

PARTS = pytest.mark.parametrize("depth", [2, 1, 0], ids=["cache", "workspace", "library"])
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A library in its proper place in a cache of ours, followed by its parent folders."""
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "cache"))
    library = find_or_plan("cpu").library
    stand_in(tmp_path / "cache", []).parent.rename(library.parent)
    assert build_library(archs="cpu") == library
    return [library, *library.parents]


def set_group(monkeypatch, name, members=()):
    """Every file then belongs to the user "me" and to this group."""
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))


def assert_refused(monkeypatch, message):
    for compiler in ("g++", "absent++"):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(BuildError, match=message):
            build_library(archs="cpu")


@PARTS
@pytest.mark.parametrize(
    ("mode", "group", "members"), [(0o757, "me", []), (0o775, "team", []), (0o775, "me", ["you"])]
)
def test_what_another_user_can_write_is_refused(cached, monkeypatch, depth, mode, group, members):
    set_group(monkeypatch, group, members)
    cached[depth].chmod(mode)
    assert_refused(monkeypatch, f"another user can write to {cached[depth]}[ .]")
    assert cached[0].exists()


@needs_root
@PARTS
def test_what_another_user_owns_is_refused(cached, monkeypatch, depth):
    os.chown(cached[depth], 4321, -1)
    assert_refused(monkeypatch, rf"another user \(uid 4321\) owns {cached[depth]}[ .]")


@needs_root
def test_roots_cache_serves_every_user(cached, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert build_library(archs="cpu") == cached[0]


def test_a_group_of_ones_own_may_write_unless_an_acl_adds_others(cached, monkeypatch):
    set_group(monkeypatch, "me")
    for path in cached[:3]:
        path.chmod(0o775)
    assert build_library(archs="cpu") == cached[0]
    # Each entry is a kind, its permissions and an id. The second lets user 4321 write.
    entries = [(1, 7, -1), (2, 7, 4321), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(cached[2], "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"this file system has no ACLs: {error}")
    assert_refused(monkeypatch, "another user can write to")


def test_a_link_to_a_cache_is_judged_by_its_target(cached, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(cached[2])
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "link"))
    assert build_library(archs="cpu").samefile(cached[0])
    cached[2].chmod(0o777)
    assert_refused(monkeypatch, "another user can write to")


def test_objects_that_another_user_can_write_are_not_linked(cached):
    cached[0].unlink()
    (cached[1] / "objects").mkdir()
    (cached[1] / "objects").chmod(0o777)
    with pytest.raises(BuildError, match="another user can write to .*/objects .*chmod -R go-w"):
        find_or_plan("cpu")


def test_whatever_the_umask_only_the_owner_can_write_what_is_built(tmp_path):
    program = f"import os; os.umask(0)\n{TINY_BUILD}"
    result = run_python("-c", program, PADDLE_MOE_CACHE=tmp_path / "new" / "cache")
    assert Path(result.stdout.strip()).is_file(), result.stderr
    assert {path.stat().st_mode & 0o026 for path in tmp_path.rglob("*")} == {0o004}
