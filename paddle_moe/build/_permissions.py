"""Tells whether another user could have written a file. We run the code that a cache holds."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import stat
from pathlib import Path

# Whatever the umask is, only its owner may write what a build makes.
FOLDER_MODE, FILE_MODE, UMASK = 0o755, 0o644, 0o022


def exposure(*paths: Path) -> str | None:
    """Names the first of the paths that a user other than this one and root can change."""
    for path in paths:
        with contextlib.suppress(OSError):  # A path that we cannot read cannot be loaded either.
            for status in (path.lstat(), path.stat()):
                if status.st_uid not in (0, os.geteuid()):
                    return f"another user (uid {status.st_uid}) owns {path}"
            shared = status.st_mode & stat.S_IWGRP and not _has_private_group(path, status)
            if shared or status.st_mode & stat.S_IWOTH:
                return f"another user can write to {path}"
    return None


def _has_private_group(path: Path, status: os.stat_result) -> bool:
    """Systems with umask 002 give each user a group of the same name, with nobody else in it."""
    try:
        owner, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    with contextlib.suppress(OSError):
        # With an access control list, the group's bits stand for every user that it names.
        if "system.posix_acl_access" in os.listxattr(path):
            return False
    return group.gr_name == owner and set(group.gr_mem) <= {owner}


def make_folder(folder: Path, mode: int = FOLDER_MODE) -> None:
    """`Path.mkdir` would not give the mode to the parents that it makes."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(mode, exist_ok=True)


def write_file(path: Path, contents: bytes) -> None:
    make_folder(path.parent)
    path.touch(FILE_MODE)
    path.write_bytes(contents)
