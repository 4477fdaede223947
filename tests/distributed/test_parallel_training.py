"""Sharded experts under DataParallel, with clipping and balancing."""

import copy
import re
import types
from unittest import mock

import numpy as np
import paddle
import pytest
from support import (
    ROOT,
    assert_rows_close,
    assert_same_bits,
    load,
    normal,
    randomize,
    state_of,
)
from support.ranks import launch, own_group

from paddle_moe import MoELayer, update_selection_bias
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.distributed import ClipGradByGlobalNorm, average_expert_gradients

HIDDEN, INNER, EXPERTS, STEPS, CLIP = 16, 12, 7, 4, 0.5
IS_PADDLE_2 = paddle.__version__.startswith("2.")


class Model(paddle.nn.Layer):
    def __init__(self, group=None):
        super().__init__()
        options = {"bias": True, "selection_bias": True, "shared_intermediate_size": 8}
        self.first = paddle.nn.Linear(HIDDEN, HIDDEN)
        self.blocks = paddle.nn.LayerList(
            MoELayer(HIDDEN, INNER, EXPERTS, 2, **options, expert_group=group) for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return x


def train(model, wrapped, batches, clip, weight, before_step=lambda: None):
    # At a higher rate the unclipped run diverges, which magnifies the machine's rounding.
    optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters(), grad_clip=clip)
    for x in batches:
        # Paddle's Linear fails on an empty batch that wants no gradient.
        y = wrapped(paddle.to_tensor(x, stop_gradient=False))
        y.backward(to_tensor(weight * y.numpy()))  # half the weighted sum of squares
        before_step()
        optimizer.step()
        optimizer.clear_grad()
        update_selection_bias(model, 0.05)
    return state_of(model)


def data_parallel(model):
    """Paddle 2.6's refuses a trainable parameter that is not to be synchronised."""
    hidden = [each for each in model.parameters() if IS_PADDLE_2 and hasattr(each, "no_sync")]
    for each in hidden:
        each.trainable = False
    # Small buckets, so that all-reduces come between our exchanges.
    wrapped = paddle.DataParallel(model, comm_buffer_size=1e-5, last_comm_buffer_size=1e-5)
    for each in hidden:
        each.trainable = True
    return wrapped


def train_sharded(world, state, batches, tokens, clip, groups, replicas):
    group = own_group(groups) if groups else world
    replica_group = own_group(replicas) if replicas else None
    model = load(Model(group), state)
    wrapped = data_parallel(model)
    start = sum(tokens[: world.rank])
    return train(
        model,
        wrapped,
        batches[:, start : start + tokens[world.rank]],
        ClipGradByGlobalNorm(clip, group),
        world.nranks / sum(tokens) / HIDDEN,
        lambda: average_expert_gradients(model, group, replica_group),
    )


@pytest.mark.parametrize("clip", [CLIP, 1e6], ids=["clipped", "unclipped"])
@pytest.mark.parametrize(
    ("tokens", "groups", "replicas"),
    [
        ((9, 14), None, None),
        ((5, 8, 1, 6), None, None),
        ((5, 0, 7, 6), None, None),
        ((5, 8, 3, 6), [[0, 1], [2, 3]], [[0, 2], [1, 3]]),
    ],
    ids=["two", "four", "one_without_tokens", "two_groups_of_two"],
)
def test_training_matches_one_process(on_ranks, random, tokens, groups, replicas, clip):
    if 0 in tokens and IS_PADDLE_2:
        pytest.skip("Paddle 2.6's own layers refuse an empty batch")
    whole = Model()
    state = randomize(whole, random)
    batches = normal(random, "float32", STEPS, sum(tokens), HIDDEN)
    case = {"state": state, "batches": batches, "tokens": tokens, "clip": clip}
    results = on_ranks(len(tokens), train_sharded, groups=groups, replicas=replicas, **case)

    norms = []

    def note_norm():
        norms.append(sum((each.grad.numpy() ** 2).sum() for each in whole.parameters()) ** 0.5)

    paddles = paddle.nn.ClipGradByGlobalNorm(clip)
    expected = train(whole, whole, batches, paddles, 1 / sum(tokens) / HIDDEN, note_norm)
    assert max(norms) > 2 * CLIP
    for name, array in expected.items():
        assert not np.array_equal(array, state[name])
        if ".experts." in name:
            for ranks in groups or [range(len(tokens))]:
                assert_rows_close(np.concatenate([results[rank][name] for rank in ranks]), array)
        else:
            assert_rows_close(results[0][name], array)
            for result in results[1:]:
                assert_same_bits(result[name], results[0][name])


