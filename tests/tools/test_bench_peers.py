"""How `paddle-moe bench` chooses, checks and reports its peers, and the adapters in benchmarks/."""

import ast
import importlib.util
import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from support import ROOT

from paddle_moe import cli, ops
from paddle_moe._bench import peers, timing
from paddle_moe._bench.command import _WORKLOADS
from paddle_moe._bench.data import Source
from paddle_moe._bench.models import parse_shape

SMALL = "64,32,8,2"
BUILT_IN = peers.Adapters(ROOT / "benchmarks" / "peers.py").peers


def listing(folder, *listed):
    """The options that make these the built-in peers, on the CPU."""
    file, on_cpu = folder / "adapters.py", [peer._replace(on_gpu=False) for peer in listed]
    file.write_text(f"from paddle_moe._bench.peers import Peer\nPEERS = {on_cpu}")
    return "--adapters", str(file)


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        output = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        assert cli.main(["bench", *arguments, "--json", str(output)]) == 0
        return json.loads(output.read_text())["results"]

    return run


@pytest.fixture
def against(bench, tmp_path, monkeypatch):
    """Runs a bench in which the keyword arguments are the adapters. A call may state its time."""
    monkeypatch.setattr(timing, "time_cpu", lambda calls, _: getattr(calls[0], "time", 1.0))

    def run(*options, formats=(None,), **adapters):
        monkeypatch.setitem(sys.modules, "rivals", SimpleNamespace(**adapters))
        listed = [peers.Peer(name, f"rivals:{name}", ["experts"], formats) for name in adapters]
        return bench(SMALL, "--tokens", "19", *listing(tmp_path, *listed), *options)

    return run


def right(x, routings, w_in, w_out, factor=1.0, time=2.0):
    weights, expert_ids = routings[0]
    call = partial(ops.fused_experts, x, expert_ids, factor * weights, w_in, w_out)
    call.time = time
    return [call]


def test_a_wrong_failing_or_unsuited_peer_is_reported_and_the_rest_are_timed(against, capsys):
    def unsuited(**_):
        raise peers.Skipped("it needs a wider H")

    results = against(
        "--tokens",
        "3",
        "19",
        wrong=partial(right, factor=1.01),
        not_a_number=partial(right, factor=float("nan")),
        failing=lambda **_: [lambda: 1 / 0],
        unsuited=unsuited,
        right=right,
    )
    assert [r["peer_microseconds"] for r in results] == [{"right": 2.0}] * 2
    assert results[0]["peer_errors"] == {"right": pytest.approx(results[0]["error"])}
    assert results[1]["peers_not_timed"] == {
        "wrong": "RuntimeError: the result is off the reference by 1.0e-02",
        "not_a_number": "RuntimeError: the result is off the reference by nan",
        "failing": "ZeroDivisionError: division by zero",
        "unsuited": "it needs a wider H",
    }
    assert capsys.readouterr().err.count("unsuited is skipped: it needs a wider H") == 1


def test_the_quickest_right_configuration_counts(against, capsys):
    def tuned(**operands):
        ways = {"wrong": (2, 1.0), "slow": (1, 9.0), "quick": (1, 5.0), "middling": (1, 7.0)}
        return {k: right(**operands, factor=f, time=time) for k, (f, time) in ways.items()}

    (result,) = against(tuned=tuned)
    assert result["peer_microseconds"] == {"tuned": 5.0}
    assert result["peer_configurations"] == {"tuned": "quick"} and not result["peers_not_timed"]
    assert "configuration wrong of tuned did not run" in capsys.readouterr().err


def test_only_the_chosen_peers_run(against):
    (result,) = against("--only-peers", "second", first=None, second=right)
    assert list(result["peer_microseconds"]) == ["second"] and not result["peers_not_timed"]


