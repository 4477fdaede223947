import re

import pytest
from support import ROOT, run_python

pytest.importorskip("matplotlib")

EXAMPLE = ROOT / "examples" / "train.py"


def test_the_model_learns_and_balancing_evens_the_load(tmp_path):
    plot = tmp_path / "train.png"
    plot.write_text("an earlier plot")
    arguments = ["--steps", 80, "--plot", plot, "--overwrite"]
    result = run_python(EXAMPLE, *arguments, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "80/80" in result.stderr
    assert plot.read_bytes().startswith(b"\x89PNG")
    runs = re.findall(r"loss (\S+), busiest expert (\S+)", result.stdout)
    losses, (unbalanced, by_loss, by_bias) = (
        list(map(float, each)) for each in zip(*runs, strict=True)
    )
    assert max(losses) < 2.9  # knowing only each character's frequency gives about 3.2
    assert max(by_loss, by_bias) < 0.7 * unbalanced


def test_an_existing_plot_is_kept(tmp_path):
    plot = tmp_path / "train.png"
    plot.write_text("an earlier plot")
    result = run_python(EXAMPLE, "--plot", plot)
    assert result.returncode == 2
    assert "--overwrite" in result.stderr.splitlines()[-1]
    assert plot.read_text() == "an earlier plot"
