"""Quantising, saving, loading and training slices of the experts' width."""

from unittest import mock

import numpy as np
import paddle
import pytest
from support import STORED, assert_same_state, load, normal, randomize, state_of
from support.checkpoints import write_checkpoint
from support.fp8_checkpoints import fp8_config, in_fp8, plain_tensors, stacked
from support.int4_checkpoints import HIDDEN, in_int4, int4_settings
from support.quantized import weight_dtype
from support.slices import assert_like_one_process, joined

from paddle_moe import MoELayer, distributed
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe._formats import FORMATS
from paddle_moe.checkpoints import _tensors, save_layers

needs_sharded_weights = pytest.mark.skipif(
    not hasattr(paddle.distributed, "ShardedWeight"), reason="needs Paddle 3.3"
)


def new_layer(group=None, format=None, width=256, **options):
    options |= {"bias": True, "shared_intermediate_size": width, "shared_gate": True}
    return MoELayer(10, width, 3, 2, weight_dtype(format), **options, tensor_group=group)


def in_format(layer, format):
    return layer.quantize(format) if format else layer


def numbers_of(layer):
    """Its state with the matrices dequantised, which can be joined whatever their format."""
    state = {k: v for k, v in state_of(layer).items() if not k.endswith((".values", ".scales"))}
    for block in ("experts", "shared_expert"):
        for name in ("w_in", "w_out"):
            if hasattr(matrix := getattr(getattr(layer, block, None), name, None), "dequantize"):
                state[f"{block}.{name}"] = to_numpy(matrix.dequantize())
    return state


def quantize_every_way(group, format, state, stored):
    made = load(new_layer(group, format), state).quantize(format)
    with paddle.LazyGuard():
        empty = new_layer(group, format)
    refilled = new_layer(group, format).quantize(format)
    refilled.refill(state)
    reloaded = load(new_layer(group, format).quantize(format), state_of(made))
    for other in (load(empty.quantize(format), stored), refilled, reloaded):
        assert_same_state(state_of(other), state_of(made))
    return numbers_of(made)


@pytest.mark.parametrize("format", FORMATS)
def test_quantised_slices_are_slices_of_the_quantised_whole(on_ranks, random, format):
    layer = new_layer(None, format)
    state, small = randomize(layer, random), layer.quantize(format)
    results = on_ranks(2, quantize_every_way, format=format, state=state, stored=state_of(small))
    assert_same_state(joined(results), numbers_of(small))


def cut_blocks(group):
    blocks = {"fp8": 128, "fp8_ue8m0": 128, "int4": 128, "int4_g64_zp": 64, "mxfp4": 32, "bf12": 2}
    for format, block in blocks.items():
        message = f"gives each of .* 2 ranks {block // 2}, which cuts through {format}'s blocks"
        with pytest.raises(ValueError, match=f"^intermediate_size {block} {message}"):
            new_layer(group, format, block).quantize(format)
    with pytest.raises(ValueError, match="^shared_intermediate_size 96 gives each"):
        MoELayer(8, 64, 2, 1, shared_intermediate_size=96, tensor_group=group).quantize("mxfp4")

    layer = new_layer(group, width=6)
    if group.rank:
        layer.experts.w_out.set_value(np.full(layer.experts.w_out.shape, np.nan, np.float32))
    with pytest.raises(ValueError, match="cannot quantise experts.w_out"):
        layer.quantize("int8")


def test_what_cannot_be_quantised_is_refused_on_every_rank(on_ranks):
    on_ranks(2, cut_blocks)


def own_state(group, state, format):
    return state_of(load(in_format(new_layer(group, format), format), state))


def load_others(group, own, others, format):
    layer = load(in_format(new_layer(group, format), format), own[group.rank])
    for state in (own[1 - group.rank], others[group.rank]):
        with pytest.raises(ValueError, match=r"experts.tensor_slice says .* but this rank holds"):
            load(layer, state | {"router.weight": 2 * state["router.weight"]})
    assert_same_state(state_of(layer), own[group.rank])


@pytest.mark.parametrize("format", [None, "int4_g32_zp"])
def test_another_slice_is_refused_and_changes_nothing(on_ranks, format):
    state = state_of(in_format(new_layer(), format))
    own, others = (on_ranks(size, own_state, state=state, format=format) for size in (2, 4))
    on_ranks(2, load_others, own=own, others=others, format=format)


