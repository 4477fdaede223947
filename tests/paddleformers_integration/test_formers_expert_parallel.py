"""Expert-parallel models on two processes. A function `_name(group, ...)` runs on both."""

import functools
import json
import re
from importlib.util import find_spec

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from support import assert_same_state, normal
from support.ranks import Ranks
from tiny_models import (
    EXPERTS,
    HIDDEN,
    assert_refused,
    batch,
    blocks_of,
    gradients_of,
    in_our_layout,
    largest_difference,
    last_block,
    patched_model,
    snapshot,
    tiny_model,
    with_lora,
)

from paddle_moe import ShardedExperts, reference
from paddle_moe._dtypes import to_tensor
from paddle_moe.distributed import average_expert_gradients
from paddle_moe.integrations.paddleformers import patch

RANKS, HELD, TOKENS = 2, EXPERTS // 2, 12
ERNIE = "ernie4_5_moe"
# DeepSeek's single-process router always works so, but the expert-parallel one reads the config.
DEEPSEEK_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
RECOMPUTE = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
# By name: the family, the class that it builds, and the options that this needs.
MODELS = {
    "qwen3": ("qwen3_moe", "ModularMoELayer", {}),
    "deepseek": ("deepseek_v3", "DeepseekV3MoEFlexToken", DEEPSEEK_ROUTING),
    "glm4": ("glm4_moe", "Glm4MoeFlexMoE", {}),
    "glm4_unified": ("glm4_moe", "ModularMoELayer", {"use_unified_moe": True}),
    "ernie": (ERNIE, "Ernie4_5_MoeSparseMoeBlock", {"moe_group": "world"}),
}
# Only the expert-parallel blocks add a router's loss to their backward pass, and it is per rank.
NO_LOSSES = dict(router_aux_loss_coef=0.0, router_z_loss_coef=0.0, moe_orthogonal_loss_lambda=0.0)
MARKS = ("no_sync", "expert", "is_distributed", "is_moe_param", "color")


@functools.cache  # once in each process; a failed test starts new ones
def _start_fleet(group):
    strategy = fleet.DistributedStrategy()
    order = ["sharding", "moe_sharding", "pp", "sep", "cp", "dp", "ep", "mp"]
    degrees = {"dp_degree": 1, "sharding_degree": RANKS, "ep_degree": RANKS}
    strategy.hybrid_configs = {"order": order, **degrees}
    fleet.init(is_collective=True, strategy=strategy)


@pytest.fixture(scope="module")
def ranks():
    """They are not shared with other tests, since Fleet's groups decide what a model builds."""
    processes = Ranks(RANKS)

    def run(function, **arguments):
        processes(_start_fleet)
        return processes(function, **arguments)

    yield run
    processes.stop()


def parallel_model(name, **options):
    kind, block, needed = MODELS[name]
    model = tiny_model(kind, **{"seq_length": TOKENS, **needed, **options})
    assert type(last_block(model)).__name__ == block
    return model


def is_held(key, rank):
    expert = re.search(r"\.experts\.(\d+)\.", key)
    return not expert or int(expert[1]) // HELD == rank


def marks_of(tensor):
    return {mark: getattr(tensor, mark, None) or None for mark in MARKS}


def run_block(block, x, dy):
    x = to_tensor(x)
    x.stop_gradient = False
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(to_tensor(dy))
    return {"y": y.numpy(), "dx": x.grad.numpy()}


def run_model(model, rows):
    model.clear_gradients()
    result = model(**{key: each[rows] for key, each in batch(0).items()}, return_dict=True)
    result.loss.backward()
    return {"logits": result.logits.numpy()}


def _train(group, name, options, state, x, dy):
    model = parallel_model(name, **options)
    assert patch(model) == list(blocks_of(model))
    model.set_state_dict({key: each for key, each in state.items() if is_held(key, group.rank)})
    rows = slice(group.rank, group.rank + 1)
    outputs = run_block(last_block(model), x[rows], dy[rows]) | run_model(model, rows)
    average_expert_gradients(model, group)  # by 1 / RANKS, as the trainer does
    return outputs, gradients_of(model)


