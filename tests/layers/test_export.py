"""Every layer under to_static, and exported to a predictor, with an unknown number of tokens."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import ROOT, assert_same_bits, call, normal, random_routing, randomize, run_python
from support.backward import EVERYTHING, by_sot
from support.export import export, predict, predicted
from support.quantized import FORMATS, weight_dtype

from paddle_moe import ExpertChoiceLayer, Experts, FusedEcMoe, MoELayer, Router, SharedExpert
from paddle_moe._dtypes import FLOATS
from paddle_moe.build import build_library
from paddle_moe.build._stamp import SOURCES
from paddle_moe.build._toolchain import find_cxx

H, I, E, K = 40, 24, 8, 2  # noqa: E741
TOKENS = (1, 7)


class WithRouting(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.moe = MoELayer(H, I, E, K, capacity_factor=1.0)

    def forward(self, x, mask):
        return self.moe(x, mask, return_routing=True)


class Stack(paddle.nn.Layer):
    """Paddle's own ops between layers in different formats."""

    def __init__(self):
        super().__init__()
        small = [MoELayer(H, I, E, K, weight_dtype(each)).quantize(each) for each in FORMATS]
        self.blocks = paddle.nn.LayerList([MoELayer(H, I, E, K), *small]).to(dtype="float32")

    def forward(self, x):
        for block in self.blocks:
            x = x + block(0.5 * x)
        return x


class OwnRouter(Router):
    pass


def composed():
    layer = MoELayer(H, I, E, K, **EVERYTHING)
    layer.router = OwnRouter(H, E, K)
    return layer


# For each, how to make it and its inputs, whose axis None counts tokens.
X, BATCH = {"x": (None, H)}, {"x": (None, None, H)}
QUANTIZABLE = {
    "layer": (lambda: MoELayer(H, I, E, K, **EVERYTHING), X),
    "composed": (composed, X),
    "float16": (lambda: MoELayer(H, I, E, K, "float16"), X),
    "bfloat16": (lambda: MoELayer(H, I, E, K, "bfloat16", **EVERYTHING), BATCH),
    "experts": (
        lambda: Experts(H, I, E, bias=True),
        {**X, "expert_ids": (None, K), "weights": (None, K)},
    ),
    "shared": (lambda: SharedExpert(H, I, gate=True), X),
}
OTHERS = {
    "routing": (WithRouting, {**BATCH, "mask": (None, None)}),
    "stack": (Stack, X),
    "router": (lambda: Router(H, E, K, bias=True, selection_bias=True), X),
    "expert_choice": (lambda: ExpertChoiceLayer(H, I, E, bias=True), BATCH),
    "fused_ec_moe": (lambda: FusedEcMoe(H, I, E, "gelu"), {**BATCH, "gate": (None, None, E)}),
}
CASES = [*QUANTIZABLE, *OTHERS, "bfloat16-bf12"]
CASES += [f"{name}-{each}" for name in QUANTIZABLE for each in FORMATS if each != "bf12"]
each_case = pytest.mark.parametrize("case", CASES)


def new_case(case):
    """The layer, its input specs, and for each number of tokens its inputs and eager outputs."""
    random, (name, _, format) = np.random.default_rng(0), case.partition("-")
    new, shapes = (QUANTIZABLE | OTHERS)[name]
    layer = new()
    if name != "stack":
        randomize(layer, random)
    layer = layer.quantize(format) if format else layer
    layer.eval()
    dtype = name if name in FLOATS else "float32"
    dtypes = dict.fromkeys(shapes, dtype) | {"mask": "bool", "expert_ids": "int32"}

    def new_input(name, tokens):
        shape = [size or tokens for size in shapes[name]]
        if name == "expert_ids":
            return random_routing(random, tokens, E, K)[0].astype(np.int32)
        return random.random(shape) < 0.8 if name == "mask" else normal(random, dtype, *shape)

    # Below 16 tokens, FusedEcMoe's experts take none.
    lengths = [*TOKENS, 35] if name == "fused_ec_moe" else TOKENS
    inputs = {tokens: {name: new_input(name, tokens) for name in shapes} for tokens in lengths}
    with paddle.no_grad():
        runs = {tokens: (each, call(layer, *each.values())) for tokens, each in inputs.items()}
    return (
        layer,
        [InputSpec(list(shape), dtypes[name], name) for name, shape in shapes.items()],
        runs,
    )


