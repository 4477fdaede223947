"""The perplexity example, on a tiny Granite."""

import importlib

import numpy as np
import pytest
from support import ROOT, call, normal
from support.checkpoints import write_checkpoint
from tiny_granite import CONFIG, SHAPES


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("perplexity")


def test_each_token_is_predicted_once_from_its_window(random, tmp_path, example):
    tensors = {f"model.{n}.weight": normal(random, "float32", *s) for n, s in SHAPES.items()}
    model = example.Granite(write_checkpoint(tmp_path, CONFIG, tensors), "float32")
    tokens = random.integers(0, 11, 11).tolist()
    losses, guesses = example.predict(model, tokens, 4)
    assert len(losses) == len(guesses) == 10
    for place, (loss, guess) in enumerate(zip(losses, guesses, strict=True)):
        context = tokens[place // 4 * 4 : place + 1]
        logits = model.logits(model.states(context, 0, {})).numpy()[-1].astype(np.float64)
        expected = np.logaddexp.reduce(logits) - logits[tokens[place + 1]]
        assert loss == pytest.approx(expected, abs=1e-4)
        assert [guess] == list(model.generate(context, 1))


def test_the_weights_that_bf12_changes_are_counted(tmp_path, example):
    tensors = {f"model.{n}.weight": np.ones(s, np.float32) for n, s in SHAPES.items()}
    for name in ("input_linear", "output_linear"):
        tensors[f"model.layers.0.block_sparse_moe.{name}.weight"][1, 2, :3] = 2.0**-30
    (layer,), changed = example.in_bf12(write_checkpoint(tmp_path, CONFIG, tensors), 1, "float32")
    assert changed == 6 / (3 * 8 * 12)
    assert layer.experts.w_in.format == "bf12"
    assert call(layer, np.ones((2, 8), np.float32)).dtype == np.float32
