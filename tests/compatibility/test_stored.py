"""State dicts and exported models that releases have saved. Every later one must open them.

`PYTHONPATH=tests python tests/compatibility/test_stored.py` adds an archive for this release and
Paddle. Name cases after it to store only those. Never replace an archive.
"""

import functools
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import paddle_moe  # isort: skip  (before paddle: see its __init__)
import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import STORED, assert_rows_close, assert_same_state, call, load, normal, state_of
from support.export import export, predict, predicted
from support.quantized import weight_dtype

from paddle_moe import Activation, ExpertChoiceLayer, MoELayer
from paddle_moe._dtypes import to_numpy
from paddle_moe._formats import FORMATS

ARCHIVES = sorted(STORED.glob("*.zip"))
TOKENS = (1, 7)
# Past one block of scales in each direction, and past one tile of the kernels' order.
HIDDEN = INNER = 130
CASES = ("unquantized", *FORMATS, "expert_choice", "activation", "lora")


def unquantized_layer(case):
    if case == "expert_choice":
        return ExpertChoiceLayer(HIDDEN, 6, 3, 1.5, bias=True)
    # The exported model holds these two parameters as options of its ops.
    clamped = Activation("clamped_swiglu", alpha=0.75, limit=0.5)
    return MoELayer(
        HIDDEN,
        INNER if case in FORMATS else 6,
        2,
        1,
        weight_dtype(case),
        activation=clamped if case == "activation" else "swiglu",
        bias=True,
        scoring="sigmoid",
        scale=1.5,
        router_bias=True,
        selection_bias=True,
        shared_intermediate_size=6,
        shared_gate=True,
    )


def in_format(layer, case):
    """Every case computes in float32, whatever its weights were quantised from."""
    layer = layer.quantize(case).to(dtype="float32") if case in FORMATS else layer
    if case == "lora":
        layer.add_lora(2, 3)
    layer.eval()
    return layer


def cases_in(archive):
    with zipfile.ZipFile(archive) as file:
        return sorted({name.partition("/")[0] for name in file.namelist()})


def stored_cases(paddle_version):
    archives = (each for each in ARCHIVES if each.stem.endswith(f"-paddle{paddle_version}"))
    return {case for archive in archives for case in cases_in(archive)}


each_stored_case = pytest.mark.parametrize(
    ("archive", "case"),
    [(archive.stem, case) for archive in ARCHIVES for case in cases_in(archive)],
)
# A predictor takes seconds to start, so one runs all the models of an archive.
predict_once = functools.cache(predict)


@pytest.fixture
def unpacked(archive, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / f"stored-{archive}"
    if not folder.exists():
        shutil.unpack_archive(STORED / f"{archive}.zip", folder)
    return folder


@pytest.fixture
def served(unpacked):
    if any(unpacked.glob("*/model.json")) and paddle.__version__.startswith("2."):
        pytest.skip("Paddle 2.6 cannot read Paddle 3's programs")
    predict_once(unpacked)
    return unpacked


def test_the_archives_are_there():
    assert {"0.1.0-paddle2.6", "0.1.0-paddle3.3"} <= {path.stem for path in ARCHIVES}
    assert stored_cases("2.6") == stored_cases("3.3") == set(CASES)


@each_stored_case
def test_a_state_dict_loads_whole_and_gives_its_results(unpacked, case):
    folder = unpacked / case
    state = {k: to_numpy(v) for k, v in paddle.load(str(folder / "state.pdparams")).items()}
    layer = load(in_format(unquantized_layer(case), case), state)
    assert_same_state(state_of(layer), state)
    for tokens in TOKENS:
        x = np.load(folder / f"inputs{tokens}.npz")["x"]
        assert_rows_close(call(layer, x), np.load(folder / f"y{tokens}.npy"))


@each_stored_case
def test_an_exported_model_gives_its_results(served, case):
    for tokens in TOKENS:
        (y,) = predicted(served / case, tokens)
        assert_rows_close(y, np.load(served / case / f"y{tokens}.npy"))


def write_case(case, folder):
    random, layer = np.random.default_rng(0), unquantized_layer(case)
    state = {}
    for name, array in state_of(layer).items():
        # Few distinct values, so that the archive is small, yet scales that differ.
        values = random.choice([-0.1, 0, 0, 0, 0, 0.1], array.shape)
        state[name] = (values * random.choice([1, 2, 3], array.shape[-1])).astype(array.dtype)
    layer = in_format(load(layer, state), case)
    if case == "lora":  # New adapters would add nothing.
        for b in (layer.experts.lora_in_b, layer.experts.lora_out_b):
            b.set_value(normal(random, "float32", *b.shape))
    inputs = {tokens: {"x": normal(random, "float32", 1, tokens, HIDDEN)} for tokens in TOKENS}
    results = {tokens: call(layer, **each) for tokens, each in inputs.items()}
    export(layer, [InputSpec([None, None, HIDDEN], "float32", "x")], inputs, folder)
    paddle.save(layer.state_dict(), str(folder / "state.pdparams"))
    for tokens, y in results.items():
        np.save(folder / f"y{tokens}.npy", y)


if __name__ == "__main__":
    paddle.set_device("cpu")
    version = f"paddle{paddle.version.major}.{paddle.version.minor}"
    stem = STORED / "-".join([paddle_moe.__version__, *sys.argv[1:], version])
    if Path(f"{stem}.zip").exists():
        sys.exit(f"{stem}.zip already exists")
    # Paddle 2.6 would store each op's traceback, with this machine's paths.
    with tempfile.TemporaryDirectory() as temporary, mock.patch("traceback.extract_stack", list):
        for case in sys.argv[1:] or CASES:
            write_case(case, Path(temporary, case))
        print(shutil.make_archive(str(stem), "zip", temporary))