def clip_mixed(group):
    layer = MoELayer(4, 2, 2, 1, "bfloat16", router_dtype="float32", expert_group=group)
    layer.experts.w_out.need_clip = False
    pairs = [
        (each, to_tensor(np.full(each.shape, 300, to_numpy(each).dtype)))
        for each in layer.parameters()
    ]
    return [to_numpy(gradient) for _, gradient in ClipGradByGlobalNorm(2, group)(pairs)]


def test_clipping_mixes_dtypes_and_honours_need_clip(on_ranks):
    for router, w_in, w_out in on_ranks(2, clip_mixed):
        scaled = 2 / (router.size + 2 * w_in.size) ** 0.5
        assert_rows_close(router, np.full(router.shape, scaled))
        assert_rows_close(w_in, np.full(w_in.shape, scaled))
        assert w_in.dtype.name == "bfloat16" and (w_out == 300).all()


def clip_unequal(group):
    w_out = MoELayer(2, 1, 2, 1, expert_group=group).experts.w_out
    gradient = np.array([[2, 4], [6, 8]], np.float32)[group.rank].reshape(w_out.shape)
    ((_, clipped),) = ClipGradByGlobalNorm(1, group)([(w_out, to_tensor(gradient))])
    return gradient / to_numpy(clipped)


def test_fault_clipping_sums_the_ranks_squared_norms(on_ranks):
    """They are 20 and 100."""
    np.testing.assert_allclose(on_ranks(2, clip_unequal), 120**0.5, 1e-5)


def average_main_grad(group):
    layer = MoELayer(4, 2, 2, 1, expert_group=group)
    layer.experts.w_in.main_grad = paddle.ones(layer.experts.w_in.shape)
    average_expert_gradients(layer, group)
    with pytest.raises(ValueError, match="has no sharded experts"):
        average_expert_gradients(MoELayer(4, 2, 2, 1), group)
    with pytest.raises(ValueError, match="replica_group must share only this rank"):
        average_expert_gradients(layer, group, group)
    return layer.experts.w_in.main_grad.numpy()


def test_averaging_takes_main_grad_and_refuses_mistakes(on_ranks):
    assert (np.array(on_ranks(2, average_main_grad)) == 0.5).all()


def check_marks(group):
    hybrid = types.SimpleNamespace(get_moe_sharding_parallel_group=lambda: group)
    with mock.patch.object(paddle.distributed.fleet.fleet, "_hcg", hybrid, create=True):
        layer = MoELayer(8, 4, 4, 2, bias=True, shared_intermediate_size=4, expert_group=group)
        layers = [layer, copy.deepcopy(layer), copy.deepcopy(layer), layer.quantize("int8")]
    layers[2].to(dtype="float16")
    for each in layers:
        assert each.experts.expert_group is group
        for name, parameter in each.named_parameters():
            is_expert = name.startswith("experts.")
            for mark in ("no_sync", "expert", "is_distributed", "is_moe_param"):
                assert getattr(parameter, mark, False) is is_expert, (name, mark)
            color = {"color": "moe_expert", "group": group} if is_expert else None
            assert getattr(parameter, "color", None) == color


def test_expert_parameters_are_marked_even_after_copies_and_casts(on_ranks):
    on_ranks(2, check_marks)


def initial_state(group):
    paddle.seed(5)
    return state_of(Model(group))


def test_one_seed_gives_distinct_experts_and_the_same_other_parameters(on_ranks):
    results, again = on_ranks(4, initial_state), on_ranks(4, initial_state)
    assert [len(each["blocks.0.experts.w_in"]) for each in results] == [2, 2, 2, 1]
    firsts = []
    for result, repeated in zip(results, again, strict=True):
        for name, array in result.items():
            assert_same_bits(repeated[name], array)
            if name.endswith("experts.w_in"):
                firsts += [tuple(expert[0]) for expert in array]
                assert 0.9 < np.abs(array).max() * HIDDEN**0.5 <= 1
            elif ".experts." not in name:
                assert_same_bits(array, results[0][name])
    assert len(set(firsts)) == 2 * EXPERTS


def losses_of_the_example(processes, folder, *arguments):
    script = [ROOT / "examples" / "expert_parallel.py", "--steps", 20, *arguments]
    result = launch(processes, folder / "log", *script)
    assert result.returncode == 0, result.stdout + result.stderr
    return [float(each) for each in re.findall(r"loss (\S+)", result.stdout)]


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="the launcher would want two GPUs")
@pytest.mark.skipif(not hasattr(paddle.distributed, "ShardedWeight"), reason="needs Paddle 3.3")
def test_the_example_learns_saves_and_resumes(tmp_path):
    first = losses_of_the_example(2, tmp_path, "--save", tmp_path / "saved")
    resumed = losses_of_the_example(2, tmp_path, "--load", tmp_path / "saved")
    assert first[-1] < 0.8 * first[0]
    assert resumed[0] < 0.8 * first[0]
