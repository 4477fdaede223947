"""Tells whether a compiled file is whole. Loading one that is not crashes the process."""

from __future__ import annotations

import hashlib
import os
import struct
from pathlib import Path

ELF_MAGIC = b"\x7fELF"
_STRING_TABLE = 3
_TRAILER = b"\npaddle_moe sha256: "


def append_checksum(library: Path) -> None:
    """The loader ignores the added bytes, and `strip` drops them."""
    checksum = hashlib.sha256(library.read_bytes()).digest()
    with library.open("ab") as file:
        file.write(_TRAILER + checksum)
        file.flush()
        os.fsync(file.fileno())


def is_whole(contents: bytes) -> bool:
    body, trailer, checksum = contents.rpartition(_TRAILER)
    if trailer:
        return hashlib.sha256(body).digest() == checksum
    return _has_section_table(contents)


def _has_section_table(elf: bytes) -> bool:
    """The table ends an ELF file, so a file that was cut short or never flushed lacks it."""
    try:
        magic, start, entry_size, entries, names = struct.unpack_from("<4s36xQ10xHHH", elf)
        (names_type,) = struct.unpack_from("<4xI", elf, start + names * entry_size)
    except (struct.error, OverflowError):
        return False
    complete = start + entries * entry_size <= len(elf)
    return bool(magic == ELF_MAGIC and complete and names_type == _STRING_TABLE)
