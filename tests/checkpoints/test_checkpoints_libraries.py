"""Quantised checkpoints that compressed-tensors and transformers write, or decode."""

import json

import numpy as np
import pytest
from support import call
from support.checkpoints import deepseek_config, deepseek_state, deepseek_tensors

from paddle_moe import MoELayer
from paddle_moe.checkpoints import save_layers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")

from compressed_tensors import quantization  # noqa: E402
from compressed_tensors.compressors import BaseCompressor  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.integrations.finegrained_fp8 import Fp8Dequantize  # noqa: E402

HIDDEN, INNER = 256, 128
FP8 = {"num_bits": 8, "type": "float"}
DYNAMIC = FP8 | {"dynamic": True, "strategy": "token"}
SCHEMES = {
    **{
        f"int4_g{size}{'_zp' * (not symmetric)}".removesuffix("_g128"): {
            "weights": {"num_bits": 4, "group_size": size, "symmetric": symmetric}
        }
        for size in (32, 64, 128)
        for symmetric in (True, False)
    },
    "fp8_per_output": {"weights": FP8 | {"strategy": "channel"}, "input_activations": DYNAMIC},
    "fp8": {
        "weights": FP8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": DYNAMIC | {"strategy": "group", "group_size": 128},
    },
}


def plain(dtype):
    tensors = deepseek_tensors(hidden=HIDDEN, inner=INNER)
    return {
        n: torch.from_numpy(a).to(getattr(torch, dtype))
        for n, a in tensors.items()
        if ".1.mlp" in n
    }