@pytest.mark.parametrize(
    "name, options",
    [
        *((name, {}) for name in MODELS),
        ("qwen3", {"moe_token_dispatcher_type": "alltoall", "num_experts_per_tok": 3}),
        ("deepseek", RECOMPUTE),
        ("ernie", {"use_bias": True}),
    ],
    ids=lambda each: each if isinstance(each, str) else next(iter(each), "default"),
)
def test_two_ranks_compute_what_one_process_does(ranks, name, options, random):
    options = NO_LOSSES | options
    whole = tiny_model(MODELS[name][0], **options)
    state = snapshot(whole)
    if name == "ernie":  # Unmodified, it does not run on a CPU.
        patch(whole)
    x, dy = (normal(random, "float32", RANKS, TOKENS, HIDDEN) for _ in range(2))
    expected = run_block(last_block(whole), x, dy) | run_model(whole, slice(RANKS))
    gradients = gradients_of(whole) if name == "ernie" else in_our_layout(gradients_of(whole))

    results = ranks(_train, name=name, options=options, state=state, x=x, dy=dy)
    outputs, parts = zip(*results, strict=True)
    joined = {key: np.concatenate([each[key] for each in outputs]) for key in expected}
    combined = {
        key: np.concatenate([each[key] for each in parts])
        if ".experts." in key
        else np.mean([each[key] for each in parts], 0)
        for key in parts[0]
    }
    differences = largest_difference(joined, expected), largest_difference(combined, gradients)
    print("\n{}: outputs differ by {:.1e}, gradients by {:.1e}".format(name, *differences))
    assert max(differences) < 1e-5


def _keeps_state_and_marks(group, name):
    model = parallel_model(name)
    before, marks = snapshot(model), marks_of(last_block(model).experts.parameters()[0])
    entry_marks = {key: marks_of(each) for key, each in model.state_dict().items()}
    sharded = {key: each.global_shape for key, each in model.sharded_state_dict().items()}
    paddle.seed(1)
    next_number = paddle.rand([1]).item()
    paddle.seed(1)
    patch(model)
    assert paddle.rand([1]).item() == next_number

    experts = last_block(model).experts
    assert isinstance(experts, ShardedExperts)
    assert [marks_of(each) for each in experts.parameters()] == [marks] * 2
    assert marks["no_sync"] and (marks["color"] is None) == (name == "ernie")
    assert list(model.state_dict()) == list(before)
    assert_same_state(snapshot(model), before)
    assert {key: marks_of(each) for key, each in model.state_dict().items()} == entry_marks
    assert {key: each.global_shape for key, each in model.sharded_state_dict().items()} == sharded
    return sorted({int(each) for key in before for each in re.findall(r"\.experts\.(\d+)", key)})


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_keeps_its_keys_and_the_marks_that_the_trainer_reads(ranks, name):
    assert ranks(_keeps_state_and_marks, name=name) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def _optimizer_keys(group, folder):
    from paddleformers.trainer.unified_checkpoint import load_save_single_card

    model, folder = parallel_model("qwen3"), folder / str(group.rank)
    patch(model)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    last_block(model).experts.w_in.sum().backward()
    optimizer.step()
    folder.mkdir()
    load_save_single_card.save_single_card_optimizer(model, optimizer, str(folder))
    return json.loads((folder / "optimizer.safetensors.index.json").read_text())["weight_map"]


def test_ranks_save_their_optimiser_state_under_different_keys(ranks, tmp_path):
    first, second = ranks(_optimizer_keys, folder=tmp_path)
    assert "model.layers.1.mlp.experts.held_0_to_3.w_in/moment1_0" in first
    assert "model.layers.1.mlp.experts.held_4_to_7.w_in/moment1_0" in second


def _checkpoint_round_trip(group, folder):
    saved, loaded = parallel_model("deepseek", seed=1), parallel_model("deepseek", seed=2)
    patch(saved)
    paddle.distributed.save_state_dict(saved.sharded_state_dict(), folder, save_replicas=True)
    paddle.distributed.barrier()
    patch(loaded)
    paddle.distributed.load_state_dict(loaded.sharded_state_dict(), folder)
    assert_same_state(snapshot(loaded), snapshot(saved))
    return snapshot(saved)


def test_a_sharded_checkpoint_loads_into_the_ranks_and_into_one_process(ranks, tmp_path):
    first, second = ranks(_checkpoint_round_trip, folder=str(tmp_path))
    whole = tiny_model("deepseek_v3")
    paddle.distributed.load_state_dict(whole.sharded_state_dict(), str(tmp_path))
    assert_same_state(snapshot(whole), second | first)


def _router_gradients(group, name, x):
    """With no gradient from y, the router gets only that of its loss."""
    block = last_block(parallel_model(name, router_aux_loss_coef=0.5))
    loss = block.gate(to_tensor(x[group.rank]))[-2]
    (expected,) = paddle.grad(0.5 * loss, block.gate.weight)
    patch(block)
    run_block(block, x[group.rank], np.zeros_like(x[0]))
    return {"gate": block.gate.weight.grad.numpy()}, {"gate": expected.numpy()}


@pytest.mark.parametrize("name", ["qwen3", "deepseek", "glm4"])
def test_a_block_still_adds_its_routers_loss(ranks, name, random):
    x = normal(random, "float32", RANKS, 1, TOKENS, HIDDEN)
    for actual, expected in ranks(_router_gradients, name=name, x=x):
        assert np.abs(expected["gate"]).max() > 1e-4
        assert largest_difference(actual, expected) < 1e-5


