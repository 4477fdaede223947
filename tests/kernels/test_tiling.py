"""The GPU scheduler's index arithmetic, compiled for the CPU."""

import numpy as np
import pytest
from support import compiled

SHIM = """
#include "kernels/gemm/tiling.h"
using namespace paddle_moe;
extern "C" int list_tiles(const Tiling* tiling, int start, int count, Tile* out) {
  for (int i = 0; i < tiling->tiles(count); ++i) out[i] = tiling->tile(0, start, count, i);
  return tiling->tiles(count) <= tiling->most_tiles(count, 1) ? tiling->tiles(count) : -1;
}
"""


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    list_tiles = compiled(SHIM, tmp_path_factory.mktemp("tiling")).list_tiles

    def first_rows_features(max_rows, step, feature_tiles, start, count):
        out = np.empty(((count // max_rows + 1) * feature_tiles, 4), np.int32)
        tiling = np.array([max_rows, step, feature_tiles], np.int32)
        size = list_tiles(tiling.ctypes, start, count, out.ctypes)
        assert size >= 0
        return out[:size, 1:].T

    return first_rows_features


@pytest.mark.parametrize("tiling", [(192, 16, 1), (192, 16, 7), (64, 16, 3), (256, 1, 2)], ids=str)
def test_each_row_and_feature_is_in_one_tile(tiles, tiling):
    for count in [*range(1, 800), 3072, 3073, 6500, 100_003]:
        first, rows, feature = tiles(*tiling, 11, count)
        assert rows.min() > 0 and rows.max() <= tiling[0]
        for each in range(tiling[2]):
            edges = 11 + np.cumsum([0, *rows[feature == each]])
            assert first[feature == each].tolist() == edges[:-1].tolist()
            assert edges[-1] == 11 + count


def test_rows_are_shared_out_evenly(tiles):
    assert tiles(192, 16, 1, 0, 272)[1].tolist() == [144, 128]
    assert tiles(192, 16, 1, 0, 0)[1].tolist() == []


def test_tiles_that_share_weights_are_adjacent(tiles):
    assert tiles(192, 16, 2, 0, 500)[2].tolist() == [0, 0, 0, 1, 1, 1]


def test_the_largest_count_does_not_overflow(tiles):
    first, rows, _ = tiles(192, 16, 1, 0, 2**31 - 1)
    assert int(first[-1]) + int(rows[-1]) == rows.sum(dtype=np.int64) == 2**31 - 1
