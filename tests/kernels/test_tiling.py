"""The GPU scheduler's index arithmetic, compiled for the CPU."""

import numpy as np
import pytest
from support import compiled

BY_ROWS, BY_WEIGHTS = 1, 2
SHIM = """
#include "kernels/gemm/tiling.h"
using namespace paddle_moe;
extern "C" int list_tiles(const int* given, int start, int count, int (*out)[4]) {
  const Tiling tiling{given[0], given[1], given[2], Sharing(given[3]), given[4], given[5]};
  for (int i = 0; i < tiling.tiles(count); ++i) {
    const Tile tile = tiling.tile(0, start, count, i);
    out[i][0] = tile.first_row, out[i][1] = tile.rows, out[i][2] = tile.n_tile;
    out[i][3] = tile.shares_weights;
  }
  return tiling.tiles(count) <= tiling.most_tiles(count, 1) ? tiling.tiles(count) : -1;
}
"""


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    list_tiles = compiled(SHIM, tmp_path_factory.mktemp("tiling")).list_tiles

    def first_rows_features(
        max_rows, step, feature_tiles, start, count, sharing=0, short_rows=0, folded=0
    ):
        out = np.empty(((count // max_rows + 1) * feature_tiles, 4), np.int32)
        tiling = np.array([max_rows, step, feature_tiles, sharing, short_rows, folded], np.int32)
        size = list_tiles(tiling.ctypes, start, count, out.ctypes)
        assert size >= 0
        return out[:size, : 3 + bool(sharing)].T

    return first_rows_features


@pytest.mark.parametrize("folded", [0, 16])
@pytest.mark.parametrize("tiling", [(192, 16, 1), (128, 128, 7), (64, 16, 3), (256, 1, 2)], ids=str)
def test_each_row_and_feature_is_in_one_tile(tiles, tiling, folded):
    for count in [*range(1, 800), 3072, 3073, 6500, 100_003]:
        first, rows, feature = tiles(*tiling, 11, count, folded=folded)
        assert rows.min() > 0 and rows.max() <= tiling[0] + folded
        for each in range(tiling[2]):
            edges = 11 + np.cumsum([0, *rows[feature == each]])
            assert first[feature == each].tolist() == edges[:-1].tolist()
            assert edges[-1] == 11 + count


def test_rows_are_shared_out_evenly(tiles):
    assert tiles(192, 16, 1, 0, 272)[1].tolist() == [144, 128]
    assert tiles(192, 16, 1, 0, 0)[1].tolist() == []


def test_a_few_rows_are_folded_into_whole_tiles(tiles):
    expected = {128: [128], 129: [129], 144: [144], 145: [128, 17], 256: [128, 128]}
    expected |= {257: [144, 113], 273: [144, 129], 288: [144, 144], 289: [128, 128, 33]}
    expected |= {416: [144, 144, 128], 417: [128, 128, 128, 33]}
    for count, rows in expected.items():
        assert tiles(128, 128, 1, 0, count, folded=16)[1].tolist() == rows


def test_tiles_that_share_weights_are_adjacent(tiles):
    assert tiles(192, 16, 2, 0, 500)[2].tolist() == [0, 0, 0, 1, 1, 1]


def test_a_few_last_tiles_join_the_band_before(tiles):
    assert tiles(128, 128, 2, 0, 24 * 128)[2].tolist() == [0] * 24 + [1] * 24
    assert tiles(128, 128, 2, 0, 25 * 128)[2].tolist() == [0] * 16 + [1] * 16 + [0] * 9 + [1] * 9


@pytest.mark.parametrize("tiling", [(192, 16, 2, 0, 0), (128, 128, 6, 64, 16)], ids=str)
def test_a_cluster_has_the_same_weights_or_the_same_rows(tiles, tiling):
    *sizes, short_rows, folded = tiling
    for count in [*range(1, 800), 2048, 2049, 3073, 3200, 6500, 100_003]:
        first, rows, feature, shares = found = tiles(
            *sizes, 11, count, BY_WEIGHTS, short_rows, folded
        )
        alone = tiles(*sizes, 11, count, folded=folded)
        assert sorted(found[:3].T.tolist()) == sorted(alone.T.tolist())
        assert (shares[::2] == shares[1::2]).all()
        assert np.where(shares[::2], feature[::2] == feature[1::2], first[::2] == first[1::2]).all()
        assert (rows[shares == 1] > short_rows).all()
        assert (shares == 0).sum() <= 2 * sizes[2]


def test_a_cluster_may_share_only_rows(tiles):
    for count in [1, 192, 193, 500, 3073, 6500]:
        first, _, _, shares = found = tiles(192, 16, 6, 11, count, BY_ROWS)
        assert sorted(found[:3].T.tolist()) == sorted(tiles(192, 16, 6, 11, count).T.tolist())
        assert (first[::2] == first[1::2]).all() and not shares.any()


def test_the_largest_count_does_not_overflow(tiles):
    first, rows, _ = tiles(192, 16, 1, 0, 2**31 - 1)
    assert int(first[-1]) + int(rows[-1]) == rows.sum(dtype=np.int64) == 2**31 - 1