def assert_same_outputs(actual, expected):
    actual, expected = (each if isinstance(each, tuple) else (each,) for each in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours.view(theirs.dtype) if ours.dtype == np.uint16 else ours, theirs)


def assert_runs(function, runs, with_gradients=False):
    def as_tuple(*inputs):
        outputs = function(*inputs)
        return tuple(outputs) if isinstance(outputs, list) else outputs

    with paddle.set_grad_enabled(with_gradients):
        for inputs, expected in runs.values():
            assert_same_outputs(call(as_tuple, *inputs.values()), expected)


@each_case
def test_one_full_graph_serves_any_number_of_tokens(case):
    layer, specs, runs = new_case(case)
    static = paddle.jit.to_static(layer, input_spec=specs, full_graph=True)
    assert_runs(static, runs)
    assert static.forward.get_traced_count() == 1


@pytest.mark.skipif(not hasattr(paddle.jit, "marker"), reason="SOT needs Paddle 3")
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@each_case
def test_sot_makes_one_graph_with_no_break(case, training):
    from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutor
    from paddle.jit.sot.utils.info_collector import BreakGraphReasonInfo

    layer, _, runs = new_case(case)
    if training:
        layer.train()
    static = by_sot(layer)
    ends = mock.patch.object(
        OpcodeExecutor, "compile_return", autospec=True, side_effect=OpcodeExecutor.compile_return
    )
    breaks = mock.patch.object(BreakGraphReasonInfo, "collect_break_graph_reason")
    with ends as ended, breaks as broke:
        assert_runs(static, runs, training)
    assert ended.called
    assert not broke.call_args_list


def export_case(case, folder):
    layer, specs, runs = new_case(case)
    export(layer, specs, {tokens: inputs for tokens, (inputs, _) in runs.items()}, folder / case)
    return runs


def assert_predicted(folder, runs):
    for tokens, (_, expected) in runs.items():
        assert_same_outputs(predicted(folder, tokens), expected)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    runs = {case: export_case(case, folder) for case in CASES}
    predict(folder)
    return folder, runs


@each_case
def test_fault_exported_model_finds_its_ops_in_a_fresh_process(exported, case):
    folder, runs = exported
    assert_predicted(folder / case, runs[case])


@each_case
def test_jit_load(exported, case):
    folder, runs = exported
    assert_runs(paddle.jit.load(str(folder / case / "model")), runs[case])


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="it builds for the CPU's Paddle")
def test_ops_linked_into_a_program_register_themselves(tmp_path):
    """The recipe that docs/export.md gives a C++ predictor: no Python, and no `load_ops()`."""
    build, library = build_library(archs="cpu").parent, tmp_path / "ops.so"
    sources = [each.relative_to(SOURCES) for each in SOURCES.glob("kernels/*/*.cc")]
    command = [*find_cxx().command, "-std=c++17", "-w", "-shared", "-fPIC", "-fopenmp"]
    command += [build / "bindings.cc", *(build / f"objects/{each}.o" for each in sources)]
    command += [f"-I{each}" for each in (build, paddle.sysconfig.get_include())]
    core = Path(paddle.base.libpaddle.__file__)
    command += [f"-L{core.parent}", f"-l:{core.name}", f"-Wl,-rpath,{core.parent}"]
    subprocess.run([*command, "-o", library], check=True)
    assert b"PyCapsule_New" not in library.read_bytes()

    runs = {case: export_case(case, tmp_path / "models") for case in ("layer", "layer-int4")}
    predict(tmp_path / "models", library)
    for case, each in runs.items():
        assert_predicted(tmp_path / "models" / case, each)


@pytest.mark.parametrize("format", ["int8", "bf12"])
def test_the_example_serves_what_it_exported(tmp_path, format):
    script, folder = ROOT / "examples" / "export.py", tmp_path / "model"
    saved = run_python(script, "save", folder, "--format", format)
    assert saved.returncode == 0, saved.stderr
    served = run_python(script, "run", folder)
    assert served.returncode == 0, served.stderr
    sums = [re.findall(r"^\d+ tokens.*", each.stdout, re.MULTILINE) for each in (saved, served)]
    assert len(sums[0]) == 3 and sums[0] == sums[1]

    assert "already exists" in run_python(script, "save", folder).stderr
    assert "holds no exported model" in run_python(script, "run", tmp_path).stderr