def _ernie_losses(group, scoring, x):
    """PaddleFormers' own function runs on a CPU with fewer tokens than experts."""
    options = dict(scoring_func=scoring, router_aux_loss_coef=0.3, router_z_loss_coef=0.02)
    block = last_block(parallel_model("ernie", moe_use_aux_free=False, **options))
    weight, tokens = block.gate.weight, x.shape[1]
    paddle.distributed.broadcast(weight, 0)
    patch(block)
    loss = block(to_tensor(x[group.rank]))[2]

    ids = reference.route(x.reshape(-1, HIDDEN) @ weight.numpy(), block.k)[1]
    counts = to_tensor(np.bincount(ids.ravel(), minlength=EXPERTS))
    logits = block.gate(to_tensor(x[group.rank]))[0]
    masks = paddle.ones([tokens], "bool"), paddle.ones([RANKS * tokens], "bool")
    scores = block.gate.act(logits)
    expected = block._calc_router_loss(counts, logits, scores, EXPERTS, False, 0, 0, *masks)
    return [
        {"loss": np.array(each.item()), "gradient": paddle.grad(each, weight)[0].numpy()}
        for each in (loss, expected)
    ]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ernies_balance_loss_counts_the_whole_groups_choices(ranks, scoring, random):
    x = normal(random, "float32", RANKS, EXPERTS - 1, HIDDEN)
    for actual, expected in ranks(_ernie_losses, scoring=scoring, x=x):
        assert largest_difference(actual, expected) < 1e-5


def _refuses(group, name, options, message):
    assert_refused(parallel_model(name, **options), message)


@pytest.mark.parametrize(
    "name, option, value",
    [
        ("qwen3", "moe_expert_capacity_factor", 1.5),
        ("qwen3", "moe_subbatch_token_num_before_dispatch", 4),
        ("glm4", "moe_subbatch_token_num_before_dispatch", 4),
        ("ernie", "moe_capacity", [EXPERTS, EXPERTS - 1, EXPERTS]),
        ("ernie", "global_aux_loss", True),
    ],
)
def test_options_that_we_do_not_honour_are_refused(ranks, name, option, value):
    ranks(_refuses, name=name, options={option: value}, message=f"{option} .*not supported")


SPOILERS = {
    "tensor or sequence parallel": ("qwen3", "sequence_parallel", True),
    "belongs to qwen3_next": ("qwen3", "model_type", "qwen3_next"),
    "without an expert-parallel group": ("qwen3", "moe_group", None),
    "moe_group is the tensor-parallel group": ("ernie", "is_mp_moe", True),
}


def _refuses_spoilt(group, message):
    name, attribute, value = SPOILERS[message]
    model = parallel_model(name)
    setattr(last_block(model), attribute, value)
    assert_refused(model, message)


@pytest.mark.parametrize("message", SPOILERS)
def test_blocks_that_we_do_not_know_are_refused(ranks, message):
    ranks(_refuses_spoilt, message=message)


def _adapts_only_other_layers(group):
    adapted = with_lora(parallel_model("qwen3"))
    adapters = [p for key, p in adapted.named_parameters() if re.search(r"experts.*lora_A", key)]
    assert adapters and not any(getattr(each, "no_sync", False) for each in adapters)
    assert_refused(adapted, "take the routed experts out of target_modules")

    model = parallel_model("qwen3")
    patch(model)
    with pytest.raises(ValueError, match="take the routed experts out of target_modules"):
        with_lora(model)
    with pytest.raises(TypeError, match="cannot be quantised"):
        last_block(model).experts.quantize("int8")
    model = with_lora(model, [".*o_proj"])
    run_model(model, slice(group.rank, group.rank + 1))
    return {key: np.abs(each).max() for key, each in gradients_of(model).items()}


def test_lora_and_quantisation_are_refused_on_the_experts_only(ranks):
    for largest in ranks(_adapts_only_other_layers):
        assert all("o_proj.lora_" in key for key in largest) and max(largest.values()) > 0


def _lacks_deepep(group):
    with pytest.raises(ImportError, match="needs PaddleFleet's DeepEP.*patch"):
        run_model(parallel_model("qwen3"), slice(1))


@pytest.mark.skipif(find_spec("paddlefleet") is not None, reason="PaddleFleet is installed")
def test_an_unpatched_block_says_that_it_lacks_deepep(ranks):
    ranks(_lacks_deepep)


def _experts_held(group, kind):
    return last_block(patched_model(kind)).experts.w_in.shape[0]


@pytest.mark.parametrize("kind", ["qwen2_moe", "gpt_oss"])
def test_two_families_keep_all_experts_on_every_rank(ranks, kind):
    assert ranks(_experts_held, kind=kind) == [EXPERTS] * RANKS
