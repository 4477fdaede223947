"""Loading by name, from a mock of the Hugging Face Hub."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from support.checkpoints import INDEX, deepseek_state, deepseek_tensors, write_checkpoint

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_numpy
from paddle_moe.checkpoints import save_layers

COMMIT = "0123456789" * 4


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    snapshot = write_checkpoint(tmp_path / COMMIT, sharded=True)
    hub = SimpleNamespace(snapshot=snapshot, downloads=[], failure=None)

    def download(repository, name, revision):
        assert repository == "maker/model"
        if hub.failure:
            raise hub.failure
        if not (snapshot / name).exists():
            raise errors.EntryNotFoundError(name)
        hub.downloads.append((name, revision))
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return hub


def test_only_the_layers_shards_are_downloaded_all_from_one_commit(hub):
    layer = MoELayer.from_pretrained("maker/model", 2, revision="v2")
    assert hub.downloads == [
        ("config.json", "v2"),
        (INDEX, COMMIT),
        ("model-2a.safetensors", COMMIT),
        ("model-2b.safetensors", COMMIT),
    ]
    expected = deepseek_state(deepseek_tensors(), 2)["experts.w_in"]
    np.testing.assert_array_equal(to_numpy(layer.experts.w_in), expected)


def test_a_dense_layer_downloads_no_weights(hub):
    with pytest.raises(ValueError, match="dense"):
        MoELayer.from_pretrained("maker/model", 0)
    assert hub.downloads == [("config.json", None)]


def test_a_folder_wins_over_a_repository_of_its_name(hub):
    write_checkpoint(Path("maker/model"))
    MoELayer.from_pretrained("maker/model", 1)
    assert hub.downloads == []


@pytest.mark.parametrize("folder", [Path("maker/model"), "./model", "maker/model/", "a/b/c"])
def test_a_missing_folder_is_not_sought_on_the_hub(folder):
    with pytest.raises(FileNotFoundError, match="the folder .* does not exist"):
        MoELayer.from_pretrained(folder, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model-1a.safetensors", "maker/model has no model-1a.safetensors, the shard that holds"),
        (INDEX, "Only safetensors are read, not .bin weights"),
    ],
)
def test_missing_file(name, message, hub):
    (hub.snapshot / name).unlink()
    with pytest.raises(FileNotFoundError, match=message):
        MoELayer.from_pretrained("maker/model", 1)


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (
            errors.RepositoryNotFoundError("404", response=MagicMock(headers={})),
            FileNotFoundError,
            "maker/model is neither a folder nor a Hub repository",
        ),
        (
            errors.GatedRepoError("ask for access", response=MagicMock(headers={})),
            errors.GatedRepoError,
            "ask for access",
        ),
        (
            errors.LocalEntryNotFoundError("offline"),
            FileNotFoundError,
            "config.json is not cached and could not be downloaded",
        ),
    ],
)
def test_hub_failure(failure, error, message, hub):
    hub.failure = failure
    with pytest.raises(error, match=message):
        MoELayer.from_pretrained("maker/model", 1)


def test_saving_downloads_the_rest_of_that_commit(hub, monkeypatch):
    def snapshot(repository, revision, ignore_patterns):
        assert (repository, revision) == ("maker/model", COMMIT) and "*.gguf" in ignore_patterns
        return str(hub.snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    layer = MoELayer.from_pretrained("maker/model", 2)
    copy = save_layers({1: layer}, "maker/model", "copy", revision="v2")
    assert {name for name, _ in hub.downloads} == {path.name for path in copy.iterdir()}
    saved = MoELayer.from_pretrained(copy, 1).experts.w_in
    np.testing.assert_array_equal(to_numpy(saved), to_numpy(layer.experts.w_in))