def test_a_peer_whose_package_is_missing_is_skipped(bench, tmp_path):
    """Its adapter lies beside the file that lists it."""
    (tmp_path / "needy_adapter.py").write_text("import absent_package")
    peer, path = peers.Peer("needy", "needy_adapter:experts", ["experts"]), list(sys.path)
    (result,) = bench(SMALL, "--tokens", "3", *listing(tmp_path, peer))
    assert "No module named 'absent_package'" in result["peers_not_timed"]["needy"]
    assert sys.path == path


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_quantised_peer_gets_the_stored_form(against, format):
    def from_stored(x, routings, w_in, w_out):
        first = ops.QuantizedWeight.from_stored(*w_in, format, [8, 64, 64], gated=True)
        return right(
            x, routings, first, ops.QuantizedWeight.from_stored(*w_out, format, [8, 32, 64])
        )

    results = against("--format", "none", "int8", format, formats=[format], stored=from_stored)
    assert [list(r["peer_errors"]) for r in results] == [[], [], ["stored"]]
    assert not any(r["peers_not_timed"] for r in results)


@pytest.mark.parametrize("formats", [["int4"], ["int4", "none"], ["none", "int4"]])
def test_a_format_that_stands_for_plain_weights_has_their_peers(against, monkeypatch, formats):
    """int4 is far from the plain weights, so a check against the wrong reference would fail."""
    tight = peers.FORMATS["int4"]._replace(is_for_bfloat16=True)
    monkeypatch.setattr(peers, "FORMATS", {"int4": tight})
    times = iter([5.0, 6.0])
    results = against("--format", *formats, plain=lambda **given: right(**given, time=next(times)))
    assert [r["peer_microseconds"] for r in results] == [{"plain": 5.0}] * len(formats)


def test_an_adapters_file_may_define_find_peers(bench, tmp_path):
    file = tmp_path / "adapters.py"
    file.write_text(
        "def find_peers(op, x, routings, w_in, w_out):\n"
        "    return {name: lambda: [lambda: w_in.shape] for name in (op, 'other')}\n"
    )
    options = ["--format", "none", "int8", "--adapters", str(file), "--only-peers", "experts"]
    plain, quantised = bench(SMALL, "--tokens", "3", *options)
    assert list(plain["peer_microseconds"]) == ["experts"] and not plain["peer_errors"]
    assert not quantised["peer_microseconds"]


def test_the_paddle_loop_is_checked_and_takes_only_float32(bench):
    (result,) = bench(SMALL, "--tokens", "19")
    assert list(result["peer_microseconds"]) == ["loop"] and result["peer_errors"]["loop"] < 1e-5
    (result,) = bench(SMALL, "--tokens", "19", "--dtype", "bfloat16")
    assert result["peers_not_timed"] == {"loop": "it takes only float32"}


@pytest.mark.parametrize("peer", BUILT_IN, ids=lambda peer: peer.adapter)
def test_each_adapter_takes_its_workloads_operands(peer):
    """Importing an adapter needs its peer's package, so this reads its source."""
    module, _, name = peer.adapter.partition(":")
    tree = ast.parse((ROOT / "benchmarks" / f"{module.replace('.', '/')}.py").read_bytes())
    (function,) = (node for node in tree.body if getattr(node, "name", None) == name)
    for op in peer.ops:
        workload = _WORKLOADS[op](parse_shape(SMALL), Source("bfloat16"), 0)
        if hasattr(workload, "use_format"):
            workload.use_format(peer.formats[0])
        assert workload.trial(19).operands().keys() == {each.arg for each in function.args.args}


@pytest.mark.parametrize(("op", "name"), [("experts", "torch"), ("router", "cublas")])
def test_torchs_peers_give_our_result_on_the_cpu(bench, tmp_path, monkeypatch, op, name):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    (peer,) = (each for each in BUILT_IN if each.name == name and op in each.ops)
    options = ["--op", op, "--dtype", "bfloat16", "--tokens", "19", *listing(tmp_path, peer)]
    (result,) = bench(SMALL, *options)
    assert list(result["peer_errors"]) == [name], result["peers_not_timed"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "package", "format"),
    [
        ("vllm", "vllm", "none"),
        ("vllm", "vllm", "fp8"),
        ("flashinfer", "flashinfer", "none"),
        ("deepgemm", "vllm", "fp8"),
        ("marlin", "vllm", "int4"),
    ],
)
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_an_installed_peer_gives_our_result(device, bench, name, package, format):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    (result,) = bench("512,256,16,4", "--tokens", "19", "--format", format, "--only-peers", name)
    if "for Hopper" in result["peers_not_timed"].get(name, ""):
        pytest.skip("needs Hopper")
    assert list(result["peer_errors"]) == [name], result["peers_not_timed"]
