"""The fine-tuning example, on a tiny Granite."""

import importlib
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import ROOT, normal
from support.checkpoints import write_checkpoint
from tiny_granite import CONFIG, SHAPES
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "abcdefghijk"
HELD_OUT = 9
OPTIONS = ["--steps", "30", "--window", "8", "--held-out", str(HELD_OUT), "--format", "int8"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune")


@pytest.fixture
def source(random, tmp_path):
    tensors = {f"model.{n}.weight": normal(random, "float32", *s) for n, s in SHAPES.items()}
    (tmp_path / "source").mkdir()
    folder = write_checkpoint(tmp_path / "source", CONFIG | {"tie_word_embeddings": True}, tensors)
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def run(example, source, tmp_path, monkeypatch):
    def run(*options, text=WORDS * 6, output="tuned"):
        (tmp_path / "text.txt").write_text(" ".join(text))
        places = [tmp_path / output, "--model", source, "--text", tmp_path / "text.txt"]
        monkeypatch.setattr("sys.argv", ["finetune.py", *map(str, places), *OPTIONS, *options])
        example.main()
        return tmp_path / output

    return run


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def test_it_learns_and_changes_only_the_experts(run, source, capsys):
    tuned = tensors_in(run("--learning-rate", "0.02"))
    printed = capsys.readouterr()
    before, after, saved = map(float, re.findall(r"held-out loss .*: (\S+)", printed.out))
    assert "30/30" in printed.err
    assert after < 0.8 * before
    assert saved == pytest.approx(after, abs=0.05)  # They differ by int8's rounding.
    original = tensors_in(source)
    assert tuned.keys() == original.keys()
    changed = {key for key in original if not np.array_equal(tuned[key], original[key])}
    assert changed == {key for key in original if "put_linear" in key}


def test_transformers_gets_the_printed_loss(run, capsys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = run("--learning-rate", "0.02")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[WORDS.index(word) for word in WORDS[-HELD_OUT:]]])
    printed = float(re.findall(r"checkpoint: (\S+)", capsys.readouterr().out)[0])
    assert model(ids, labels=ids).loss.item() == pytest.approx(printed, abs=2e-4)


def test_the_held_out_text_is_not_trained_on(run):
    first = tensors_in(run("--steps", "8", text=WORDS * 6 + "a" * HELD_OUT, output="first"))
    second = tensors_in(run("--steps", "8", text=WORDS * 6 + "b" * HELD_OUT, output="second"))
    assert all(np.array_equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["--rank", "0"], {}, "--rank must be at least 1"),
        (["--learning-rate", "nan"], {}, "--learning-rate must be positive"),
        ([], {"text": WORDS}, "must hold more tokens than --held-out and --window"),
        ([], {"output": "source"}, "exists: name a new folder"),
        ([], {"output": "text.txt/tuned"}, "cannot make"),
    ],
)
def test_bad_arguments_are_refused_before_training(run, capsys, options, settings, message):
    with pytest.raises(SystemExit):
        run(*options, **settings)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
