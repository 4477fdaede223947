"""`paddle-moe bench` with --lora, --main-grad and --batch-invariant."""

import json

import paddle
import pytest

from paddle_moe import MoELayer, cli, ops
from paddle_moe._bench.training import TrainWorkload

SMALL = "64,32,8,2"
TOKENS, HIDDEN, INNER, EXPERTS, TOP_K, RANK = 256, 256, 128, 16, 2, 8
MODEL = [f"{HIDDEN},{INNER},{EXPERTS},{TOP_K}", "--tokens", str(TOKENS), "--dtype", "bfloat16"]
# The weights of one expert.
MATRICES, ADAPTERS = 3 * HIDDEN * INNER, RANK * (2 * HIDDEN + 3 * INNER)


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        output = tmp_path / "results.json"
        assert cli.main(["bench", *arguments, "--no-peers", "--json", str(output)]) == 0
        return json.loads(output.read_text())["results"]

    return run


def flops_per_pair(result):
    return result["tflops"] * result["microseconds"] * 1e6 / (TOKENS * TOP_K)


def test_a_lora_step_beside_the_full_one(device, bench, capsys):
    full, lora = bench(*MODEL, "--op", "train", "--lora", str(RANK))
    assert (full["options"], lora["options"]) == ({}, {"lora_rank": RANK})
    assert flops_per_pair(full) == pytest.approx(6 * MATRICES)
    assert flops_per_pair(lora) == pytest.approx(4 * MATRICES + 6 * ADAPTERS)
    assert full["kept_bytes"] <= lora["kept_bytes"] <= 1.2 * full["kept_bytes"]
    assert lora["peak_bytes"] < full["peak_bytes"] - EXPERTS * MATRICES
    speed_up = full["microseconds"] / lora["microseconds"]
    assert capsys.readouterr().out.endswith(f"{full['microseconds']:.1f} ({speed_up:.2f}×)\n")


@pytest.mark.parametrize("op", ["layer", "train"])
def test_adapters_on_quantised_weights(device, bench, op):
    formats = ["--format", "none", "fp8", "int4", "--shared-expert", "48"]
    results = bench(SMALL, "--op", op, "--tokens", "19", "--lora", "8", *formats)
    defaults, adapted = results[:3], results[3:]
    assert [r["format"] for r in adapted] == [None, "fp8", "int4"]
    assert [r["default_microseconds"] for r in adapted] == [r["microseconds"] for r in defaults]
    assert all(r["peak_bytes"] > 0 for r in results)


def test_main_grad_beside_a_step_and_an_add(device, bench, capsys):
    usual, fused = bench(*MODEL, "--op", "train", "--main-grad", "--ceilings", "1", "0.01")
    weights = EXPERTS * (MATRICES + HIDDEN)
    assert fused["add_microseconds"] == pytest.approx(10 * weights / 0.01e6)
    assert fused["peak_bytes"] < usual["peak_bytes"] - weights
    both = usual["microseconds"] + fused["add_microseconds"]
    assert capsys.readouterr().out.endswith(f"{both:.1f} ({both / fused['microseconds']:.2f}×)\n")


def test_all_three_together(device, bench):
    options = ["--lora", "8", "--main-grad", "--batch-invariant", "--format", "int4"]
    _, result = bench(SMALL, "--op", "train", "--tokens", "19", "--recompute", *options)
    assert result["options"] == {"lora_rank": 8, "fuse_main_grad": True, "batch_invariant": True}


def test_batch_invariant_reaches_each_op(device, bench, monkeypatch):
    seen = set()

    def experts(*arguments, fused_experts=ops.fused_experts, **options):
        seen.add(("experts", options.get("batch_invariant", False)))
        return fused_experts(*arguments, **options)

    def layer(self, x, forward=MoELayer.forward):
        seen.add(("layer", self.batch_invariant))
        return forward(self, x)

    monkeypatch.setattr(ops, "fused_experts", experts)
    monkeypatch.setattr(MoELayer, "forward", layer)
    options = ["--op", "experts", "route-experts", "layer", "--tokens", "3", "--batch-invariant"]
    results = bench(SMALL, *options)
    assert [bool(r["default_microseconds"]) for r in results] == [False, True] * 3
    assert all(r["peak_bytes"] > 0 for r in results)
    assert seen == {(op, flag) for op in ("experts", "layer") for flag in (False, True)}


def assert_only_the_default_is_timed(capsys, *options):
    assert cli.main(["bench", SMALL, "--tokens", "64", "--device", "cpu", *options]) == 1
    printed = capsys.readouterr()
    assert printed.err.count("off the reference") == 1 and len(printed.out.splitlines()) == 3


@pytest.mark.parametrize("wrong", range(6), ids=["x", "router", "in_a", "in_b", "out_a", "out_b"])
def test_a_wrong_gradient_with_adapters_is_not_timed(monkeypatch, capsys, wrong):
    def spoiled(*arguments, grad=paddle.grad):
        found = grad(*arguments)
        if len(found) == 6:
            found[wrong] *= 1.01
        return found

    monkeypatch.setattr(paddle, "grad", spoiled)
    assert_only_the_default_is_timed(capsys, "--op", "train", "--lora", "8")


def test_a_layer_with_a_wrong_scale_is_not_timed(monkeypatch, capsys):
    def add_lora(self, rank, alpha, add_lora=MoELayer.add_lora):
        add_lora(self, rank=rank, alpha=1.01 * alpha)

    monkeypatch.setattr(MoELayer, "add_lora", add_lora)
    assert_only_the_default_is_timed(capsys, "--op", "layer", "--lora", "8")


def test_a_step_that_overwrites_main_grad_is_not_timed(monkeypatch, capsys):
    def forgetting(self, *arguments, step=TrainWorkload._step):
        self.parameters["experts.w_out"].main_grad = None
        return step(self, *arguments)

    monkeypatch.setattr(TrainWorkload, "_step", forgetting)
    assert_only_the_default_is_timed(capsys, "--op", "train", "--main-grad")
