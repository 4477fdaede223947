"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

_MAX_DEPTH = 100  # Python can parse deeper JSON, but may then fail to compare or print it


class Folder:
    def __init__(self, path: Path) -> None:
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file; pass the checkpoint's folder")
        if not path.is_dir():
            raise FileNotFoundError(f"the folder {path} does not exist")
        self.path = path

    def fetch(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise FileNotFoundError(f"{self.path} has no {name}")
        return self.path / name

    def whole(self, leave_out: list[str], keep: list[str]) -> Path:
        """A folder with the files of `keep`, and all others that match no pattern."""
        for name in keep:
            self.fetch(name)
        return self.path


class Repository:
    """Downloads each file into the Hub's cache when it is first asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision

    def fetch(self, name: str) -> Path:
        # Imported late, because it is slow to import and folders do not need it.
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.GatedRepoError:
            raise  # A kind of RepositoryNotFoundError, whose own message says how to get access.
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a Hub repository that you can read"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and its {name} is not cached and could not be "
                "downloaded from the Hub"
            ) from error
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no {name}") from error
        # The cache names a snapshot after its commit. Stay on it, even if the branch moves.
        if re.fullmatch("[0-9a-f]{40}", path.parent.name):
            self.revision = path.parent.name
        return path

    def whole(self, leave_out: list[str], keep: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        for name in keep:
            self.fetch(name)
        return Path(snapshot_download(self.name, revision=self.revision, ignore_patterns=leave_out))


def open_files(location: str | os.PathLike[str], revision: str | None) -> Folder | Repository:
    if not isinstance(location, (str, os.PathLike)):
        raise TypeError(
            f"folder_or_hub_name must be a str or a Path, got {type(location).__name__}"
        )
    if location == "":
        raise ValueError("folder_or_hub_name is empty")
    path = Path(os.path.expanduser(location))
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(location))
    if isinstance(location, str) and could_be_on_hub and not path.exists():
        return Repository(location, revision)
    folder = Folder(path)
    if revision is not None:
        raise ValueError(f"revision is for Hub repositories, but {path} is a folder")
    return folder


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    if _depth(content) > _MAX_DEPTH:
        raise ValueError(f"{path} is nested more than {_MAX_DEPTH} levels deep")
    return content


def _depth(content: Any) -> int:
    depth, level = 0, [content]
    while nested := [each for each in level if isinstance(each, (dict, list))]:
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
