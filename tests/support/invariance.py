"""Checks that a token's bits depend neither on its batch nor on training or inference."""

import numpy as np
import paddle
import pytest

from paddle_moe._dtypes import to_numpy, to_tensor


def assert_same_rows(what, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    differ = (actual.view(np.uint8) != expected.view(np.uint8)).any(axis=1)
    if differ.any():
        gap = np.abs(actual[differ].astype(np.float64) - expected[differ].astype(np.float64)).max()
        rows = np.flatnonzero(differ)
        pytest.fail(f"{what}: {len(rows)} rows differ, by up to {gap:.3g}: {rows[:8]}", False)


def assert_invariant(random, label, function, arrays, sizes):
    """Compares batches of random tokens from `arrays` with one inference pass over them all.

    function(training, **tensors) gives tensors by name. Returns that pass's, as arrays.
    """

    def run(training, tokens):
        tensors = {name: to_tensor(array[tokens]) for name, array in arrays.items()}
        tensors["x"].stop_gradient = not training
        with paddle.set_grad_enabled(training):
            outputs = function(training, **tensors)
        assert next(iter(outputs.values())).stop_gradient != training
        return {name: to_numpy(each) for name, each in outputs.items()}

    count = len(arrays["x"])
    whole = run(False, np.arange(count))
    for size in [1, 1, 1, *sizes]:
        for training in (False, True):
            tokens = random.permutation(count)[:size]
            mode = "training" if training else "inference"
            for name, found in reversed(run(training, tokens).items()):
                what = f"{label}, {name} of {size} tokens in {mode} against {count} in inference"
                assert_same_rows(what, found, whole[name][tokens])
    return whole