def write(folder, tensors, settings, **changes):
    folder.mkdir(exist_ok=True)
    config = deepseek_config(
        hidden_size=HIDDEN, moe_intermediate_size=INNER, quantization_config=settings, **changes
    )
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def compressed(format, dtype):
    """The tensors and `quantization_config`, and the function that decodes such tensors."""
    scheme = quantization.QuantizationScheme(targets=["Linear"], **SCHEMES[format])
    packing = "float-quantized" if format.startswith("fp8") else "pack-quantized"
    compressor, weights = BaseCompressor.get_value_from_registry(packing), scheme.weights
    tensors, modules = plain(dtype), []
    for name in [name for name in tensors if "_proj" in name]:
        w = tensors.pop(name)
        rows, columns = weights.block_structure or (1, weights.group_size or w.shape[1])
        groups = w.view(-1, rows, w.shape[1] // columns, columns)
        scale, zero = quantization.utils.calculate_qparams(
            groups.amin((1, 3)), groups.amax((1, 3)), weights
        )
        state = compressor.compress(
            {"weight": w, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        modules.append(name.removesuffix("weight"))
        tensors |= {modules[-1] + key: each for key, each in state.items()}
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=packing,
        ignore=["lm_head"],
        quantization_status="compressed",
    )

    def decode(tensors):
        decoded = dict(tensors)
        for module in modules:
            state = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
            decoded[module + "weight"] = compressor.decompress(state, scheme)["weight"]
        return decoded

    return tensors, json.loads(config.model_dump_json()), decode


def assert_same_weights(layer, decoded, dtype):
    expected = deepseek_state({name: each.float().numpy() for name, each in decoded.items()}, 1)
    for sublayer in ("experts", "shared_expert"):
        for matrix in ("w_in", "w_out"):
            ours = call(getattr(getattr(layer, sublayer), matrix).dequantize, dtype)
            np.testing.assert_array_equal(ours.astype(np.float32), expected[f"{sublayer}.{matrix}"])


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *((each, "bfloat16") for each in SCHEMES),
        ("int4_g32_zp", "float32"),
        ("int4_g64", "float16"),
    ],
)
def test_compressed_tensors_decodes_the_same_weights_and_what_we_save(format, dtype, tmp_path):
    tensors, settings, decode = compressed(format, dtype)
    source = write(tmp_path / "source", tensors, settings)
    layer = MoELayer.from_pretrained(source, 1)
    assert layer.experts.w_in.format == format
    assert_same_weights(layer, decode(tensors), dtype)
    same = save_layers({1: layer}, source, tmp_path / "same")
    assert (same / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()

    if "_g" in format:  # Only these make scales that the checkpoint's dtype holds exactly.
        ours = MoELayer.from_pretrained(write(tmp_path / "plain", plain(dtype), None), 1).quantize(
            format
        )
        saved = save_layers({1: ours}, source, tmp_path / "ours") / "model.safetensors"
        assert_same_weights(ours, decode(load_file(saved)), dtype)


def test_each_module_takes_the_scheme_that_names_it(tmp_path):
    tensors, settings, decode = compressed("int4_g32", "bfloat16")
    experts = settings["config_groups"]["group_0"] | {"targets": [r"re:.*experts.*_proj$"]}
    others = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float"}}
    settings |= {
        "config_groups": {"others": others, "experts": experts},
        "format": "mixed-precision",
    }
    assert_same_weights(
        MoELayer.from_pretrained(write(tmp_path, tensors, settings), 1), decode(tensors), "bfloat16"
    )


@pytest.mark.parametrize(
    ("format", "path", "value", "message"),
    [
        ("int4", "format", "nvfp4-pack-quantized", 'whose format is "nvfp4-pack-quantized"'),
        ("int4", "transform_config", {"config_groups": {"R1": {}}}, "whose transform_config is"),
        ("int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("int4", "weights.num_bits", 8, "group_0 weights whose num_bits is 8, not 4"),
        ("int4", "weights.actorder", "group", 'whose actorder is "group"'),
        ("int4", "weights.strategy", "channel", 'whose strategy is "channel"'),
        ("int4", "weights.scale_dtype", "torch.uint8", "whose scale_dtype is"),
        ("int4", "scheme.input_activations", DYNAMIC, "whose input_activations is .* not read"),
        ("fp8", "scheme.input_activations", None, "input_activations, which is null"),
        ("fp8", "input_activations.dynamic", False, "whose dynamic is false"),
        ("fp8", "weights.block_structure", [64, 64], r"whose block_structure is \[64, 64\]"),
        ("fp8_per_output", "weights.strategy", "tensor", 'whose strategy is "tensor"'),
    ],
    ids=str,
)
def test_schemes_that_we_do_not_read(format, path, value, message, tmp_path):
    tensors, settings, _ = compressed(format, "bfloat16")
    scheme, (owner, _, key) = settings["config_groups"]["group_0"], path.rpartition(".")
    ({"": settings, "scheme": scheme} | scheme)[owner][key] = value
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write(tmp_path, tensors, settings), 1)


@pytest.mark.parametrize(
    ("scales_name", "scales_dtype", "changes", "formats"),
    [
        ("weight_scale_inv", "float32", {"scale_fmt": "ue8m0"}, ["fp8_ue8m0"] * 2),
        ("weight_scale_inv", "float8_e8m0fnu", {"fmt": "float8_e4m3fn"}, ["fp8"] * 2),
        (
            "scale",
            "float8_e8m0fnu",
            {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
            ["mxfp4", "fp8_ue8m0"],
        ),
    ],
)
def test_transformers_decodes_the_other_spellings_alike(
    scales_name, scales_dtype, changes, formats, tmp_path
):
    torch.manual_seed(0)
    tensors, decoded = plain("bfloat16"), plain("bfloat16")
    for name in [name for name in tensors if "_proj" in name]:
        outputs, inputs = tensors[name].shape
        if formats["shared" in name] == "mxfp4":
            values, grid = (
                torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8),
                (outputs, inputs // 32),
            )
        else:
            values, grid = (
                (100 * tensors[name]).to(torch.float8_e4m3fn),
                (outputs // 128, inputs // 128),
            )
        scales = (2.0 ** torch.randint(-9, -4, grid)).to(getattr(torch, scales_dtype))
        tensors |= {name: values, name.removesuffix("weight") + scales_name: scales}
        decoded[name] = Fp8Dequantize(None)._dequantize_one(values, scales)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]} | changes
    source = write(
        tmp_path / "source", tensors, settings, expert_dtype=settings.pop("expert_dtype", None)
    )
    layer = MoELayer.from_pretrained(source, 1)
    assert [layer.experts.w_in.format, layer.shared_expert.w_in.format] == formats
    assert_same_weights(layer, decoded, "float32")
    assert np.isfinite(call(layer, np.ones((2, HIDDEN), "bfloat16")).astype(np.float32)).all()
    same = save_layers({1: layer}, source, tmp_path / "same")
    assert (same / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()
