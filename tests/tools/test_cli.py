import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from support.quantized import weight_dtype

from paddle_moe import cli, ops
from paddle_moe._bench import peers, timing
from paddle_moe._bench.command import _WORKLOADS
from paddle_moe._bench.data import Source
from paddle_moe._bench.models import parse_shape
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe._formats import FORMATS
from paddle_moe.build import build_library

SMALL = "64,32,8,2"


def test_bench_prints_a_table_and_writes_json(device, tmp_path, capsys):
    output = tmp_path / "results.json"
    options = ["--op", "experts", "layer", "--tokens", "1", "19", "--skew", "0.4", "--no-peers"]
    assert cli.main(["bench", SMALL, *options, "--ceilings", "2", "1", "--json", str(output)]) == 0
    results = json.loads(output.read_text())["results"]
    cases = [(op, tokens) for op in ("experts", "layer") for tokens in (1, 19)]
    assert [(r["op"], r["tokens"]) for r in results] == cases
    printed = capsys.readouterr().out
    for r in results:
        assert r["tflops"] * r["microseconds"] * 1e6 == pytest.approx(6 * r["tokens"] * 2 * 64 * 32)
        assert r["share_of_limit"] == pytest.approx(max(r["tflops"] / 2, r["tb_per_s"]))
        assert f"{r['microseconds']:.1f}" in printed


