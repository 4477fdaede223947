"""Runs exported models in `paddle.inference`, in a process that has built no layer.

usage: predictor.py FOLDER [LIBRARY]

Each subfolder holds a model, and files inputs*.npz. Their results go to outputs*.npz.
A LIBRARY is only opened, as a C++ program's linker would, in place of `load_ops()`.
"""

import ctypes
import sys
import zlib  # noqa: F401  Loaded after Paddle 2.6.2, it crashes on Python 3.12.
from pathlib import Path

import numpy as np
import paddle
from paddle import inference


def predict(folder, is_linked):
    (program,) = [*folder.glob("model.json"), *folder.glob("model.pdmodel")]
    config = inference.Config(str(program), str(folder / "model.pdiparams"))
    if is_linked and program.suffix == ".json":
        config.enable_new_ir(True)
    predictor = inference.create_predictor(config)
    for path in sorted(folder.glob("inputs*.npz")):
        inputs = np.load(path)
        tensors = [paddle.to_tensor(inputs[name]) for name in predictor.get_input_names()]
        outputs = [each.numpy() for each in predictor.run(tensors)]
        np.savez(path.with_name(path.name.replace("inputs", "outputs")), *outputs)


if __name__ == "__main__":
    paddle.set_device("cpu")
    if is_linked := len(sys.argv) > 2:
        ctypes.CDLL(sys.argv[2])
    else:
        import paddle_moe

        paddle_moe.load_ops()
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        print("running", folder.name, flush=True)
        predict(folder, is_linked)
