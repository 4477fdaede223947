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
