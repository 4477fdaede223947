"""Exporting a layer, and running it in a predictor in another process."""

import numpy as np
import paddle

from support import ROOT, run_python


def export(layer, specs, inputs, folder):
    """`inputs` holds arrays by name for each number of tokens."""
    paddle.jit.save(layer, str(folder / "model"), input_spec=specs)
    for tokens, arrays in inputs.items():
        bits = {
            k: v.view(np.uint16) if v.dtype.name == "bfloat16" else v for k, v in arrays.items()
        }
        np.savez(folder / f"inputs{tokens}.npz", **bits)


def predict(folder, *library):
    """Runs the model in each subfolder."""
    result = run_python(ROOT / "tests" / "support" / "predictor.py", folder, *library)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr


def predicted(folder, tokens):
    return tuple(np.load(folder / f"outputs{tokens}.npz").values())
