"""`save_layers`: what it copies, what it refuses, and what an interrupted save leaves."""

import os
import shutil
import tracemalloc

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file
from support import assert_same_bits, assert_same_state, randomize, run_python, state_of
from support.checkpoints import (
    EXPERTS,
    HIDDEN,
    INNER,
    deepseek_config,
    deepseek_state,
    deepseek_tensors,
    write_checkpoint,
)

from paddle_moe import MoELayer
from paddle_moe._dtypes import FLOATS, to_tensor
from paddle_moe.checkpoints import save_layers


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", sharded=True)


def trained(source, random, index=1, **options):
    layer = MoELayer.from_pretrained(source, index, **options)
    randomize(layer, random)
    return layer


def test_only_the_shards_of_the_given_layers_change(device, random, source, tmp_path):
    (source / "tokenizer.json").write_text("{}")
    (source / "figures").mkdir()
    (source / "figures" / "a.png").symlink_to(source / "tokenizer.json")
    before, layer = contents(source), trained(source, random)
    copy = save_layers({1: layer}, source, tmp_path / "new" / "copy")
    assert contents(source) == before and contents(copy).keys() == before.keys()
    changed = {name for name, data in contents(copy).items() if data != before[name]}
    assert changed == {"model-1a.safetensors", "model-1b.safetensors"}
    assert not (copy / "figures" / "a.png").is_symlink()
    assert copy.stat().st_mode == source.stat().st_mode and os.listdir(copy.parent) == ["copy"]
    tensors = {k: v for name in changed for k, v in load_file(copy / name).items()}
    assert_same_state(deepseek_state(tensors, 1), state_of(layer))


def test_other_files_of_weights_are_left_out(random, source, tmp_path):
    stale = "pytorch_model.bin", "consolidated.safetensors", "original/model.pth", ".git/HEAD"
    stale += "metal/model.bin", "pytorch_model.bin.index.json"
    (source / "training_args.bin").write_text("kept")
    expected = contents(source).keys()
    for name in stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("old")
    assert contents(save_layers({}, source, tmp_path / "copy")).keys() == expected


def test_a_float32_layer_is_rounded_to_the_stored_dtypes(random, tmp_path):
    source = write_checkpoint(tmp_path / "source", tensors=deepseek_tensors("bfloat16", "float32"))
    layer = trained(source, random, dtype="float32")
    saved = state_of(
        MoELayer.from_pretrained(save_layers({1: layer}, source, tmp_path / "copy"), 1)
    )
    for name, array in state_of(layer).items():
        assert_same_bits(
            saved[name], array if "router" in name else array.astype(FLOATS["bfloat16"])
        )


def test_a_value_that_float16_cannot_hold_leaves_nothing(random, tmp_path):
    source = write_checkpoint(tmp_path / "source", tensors=deepseek_tensors("float16"))
    layer = trained(source, random, dtype="float32")
    layer.experts.w_out.set_value(to_tensor(np.full(layer.experts.w_out.shape, 1e6, np.float32)))
    with pytest.raises(ValueError, match="down_proj.weight has values too large for float16"):
        save_layers({1: layer}, source, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]


def test_it_never_overwrites(random, source, tmp_path):
    layers, before = {1: trained(source, random)}, contents(source)
    for taken in (source, source / "config.json", tmp_path):
        with pytest.raises(FileExistsError, match="never overwrites"):
            save_layers(layers, source, taken)
    assert contents(source) == before
    (tmp_path / "empty").mkdir()
    assert contents(save_layers(layers, source, tmp_path / "empty")).keys() == before.keys()


def test_a_folder_that_appears_meanwhile_is_kept(random, source, tmp_path, monkeypatch):
    def copy_and_intrude(*paths, copy=shutil.copyfile):
        (tmp_path / "copy").mkdir(exist_ok=True)
        (tmp_path / "copy" / "theirs").write_text("theirs")
        return copy(*paths)

    monkeypatch.setattr(shutil, "copyfile", copy_and_intrude)
    with pytest.raises(OSError, match="not empty"):
        save_layers({1: trained(source, random)}, source, tmp_path / "copy")
    assert contents(tmp_path / "copy") == {"theirs": b"theirs"}
    assert sorted(os.listdir(tmp_path)) == ["copy", "source"]