def save(group, state, format, folder):
    layer = load(in_format(new_layer(group, format), format), state)
    paddle.distributed.save_state_dict(layer.sharded_state_dict(), str(folder))


def on_the_cpu():
    """Paddle moves tensors to a GPU whenever one rank reads them for another."""
    return mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_: tensor)


def restore(group, format, folder, loader=distributed.load_state_dict, **options):
    layer = in_format(new_layer(group, format, **options), format)
    entries = layer.sharded_state_dict()
    with on_the_cpu():
        loader(entries, str(folder))
    if format:
        layer.set_state_dict({name: entry.local_tensor for name, entry in entries.items()})
    return numbers_of(layer)


@pytest.fixture
def on_any(on_ranks):
    return lambda size, function, **arguments: (
        on_ranks(size, function, **arguments) if size > 1 else [function(None, **arguments)]
    )


@needs_sharded_weights
@pytest.mark.parametrize(
    ("savers", "loaders", "format"),
    [(2, 4, None), (2, 1, None), (1, 2, None), (4, 2, "int4_g32_zp"), (2, 1, "bf12")],
)
def test_a_checkpoint_loads_into_any_number_of_ranks(
    on_any, random, tmp_path, savers, loaders, format
):
    layer = new_layer(None, format)
    randomize(layer, random)
    layer = in_format(layer, format)
    on_any(savers, save, state=state_of(layer), format=format, folder=tmp_path)
    results = on_any(loaders, restore, format=format, folder=tmp_path)
    assert_same_state(joined(results), numbers_of(layer))


@needs_sharded_weights
def test_paddles_own_loader_resumes_but_never_mixes_up_the_halves(on_ranks, random, tmp_path):
    state = randomize(new_layer(), random)
    on_ranks(2, save, state=state, format=None, folder=tmp_path)
    case = {"format": None, "folder": tmp_path, "loader": paddle.distributed.load_state_dict}
    assert_same_state(joined(on_ranks(2, restore, **case)), state)
    with pytest.raises(KeyError, match="experts.w_in"):
        restore(None, **case)
    with pytest.raises(ValueError, match="experts.w_in .* has another width than the checkpoint's"):
        restore(None, None, tmp_path, width=128)


