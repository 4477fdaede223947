"""Compares the ranks of a tensor group with one process."""

import numpy as np

from support import assert_rows_close, assert_same_bits

_AXES = {"w_in": -1, "b_in": -1, "lora_in_b": -1, "w_out": -2, "lora_out_a": -2}


def whole(name, parts, gated=True):
    """The tensor of which the ranks hold these slices, or else equal copies."""
    axis = _AXES.get(name.rpartition(".")[2])
    if axis is None:
        for part in parts:
            assert_same_bits(part, parts[0])
        return parts[0]
    halves = [np.split(part, 2 if gated and axis == -1 else 1, axis) for part in parts]
    return np.concatenate([each for half in zip(*halves, strict=True) for each in half], axis)


def joined(results, gated=True):
    """Each rank's arrays by name, as one process would hold them."""
    names = [name for name in results[0] if not name.endswith("tensor_slice")]
    return {name: whole(name, [each[name] for each in results], gated) for name in names}


def assert_like_one_process(results, expected, dtype="float32", gated=True):
    actual = joined(results, gated)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_rows_close(actual[name], array, dtype)
