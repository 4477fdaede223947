import json
import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def main():
    pytest.importorskip("matplotlib")
    return runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "chart.py")["main"]


def results(path, *cases, encoding="utf-8"):
    common = {"tokens": 8192, "format": None, "share_of_limit": 0.5}
    names = "op", "model", "microseconds", "peer_microseconds"
    rows = [common | dict(zip(names, case, strict=True)) for case in cases]
    record = json.dumps({"device": "Card", "skew": 0, "results": rows}, indent=1)
    path.write_text(record, encoding=encoding, newline="\r\n")
    return str(path)


def test_the_best_peer_is_the_one_that_leaves_least_speedup(main, tmp_path, capsys):
    first = results(
        tmp_path / "first.json",
        ("experts", "small", 100, {"peers:quick": 150, "slow": 300}),
        ("experts", "large", 200, {"peers:quick": 160}),
    )
    whole = ("layer", "small", 128, {"whole": 160})
    second = results(tmp_path / "second.json", whole, encoding="utf-8-sig")
    main([first, second, "--output", str(tmp_path / "chart.svg")])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| small | 128 (50%) / 160 whole: 1.25× |",
        "| large | 200 (50%) / 160 quick: 0.80× |",
        "| Mean | 1.00× |",
    ]
    assert "0.80 quick" in (tmp_path / "chart.svg").read_text()


def test_bad_input_is_refused_and_nothing_overwritten(main, tmp_path):
    output, other = tmp_path / "chart.svg", tmp_path / "other.json"
    other.write_text("[]")
    alone = results(tmp_path / "alone.json", ("experts", "small", 100, {}))
    for file, message in ((str(other), "was not written by"), (alone, "beside a peer")):
        with pytest.raises(SystemExit, match=message):
            main([file, "--output", str(output)])
        assert not output.exists()
    with pytest.raises(SystemExit, match="exists"):
        main([alone, "--output", str(other)])
    assert other.read_text() == "[]"


def run(path, *cases, **settings):
    names = "model", "format", "tokens", "microseconds", "peer_microseconds"
    common = {"op": "experts", "share_of_limit": None}
    rows = [common | dict(zip(names, case, strict=True)) for case in cases]
    path.write_text(json.dumps({"device": "Card", "skew": 0, "results": rows} | settings))
    return str(path)


def test_the_summary_has_each_formats_means_and_every_loss(main, tmp_path, capsys):
    uniform = run(
        tmp_path / "uniform.json",
        ("small", None, 1, 10, {"quick": 20, "slow": 50}),
        ("large", None, 1, 100, {"quick": 90, "slow": 50}),
        ("small", "fp8", 1, 10, {"narrow": 16}),
        ("large", "fp8", 1, 10, {"narrow": 40}),
        ("small", "fp8", 8192, 1000, {"narrow": 999}),
        ("large", "int8", 1, 10, {}),
    )
    skewed = run(tmp_path / "skewed.json", ("small", None, 1, 10, {"quick": 30}), skew=0.4)
    main([uniform, skewed, "--summary"])
    assert [
        line for line in capsys.readouterr().out.splitlines() if line and "---" not in line
    ] == [
        "| Card | T = 1 | T = 8192 | Best peers |",
        "| Forward, bfloat16, uniform | 1.00× |  | quick, slow |",
        "| Forward, bfloat16, skew 0.4 | 3.00× (1 of 2 models) |  | quick |",
        "| Forward, fp8, uniform | 2.53× | 1.00× (1 of 2 models) | narrow |",
        "A peer wins 2 of the 6 cases:",
        "| Case | Model | T | Ours, µs | The peer's, µs | Speed-up |",
        "| Forward, bfloat16, uniform | large | 1 | 100.0 | 50.0 slow | 0.500× |",
        "| Forward, fp8, uniform | small | 8192 | 1000.0 | 999.0 narrow | 0.999× |",
    ]


def test_the_summary_keeps_sustained_load_and_other_dtypes_apart(main, tmp_path, capsys):
    files = [
        run(tmp_path / f"{time}.json", ("small", "int4", 1, 10, {"peer": time}), **settings)
        for time, settings in [(20, {}), (30, {"dtype": "float16"}), (40, {"sustained_seconds": 5})]
    ]
    main([*files, "--summary"])
    burst, sustained = capsys.readouterr().out.split("| Card, sustained |")
    assert "int4, uniform | 2.00×" in burst and "int4 in float16, uniform | 3.00×" in burst
    assert "int4, uniform | 4.00×" in sustained and "wins none of the 1 cases" in sustained