def trained(group, state, x, clip):
    layer = load(new_layer(group, width=8), state)
    ours = group and distributed.ClipGradByGlobalNorm(clip, tensor_group=group)
    clip = ours or paddle.nn.ClipGradByGlobalNorm(clip)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=layer.parameters(), grad_clip=clip)
    for batch in x:
        layer(to_tensor(batch)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return state_of(layer)


def test_training_with_clipping_matches_one_process(on_ranks, random):
    state = randomize(new_layer(width=8), random)
    case = {"state": state, "x": normal(random, "float32", 3, 9, 10)}
    expected = trained(None, **case, clip=1.0)
    assert not np.allclose(
        expected["router.weight"], trained(None, **case, clip=2)["router.weight"]
    )
    assert_like_one_process(on_ranks(4, trained, **case, clip=1.0), expected)


def clip_without_its_group(group):
    w_in = MoELayer(4, 2, 2, 1, expert_group=group).experts.w_in
    with pytest.raises(ValueError, match="only this rank's experts: pass expert_group"):
        distributed.ClipGradByGlobalNorm(1, tensor_group=group)([(w_in, w_in)])
    with pytest.raises(TypeError, match="needs an expert_group or a tensor_group"):
        distributed.ClipGradByGlobalNorm(1)


def test_clipping_needs_the_groups(on_ranks):
    on_ranks(2, clip_without_its_group)


def moments(group, folder, saving):
    paddle.seed(0)
    layer = new_layer(group, width=8)
    optimizer = paddle.optimizer.AdamW(beta1=0.5 + 0.1 * saving, parameters=layer.parameters())
    layer(to_tensor(normal(np.random.default_rng(saving), "float32", 20, 10))).sum().backward()
    optimizer.step()
    entries = optimizer.sharded_state_dict(layer.sharded_state_dict())
    with on_the_cpu():
        (paddle.distributed.save_state_dict if saving else distributed.load_state_dict)(
            entries, str(folder)
        )
    found = optimizer.state_dict()
    return {
        f"{kind}.{name}" + ".count" * ("pow" in kind): to_numpy(found[f"{each.name}_{kind}"])
        for name, each in layer.named_parameters()
        for kind in ("moment1_0", "moment2_0", "beta1_pow_acc_0")
        if name.startswith("experts")
    }


@needs_sharded_weights
def test_the_optimisers_moments_follow_their_slices(on_ranks, tmp_path):
    saved = joined(on_ranks(2, moments, folder=tmp_path, saving=1))
    assert saved["moment1_0.experts.w_in"].shape == (3, 10, 16)
    assert_same_state(joined(on_ranks(4, moments, folder=tmp_path, saving=0)), saved)


def load_stored(group, states):
    return state_of(load(new_layer(group, width=4), states[group.rank]))


def test_stored_slices_load(on_ranks):
    folder = STORED / "two-slices"
    states = [paddle.load(str(folder / f"rank{r}.pdparams"), return_numpy=True) for r in range(2)]
    for found, stored in zip(on_ranks(2, load_stored, states=states), states, strict=True):
        assert_same_state(found, stored)
    if hasattr(paddle.distributed, "ShardedWeight"):
        assert_same_state(restore(None, None, folder / "sharded", width=4), joined(states))


def gpt_oss(random, quantized):
    """Gate and up alternate in its matrices and biases."""
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": 32}
    config |= {"intermediate_size": 128, "num_local_experts": 3, "num_experts_per_tok": 2}
    shapes = {"router.weight": (3, 32), "router.bias": (3,)}
    tensors = {}
    for name, inputs, outputs in ("experts.gate_up_proj", 32, 256), ("experts.down_proj", 128, 32):
        shapes[f"{name}_bias"] = 3, outputs
        if quantized:
            config["quantization_config"] = {"quant_method": "mxfp4"}
            tensors[f"{name}_scales"] = random.integers(120, 130, (3, outputs, inputs // 32), "u1")
            tensors[f"{name}_blocks"] = random.integers(
                0, 256, (3, outputs, inputs // 32, 16), "u1"
            )
        else:
            shapes[name] = 3, inputs, outputs
    tensors |= {name: normal(random, "bfloat16", *shape) for name, shape in shapes.items()}
    return config, {f"model.layers.1.mlp.{name}": each for name, each in tensors.items()}


def checkpoint(random, kind):
    if "gpt_oss" in kind:
        return gpt_oss(random, "mxfp4" in kind)
    if kind in ("gptq", "awq"):
        return fp8_config(HIDDEN, 128, int4_settings(kind, 32)), in_int4(kind, 32, False)[0]
    tensors = plain_tensors(24, 256)
    tensors = stacked(tensors) if "stacked" in kind else tensors
    if "fp8" in kind:
        return fp8_config(24, 256), in_fp8(tensors)[0]
    return fp8_config(24, 256, None), tensors


def pretrained(group, folder):
    stored = _tensors.StoredTensor
    with mock.patch.object(stored, "read", autospec=True, side_effect=stored.read) as read:
        layer = MoELayer.from_pretrained(folder, 1, tensor_group=group)
    whole = [each.args[0].name for each in read.call_args_list]
    assert not [n for n in whole if "_proj" in n and not n.endswith(("down_proj_bias", "g_idx"))]
    with pytest.raises(ValueError, match="layer 1 holds only this rank's slice"):
        save_layers({1: layer}, folder, folder / "copy")
    return numbers_of(layer)


@pytest.mark.parametrize(
    "kind", ["plain", "stacked", "fp8", "stacked fp8", "gptq", "awq", "gpt_oss", "gpt_oss mxfp4"]
)
def test_from_pretrained_reads_only_this_ranks_slice(on_ranks, random, tmp_path, kind):
    write_checkpoint(tmp_path, *checkpoint(random, kind))
    expected = numbers_of(MoELayer.from_pretrained(tmp_path, 1))
    assert_same_state(joined(on_ranks(2, pretrained, folder=tmp_path)), expected)


def refuse_pretrained(group, folder):
    with pytest.raises(ValueError, match="intermediate_size 256 .* cuts through fp8's blocks"):
        MoELayer.from_pretrained(folder, 1, tensor_group=group)
    with pytest.raises(ValueError, match="but not both"):
        MoELayer.from_pretrained(folder / "absent", 1, tensor_group=group, expert_group=group)


def test_from_pretrained_refuses_to_cut_blocks(on_ranks, random, tmp_path):
    on_ranks(4, refuse_pretrained, folder=write_checkpoint(tmp_path, *checkpoint(random, "fp8")))
