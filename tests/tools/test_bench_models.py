"""`paddle-moe bench` on a checkpoint's config."""

import json

import pytest
from support.checkpoints import deepseek_config

from paddle_moe import cli
from paddle_moe._bench.models import MODELS, find_model
from paddle_moe.checkpoints._families import _FAMILIES

MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
}


def write(folder, config, encoding="utf-8", newline="\n"):
    file = folder / "config.json"
    file.write_text(json.dumps(config, indent=1), encoding=encoding, newline=newline)
    return file


def bench(tmp_path, *arguments):
    output = tmp_path / "results.json"
    options = ["--tokens", "3", "--no-peers", "--json", str(output)]
    assert cli.main(["bench", *map(str, arguments), *options]) == 0
    return json.loads(output.read_text())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_folder_or_its_config_gives_the_shape(tmp_path, capsys, encoding, newline):
    file = write(tmp_path, MIXTRAL, encoding, newline)
    record = bench(tmp_path, tmp_path, file)
    shape = {"hidden": 64, "inner": 32, "experts": 4, "top_k": 3}
    found = [(r["model"], r["shape"]) for r in record["results"]]
    assert found == [(str(tmp_path), shape), (str(file), shape)]
    assert record["unapplied_settings"] == {} and "not applied" not in capsys.readouterr().out


def test_settings_that_are_not_applied_are_stated(tmp_path, capsys):
    changes = {"torch_dtype": "bfloat16", "quantization_config": {"quant_method": "unheard-of"}}
    write(tmp_path, deepseek_config(hidden_act="gelu") | changes)
    unapplied = bench(tmp_path, tmp_path)["unapplied_settings"][str(tmp_path)]
    assert unapplied.keys() >= {"scale", "num_groups", "shared_intermediate_size", "quantization"}
    printed = capsys.readouterr().out
    for name, value in {"activation": "geglu", "scoring": "sigmoid", "dtype": "bfloat16"}.items():
        assert unapplied[name] == value and f"{name}='{value}'" in printed


def test_an_activations_parameters_reach_the_json(tmp_path):
    write(tmp_path, MIXTRAL | {"model_type": "gpt_oss", "swiglu_limit": 5.5})
    unapplied = bench(tmp_path, tmp_path)["unapplied_settings"][str(tmp_path)]
    assert "5.5" in str(unapplied["activation"]) and unapplied["bias"] is True


def test_a_setting_that_the_options_match_is_not_listed(tmp_path):
    file = str(write(tmp_path, {"model_type": "ernie4_5_moe", "dtype": "float16"}))
    assert find_model(file, "float16", 3072) == (MODELS["ernie-21b"], {"selection_bias": True})
    assert find_model(file, "float16", 8).unapplied["shared_intermediate_size"] == 3072


@pytest.mark.parametrize("family", _FAMILIES)
def test_every_family_is_read(tmp_path, family):
    write(tmp_path, {"model_type": family, "hidden_size": 72, "num_experts_per_tok": 1})
    shape = find_model(str(tmp_path), "bfloat16", 0).shape
    assert (shape.hidden, shape.experts) == (72, _FAMILIES[family].defaults["num_experts"])


def test_a_name_comes_before_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mixtral").mkdir()
    write(tmp_path / "mixtral", MIXTRAL)
    assert find_model("mixtral", "float32", 0).shape == MODELS["mixtral"]
    assert find_model("./mixtral", "float32", 0).shape == (64, 32, 4, 3)


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("other.json", MIXTRAL, "", "has no config.json"),
        ("config.json", MIXTRAL, "absent", "no checkpoint's folder or config.json of that name"),
        ("model.safetensors", MIXTRAL, "model.safetensors", "is not a .json file"),
        ("config.json", [], "", "must hold a JSON object"),
        ("config.json", {"model_type": "llama"}, "", "model_type must be one of"),
        ("config.json", MIXTRAL | {"hidden_size": 0}, "", "hidden_size must be an integer"),
        ("config.json", MIXTRAL | {"num_experts_per_tok": 5}, "", "from 1 to 4, got 5"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, capsys, name, content, given, message):
    (tmp_path / name).write_text(json.dumps(content))
    assert cli.main(["bench", str(tmp_path / given)]) == 1
    assert message in capsys.readouterr().err