@pytest.mark.parametrize("op", _WORKLOADS)
def test_bench_checks_and_times_every_op(device, capsys, op):
    assert cli.main(["bench", SMALL, "--op", op, "--tokens", "19", "--no-peers"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == [op, SMALL, "19"]


def test_bench_outside_a_checkout_says_where_the_peers_are(monkeypatch, tmp_path, capsys):
    arguments, file = ["bench", SMALL, "--device", "cpu"], peers.adapters_in_checkout()
    monkeypatch.setattr(peers, "SOURCES", tmp_path / "_csrc")
    for options, has_note, has_peer in [
        ([], True, False),
        (["--no-peers"], False, False),
        (["--adapters", str(file)], False, True),
    ]:
        assert cli.main([*arguments, "--tokens", "3", *options]) == 0
        printed = capsys.readouterr()
        assert ("benchmarks/peers.py" in printed.err) == has_note
        assert ("loop µs" in printed.out) == has_peer


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(ops, "fused_experts", lambda x, *_: x)
    assert cli.main(["bench", SMALL, "--json", str(tmp_path / "results.json")]) == 1
    assert "off the reference" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def bench(tmp_path, *arguments, status=0):
    output = tmp_path / "results.json"
    assert cli.main(["bench", *arguments, "--no-peers", "--json", str(output)]) == status
    return json.loads(output.read_text())["results"]


@pytest.mark.parametrize("op", ["experts", "layer"])
def test_bench_counts_each_formats_bytes_and_limit(device, tmp_path, capsys, op):
    options = ["--op", op, "--tokens", "1", "19", "--dtype", "bfloat16", "--ceilings", "1", "99"]
    results = bench(tmp_path, "256,128,8,2", *options, "--format", "none", *FORMATS)
    values = 3 * 256 * 128
    expert_bytes = {
        None: 2 * values,
        "fp8": values + 4 * 6,
        "int8": values + 4 * (2 * 128 + 256),
        "int4": values / 2 + 4 * values / 128,
        "mxfp4": values / 2 + values / 32,
        "bf12": 1.5 * values + 4 * (2 * 128 + 256),
        **{f"int4_g{size}": values / 2 + 2 * values / size for size in (32, 64)},
        **{f"int4_g{size}_zp": values / 2 + 2.5 * values / size for size in (32, 64, 128)},
        "fp8_per_output": values + 4 * (2 * 128 + 256),
        "fp8_ue8m0": values + 4 * 6,
    }
    cases = [(format, tokens) for format in expert_bytes for tokens in (1, 19)]
    assert [(r["format"], r["tokens"]) for r in results] == cases
    used = [r["tb_per_s"] * r["microseconds"] * 1e6 / expert_bytes[r["format"]] for r in results]
    assert used == pytest.approx(
        [2, used[1]] * len(expert_bytes)
    )  # every format gets the same routings
    for r in results:
        is_fp8 = str(r["format"]).startswith("fp8")
        assert r["share_of_limit"] == pytest.approx(r["tflops"] / (1 + is_fp8))
    assert "unquantised µs" in capsys.readouterr().out


@pytest.mark.parametrize("format", FORMATS)
def test_bench_does_not_time_a_wrong_quantised_result(monkeypatch, capsys, format):
    def spoiled(*arguments, fused_experts=ops.fused_experts):
        return 1.1 * fused_experts(*arguments)

    monkeypatch.setattr(ops, "fused_experts", spoiled)
    options = ["--format", format, "--dtype", weight_dtype(format), "--tokens", "19"]
    assert cli.main(["bench", SMALL, *options]) == 1
    assert "off the reference" in capsys.readouterr().err


def test_bench_writes_results_as_they_come_and_outlives_a_failure(monkeypatch, tmp_path, capsys):
    written = []

    def failing(x, *arguments, fused_experts=ops.fused_experts):
        if x.shape[0] == 2:
            written.extend(json.loads((tmp_path / "results.json").read_text())["results"])
            raise MemoryError
        return fused_experts(x, *arguments)

    monkeypatch.setattr(ops, "fused_experts", failing)
    results = bench(tmp_path, SMALL, "--tokens", "1", "2", "3", status=1)
    assert [r["tokens"] for r in results] == [1, 3] and written == results[:1]
    assert f"experts on {SMALL} at 2 tokens: out of memory" in capsys.readouterr().err


def test_bench_reports_host_time(device, tmp_path, capsys):
    options = ["--op", "experts", "layer", "--tokens", "1", "--host-time"]
    experts, layer = bench(tmp_path, SMALL, *options)
    assert experts["host_microseconds"] is None
    assert capsys.readouterr().out.split()[-1] == f"{layer['host_microseconds']:.1f}"


def test_bench_gives_a_peer_of_route_experts_the_logits(monkeypatch, tmp_path):
    seen = []

    def rival(x, routings, w_in, w_out, format):
        seen.extend((tuple(logits.shape), top_k) for logits, top_k in routings)
        yield [lambda: None]

    monkeypatch.setitem(sys.modules, "rivals", SimpleNamespace(rival=rival))
    options = ["--op", "route-experts", "--peer", "rivals:rival", "--tokens", "19"]
    (result,) = bench(tmp_path, SMALL, *options, "--device", "cpu")
    assert list(result["peer_microseconds"]) == ["rivals:rival"]
    assert set(seen) == {((19, 8), 2)}


def test_bench_takes_an_outside_peers_best_configuration(monkeypatch, tmp_path, capsys):
    """Each call here returns its own time."""
    seen = []

    def rival(x, routings, w_in, w_out, format):
        seen.append((format, x.shape, routings[0][1].shape, w_in.shape, w_out.shape))
        if format is None:
            yield from ([lambda: 7.0], [lambda: 1 / 0], [lambda: 5.0], [lambda: 6.0])

    def time_cpu(calls, sustained):
        return result if isinstance(result := calls[0](), float) else 2.0

    monkeypatch.setitem(sys.modules, "rivals", SimpleNamespace(rival=rival))
    monkeypatch.setattr(timing, "time_cpu", time_cpu)
    options = ["--peer", "rivals:rival", "--tokens", "19", "--format", "none", "int8"]
    results = bench(tmp_path, SMALL, *options)
    assert [r["peer_microseconds"] for r in results] == [{"rivals:rival": 5.0}, {}]
    shapes = [19, 64], [19, 2], [8, 64, 64], [8, 32, 64]
    assert seen == [(None, *shapes), ("int8", *shapes)]
    printed = capsys.readouterr()
    assert "5.0 (2.50×)" in printed.out and "rival did not run: ZeroDivision" in printed.err


def train(tmp_path, *options):
    output = tmp_path / f"{len(options)}.json"
    arguments = ["256,128,8,2", "--op", "train", "--tokens", "512", "--dtype", "bfloat16"]
    assert cli.main(["bench", *arguments, "--no-peers", "--json", str(output), *options]) == 0
    (result,) = json.loads(output.read_text())["results"]
    return result


def test_bench_reports_a_training_steps_work_and_memory(device, tmp_path, capsys):
    r = train(tmp_path)
    assert r["tflops"] * r["microseconds"] * 1e6 == pytest.approx(18 * 512 * 2 * 256 * 128)
    x, z, weights = 2 * 512 * 256, 4 * 512 * 2 * 128, 6 * 8 * 256 * 128
    assert x + z <= r["kept_bytes"] <= 1.1 * (x + z)
    assert x + z + weights <= r["peak_bytes"] <= 4 * (x + z + weights)
    assert capsys.readouterr().out.split()[-2:] == [
        f"{r[name] / 1e6:.1f}" for name in ("kept_bytes", "peak_bytes")
    ]
    assert x <= train(tmp_path, "--recompute")["kept_bytes"] <= x + 0.1 * z


@pytest.mark.parametrize(
    "wrong", range(6), ids=["x", "router", "w_in", "w_out", "shared_in", "shared_out"]
)
def test_bench_does_not_time_a_wrong_gradient(monkeypatch, capsys, wrong):
    def spoiled(*arguments, grad=paddle.grad):
        return [each * 1.01 if i == wrong else each for i, each in enumerate(grad(*arguments))]

    monkeypatch.setattr(paddle, "grad", spoiled)
    assert (
        cli.main(["bench", SMALL, "--op", "train", "--device", "cpu", "--shared-expert", "8"]) == 1
    )
    assert "off the reference by 1.0e-02" in capsys.readouterr().err


FLOAT32_ROUTER = ["--dtype", "bfloat16", "--router-dtype", "float32"]


def test_bench_times_a_float32_router_and_a_shared_expert(device, tmp_path, capsys):
    options = ["--op", "layer", "train", "--tokens", "19", "--shared-expert", "48"]
    layer, step = bench(tmp_path, SMALL, *options, *FLOAT32_ROUTER)
    flops = 6 * 19 * 64 * (2 * 32 + 48)
    assert layer["tflops"] * layer["microseconds"] * 1e6 == pytest.approx(flops)
    assert step["tflops"] * step["microseconds"] * 1e6 == pytest.approx(3 * flops)
    assert "bfloat16, a float32 router, a shared expert of width 48" in capsys.readouterr().out
    record = json.loads((tmp_path / "results.json").read_text())
    assert (record["router_dtype"], record["shared_expert"]) == ("float32", 48)


def test_bench_counts_a_quantised_shared_experts_bytes(device, tmp_path):
    options = ["--op", "layer", "--tokens", "1", "--shared-expert", "256", *FLOAT32_ROUTER]
    plain, *_ = results = bench(tmp_path, "256,128,8,2", *options, "--format", "none", *FORMATS)
    assert [r["format"] for r in results] == [None, *FORMATS]
    assert plain["tb_per_s"] * plain["microseconds"] * 1e6 == pytest.approx(6 * 256 * 512)


def test_bench_gives_the_layer_a_float32_router_and_the_same_tokens(device):
    plain, other = (
        _WORKLOADS["layer"](parse_shape(SMALL), Source("bfloat16"), 0, *options)
        for options in [(), ("float32", 48)]
    )
    assert other.layer.router.weight.dtype == paddle.float32
    assert other.layer.shared_expert.w_out.shape == [48, 64]
    np.testing.assert_array_equal(plain.source.draw(9), other.source.draw(9))


def test_bench_holds_a_float32_router_to_float32s_accuracy(device, monkeypatch, capsys):
    def rounding(x, w, dtype, router_gemm=ops.router_gemm):
        return router_gemm(x, to_tensor(to_numpy(w).astype(FLOATS["bfloat16"])), dtype)

    arguments = ["bench", SMALL, "--op", "router", "--tokens", "19", "--no-peers", *FLOAT32_ROUTER]
    assert cli.main(arguments) == 0
    monkeypatch.setattr(ops, "router_gemm", rounding)
    assert cli.main(arguments) == 1
    assert "off the reference" in capsys.readouterr().err


def test_bench_keeps_earlier_results(tmp_path, capsys):
    output = tmp_path / "results.json"
    output.write_text("earlier")
    assert cli.main(["bench", SMALL, "--json", str(output)]) == 1
    assert "exists" in capsys.readouterr().err and output.read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama"], "'llama' is neither H,I,E,K nor one of granite-1b"),
        (["64,32,8"], "neither H,I,E,K"),
        (["64,32,8,9"], "K must be from 1 to 8, got 9"),
        ([SMALL, "--recompute"], "add --op train"),
        (["64,32,8,1", "--op", "train"], "--op train needs K ≥ 2"),
        ([SMALL, "--op", "train", "--tokens", "1"], "--op train needs 16 tokens"),
        ([SMALL, "--router-dtype", "float32"], "layer, train and router, not to experts"),
        ([SMALL, "--op", "layer", "--router-dtype", "float16"], "float32 or the same as --dtype"),
        ([SMALL, "--op", "router", "--shared-expert", "8"], "layer and train, not to router"),
        ([SMALL, "--op", "layer", "--shared-expert", "0"], "--shared-expert must be from 1"),
        ([SMALL, "--host-time"], "add --op layer"),
        ([SMALL, "--op", "router", "--format", "fp8"], "layer and train, not to router"),
        ([SMALL, "--lora", "8"], "--lora applies to --op layer and train, not to experts"),
        ([SMALL, "--op", "train", "--lora", "0"], "--lora must be from 1"),
        ([SMALL, "--op", "layer", "--main-grad"], "applies to --op train, not to layer"),
        ([SMALL, "--op", "router", "--batch-invariant"], "layer and train, not to router"),
        ([SMALL, "--op", "layer", "--peer", "json:loads"], "add --op experts"),
        ([SMALL, "--peer", "json"], "--peer must be MODULE:FUNCTION"),
        ([SMALL, "--peer", "absent_module:peer"], "No module named 'absent_module'"),
        ([SMALL, "--peer", "json:absent"], "has no attribute 'absent'"),
        ([SMALL, "--peer", "math:pi"], "must be a function, got float"),
        ([SMALL, "--adapters", "absent.py"], "--adapters must be a Python file"),
        ([SMALL, "--adapters", shlex.__file__], "cannot use the adapters"),
        ([SMALL, "--adapters", "peers.py", "--no-peers"], "give only one of them"),
        ([SMALL, "--only-peers", "loop", "--no-peers"], "give only one of them"),
        ([SMALL, "--only-peers", "vlm"], "'vlm' is not a peer of these ops and formats"),
        ([SMALL, "--only-peers", "marlin"], "on this device, whose peers are: loop"),
        ([SMALL, "--sustained", "0"], "--sustained must be above 0"),
        ([SMALL, "--sustained", "nan"], "--sustained must be above 0"),
        ([SMALL, "--sustained", "1e9"], "at most 3600"),
        ([SMALL, "--tokens", "0"], "--tokens must be from 1"),
    ],
)
def test_bench_refuses(capsys, arguments, message):
    assert cli.main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_info_shows_the_set_up(library, capsys):
    cli.main(["info"])
    printed = capsys.readouterr().out
    assert library in printed and "Paddle" in printed and "Back end" in printed