def test_a_killed_save_leaves_nothing_that_loads(source, tmp_path):
    program = f"""
import os, paddle_moe
from paddle_moe.checkpoints import _tensors, save_layers
layer = paddle_moe.MoELayer.from_pretrained({str(source)!r}, 1)
_tensors.StoredTensor.write = lambda *_: os._exit(9)
save_layers({{1: layer}}, {str(source)!r}, {str(tmp_path / "copy")!r})
"""
    assert run_python("-c", program).returncode == 9
    assert list(tmp_path.rglob("config.json")) == [source / "config.json"]
    assert not (tmp_path / "copy").exists()
    save_layers({1: MoELayer.from_pretrained(source, 2)}, source, tmp_path / "copy")


def test_it_holds_far_less_than_a_layer(tmp_path):
    paddle.set_device("cpu")
    config = deepseek_config(hidden_size=512, moe_intermediate_size=256)
    source = write_checkpoint(tmp_path / "source", config, deepseek_tensors(hidden=512, inner=256))
    layer = MoELayer.from_pretrained(source, 1)
    tracemalloc.start()
    save_layers({1: layer, 2: layer}, source, tmp_path / "copy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * EXPERTS * 3 * 512 * 256 * 4


LIKE_SOURCE = {"scoring": "sigmoid", "renormalize": True, "num_groups": 2, "scale": 1.5}
LIKE_SOURCE |= {"selection_bias": True, "shared_intermediate_size": INNER}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": 2.0}, "layer 1 has scale=2.0, but config.json, .* gives 1.5"),
        ({"top_groups": 2}, "has top_groups=2"),
        ({"activation": "geglu"}, "has activation='geglu'"),
        ({"weight_on_input": True}, "has weight_on_input=True"),
        ({"bias": True}, "has experts.b_in, for which the checkpoint has no place"),
        ({"selection_bias": False}, "no values for router.selection_bias"),
        ({"shared_intermediate_size": 0}, "no values for shared_expert.w_in"),
        ({"shared_intermediate_size": 4}, r"shared_expert.w_in must have shape \[24, 20\]"),
    ],
    ids=str,
)
def test_a_layer_that_the_config_would_not_describe(changes, message, source, tmp_path):
    layer = MoELayer(HIDDEN, INNER, EXPERTS, 2, **LIKE_SOURCE | changes)
    with pytest.raises(ValueError, match=message):
        save_layers({1: layer}, source, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]


def test_options_that_were_overridden_may_be_confirmed(source, tmp_path):
    layer = MoELayer.from_pretrained(source, 1, top_k=3)
    with pytest.raises(ValueError, match="pass top_k to save_layers too"):
        save_layers({1: layer}, source, tmp_path / "copy")
    assert contents(save_layers({1: layer}, source, tmp_path / "copy", top_k=3)) == contents(source)


def test_other_mistakes(source, tmp_path):
    layer = MoELayer.from_pretrained(source, 1)
    with paddle.LazyGuard():
        empty = MoELayer(HIDDEN, INNER, EXPERTS, 2, **LIKE_SOURCE)
    for layers, error, message in (
        ([layer], TypeError, "layers must be a dict from layer index to MoELayer, got list"),
        ({1: layer.experts}, TypeError, "layer 1 must be a MoELayer, got Experts"),
        ({"1": layer}, TypeError, "layer_index must be an int"),
        ({0: layer}, ValueError, "layer 0 is dense"),
        ({1: layer.quantize("int8")}, ValueError, "is int8, but the checkpoint's is unquantised"),
        ({1: empty}, ValueError, "no values for experts.w_in"),
    ):
        with pytest.raises(error, match=message):
            save_layers(layers, source, tmp_path / "copy")
    with pytest.raises(TypeError, match="top_kk"):
        save_layers({1: layer}, source, tmp_path / "copy", top_kk=3)
    (source / "model-2b.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no model-2b.safetensors"):
        save_layers({1: layer}, source, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]
