"""Saving and loading sharded experts."""

import shutil
from unittest import mock

import numpy as np
import paddle
import pytest
from support import STORED, assert_same_bits, assert_same_state, load, normal, randomize, state_of
from support.checkpoints import deepseek_config, deepseek_tensors, write_checkpoint
from support.fp8_checkpoints import fp8_config, in_fp8, plain_tensors, stacked
from support.quantized import weight_dtype

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_tensor

needs_sharded_weights = pytest.mark.skipif(
    not hasattr(paddle.distributed, "ShardedWeight"), reason="needs Paddle 3.3"
)


def new_layer(group, format):
    options = {"bias": True, "selection_bias": True, "shared_intermediate_size": 8}
    return MoELayer(16, 12, 7, 2, weight_dtype(format), **options, expert_group=group)


def new_model(group, format=None):
    layer = new_layer(group, format)
    return paddle.nn.Sequential(layer.quantize(format) if format else layer)


def joined(states):
    """The ranks' states as one layer's. What is not sharded must be the same on each."""
    result = {name: each for name, each in states[0].items() if "local_experts" not in name}
    for name in result:
        if "experts." in name and "quant_" not in name and "_pow_" not in name:
            result[name] = np.concatenate([each[name] for each in states])
        else:
            for each in states:
                assert_same_bits(each[name], result[name])
    return result


def whole_state(random, format):
    layer = new_layer(None, format)
    randomize(layer, random)
    return state_of(paddle.nn.Sequential(layer.quantize(format) if format else layer))


def reloaded(group, state, format):
    own = state_of(load(new_model(group, format), state))
    return state_of(load(new_model(group, format), own))


@pytest.mark.parametrize("format", [None, "fp8", "int4", "mxfp4", "bf12"])
def test_set_state_dict_takes_all_experts_or_this_ranks(on_ranks, random, format):
    state = whole_state(random, format)
    assert_same_state(joined(on_ranks(4, reloaded, state=state, format=format)), state)


def own_state(group, state, format):
    return state_of(load(new_model(group, format), state))


def load_first_ranks(group, own, format):
    model = load(new_model(group, format), own[group.rank])
    if group.rank:
        with pytest.raises(ValueError, match=r"holds experts \[0, 1\], but this rank holds \[\d"):
            load(model, own[0])
    return state_of(model)


@pytest.mark.parametrize("format", [None, "int4"])
def test_another_ranks_state_dict_is_refused_and_changes_nothing(on_ranks, random, format):
    state = whole_state(random, format)
    own = on_ranks(4, own_state, state=state, format=format)
    assert_same_state(joined(on_ranks(4, load_first_ranks, own=own, format=format)), state)


def load_without_the_ids(group, state):
    own = own_state(group, state, None)
    del own["0.experts.local_experts"]
    return own_state(group, own, None)


def test_state_dicts_that_do_not_name_their_experts_load(on_ranks, random):
    state = whole_state(random, None)
    assert_same_state(joined(on_ranks(2, load_without_the_ids, state=state)), state)
    # Whoever joins the ranks' stacks may leave the first rank's other entries as they are.
    gathered = state | {"0.experts.local_experts": np.arange(4, dtype=np.int32)}
    assert_same_state(joined(on_ranks(2, own_state, state=gathered, format=None)), state)


def test_stored_state_dicts_that_name_their_experts_load_whole(on_ranks):
    files = sorted(STORED.glob("two-ranks/*.pdparams"))
    own = [paddle.load(str(file), return_numpy=True) for file in files]
    assert [each["0.experts.local_experts"].tolist() for each in own] == [[0, 1, 2, 3], [4, 5, 6]]
    for found, stored in zip(on_ranks(2, load_own, own=own), own, strict=True):
        assert_same_state(found, stored)


def load_own(group, own):
    return own_state(group, own[group.rank], None)


def save(group, state, format, folder):
    model = load(new_model(group, format), state)
    paddle.distributed.save_state_dict(model.sharded_state_dict(), str(folder))


def load_on_the_cpu(entries, folder):
    # Paddle moves tensors to a GPU whenever one rank reads them for another.
    with mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_: tensor):
        paddle.distributed.load_state_dict(entries, str(folder))