def test_info_gives_the_remedy(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path))
    monkeypatch.delenv("PADDLE_MOE_LIBRARY", raising=False)
    monkeypatch.setenv("CXX", "absent")
    assert cli.main(["info"]) == 1
    assert capsys.readouterr().out.count("install g++") == 1


def test_info_needs_no_compiler_for_a_cached_library(monkeypatch, capsys):
    monkeypatch.delenv("PADDLE_MOE_LIBRARY", raising=False)
    build_library()
    monkeypatch.setenv("CXX", "absent")
    cli.main(["info"])
    printed = capsys.readouterr().out
    assert "not needed" in printed and "install g++" not in printed


def test_build_prints_the_cached_library(capsys):
    assert cli.main(["build"]) == 0
    assert capsys.readouterr().out == f"{build_library()}\n"


def test_build_copies_into_a_new_folder_and_replaces_its_own_file(tmp_path, capsys):
    output, whole = tmp_path / "new" / "paddle_moe_ops.so", build_library().read_bytes()
    assert cli.main(["build", "--output", f"{output.parent}/"]) == 0
    assert capsys.readouterr().out == f"{output}\n"
    for earlier in (whole, whole[:1000]):
        output.write_bytes(earlier)
        assert cli.main(["build", "--output", str(output)]) == 0
        assert output.read_bytes() == whole and list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "notes"], "exists and is not a paddle_moe op library"),
        (["--output", "notes/ops.so"], "Choose another --output"),
        (["--archs", "hopper"], "must be cpu or a list from 75 up"),
    ],
)
def test_build_refuses(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("mine")
    assert cli.main(["build", *arguments]) == 1
    assert message in capsys.readouterr().err and Path("notes").read_text() == "mine"