def restore(group, format, folder):
    model = new_model(group, format)
    entries = model.sharded_state_dict()
    load_on_the_cpu(entries, folder)
    if format:
        model.set_state_dict({name: entry.local_tensor for name, entry in entries.items()})
    return state_of(model)


def on_any(on_ranks, size, function, **arguments):
    return on_ranks(size, function, **arguments) if size > 1 else [function(None, **arguments)]


@needs_sharded_weights
@pytest.mark.parametrize("format", [None, "int4", "mxfp4"])
@pytest.mark.parametrize(("savers", "loaders"), [(2, 1), (2, 2), (2, 4), (1, 2), (4, 2)])
def test_a_checkpoint_loads_into_any_number_of_ranks(
    on_ranks, random, tmp_path, savers, loaders, format
):
    state = whole_state(random, format)
    on_any(on_ranks, savers, save, state=state, format=format, folder=tmp_path)
    results = on_any(on_ranks, loaders, restore, format=format, folder=tmp_path)
    assert_same_state(joined(results), state)


def optimizer_state(group, folder, saving):
    model = new_model(group)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    model(to_tensor(normal(np.random.default_rng(saving), "float32", 20, 16))).sum().backward()
    optimizer.step()
    entries = optimizer.sharded_state_dict(model.sharded_state_dict())
    entries = {name: entry for name, entry in entries.items() if ".experts." in name}
    if saving:
        paddle.distributed.save_state_dict(entries, str(folder))
    else:
        load_on_the_cpu(entries, folder)
    return {name: entry.local_tensor.numpy() for name, entry in entries.items()}


@needs_sharded_weights
def test_the_optimisers_moments_follow_their_experts(on_ranks, tmp_path):
    saved = joined(on_ranks(2, optimizer_state, folder=tmp_path, saving=1))
    assert saved["0.experts.w_in.moment1_0"].shape == (7, 16, 24)
    assert_same_state(joined(on_ranks(4, optimizer_state, folder=tmp_path, saving=0)), saved)


def refuse_on_paddle_2(group):
    with pytest.raises(NotImplementedError, match="need Paddle 3.3"):
        new_model(group)[0].experts.sharded_state_dict()


@pytest.mark.skipif(hasattr(paddle.distributed, "ShardedWeight"), reason="for older Paddles")
def test_an_older_paddle_is_named(on_ranks):
    on_ranks(2, refuse_on_paddle_2)


def pretrained(group, folders):
    layer = MoELayer.from_pretrained(folders[group.rank], 1, expert_group=group)
    assert all(parameter.no_sync for parameter in layer.experts.parameters())
    return state_of(layer)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("stored", ["separate", "stacked", "fp8", "stacked fp8"])
def test_from_pretrained(on_ranks, tmp_path, size, stored):
    tensors = plain_tensors(inner=128)
    tensors = stacked(tensors) if "stacked" in stored else tensors
    config = fp8_config(inner=128, **({} if "fp8" in stored else {"settings": None}))
    write_checkpoint(tmp_path, config, in_fp8(tensors)[0] if "fp8" in stored else tensors)
    results = on_ranks(size, pretrained, folders=[tmp_path] * size)
    assert_same_state(joined(results), state_of(MoELayer.from_pretrained(tmp_path, 1)))


def test_from_pretrained_needs_only_this_ranks_files(on_ranks, tmp_path):
    def shard_of(name):
        expert = name.partition(".experts.")[2].partition(".")[0]
        return f"{int(expert) // 4 if expert else 'common'}.safetensors"

    tensors, whole = deepseek_tensors(), tmp_path / "whole"
    write_checkpoint(whole, deepseek_config(), tensors, sharded=True, shard_of=shard_of)
    folders = [tmp_path / "0", tmp_path / "1"]
    for rank, folder in enumerate(folders):
        shutil.copytree(whole, folder)
        (folder / f"{1 - rank}.safetensors").unlink()
    results = on_ranks(2, pretrained, folders=folders)
    assert_same_state(joined(results), state_of(MoELayer.from_pretrained(whole, 1)))
