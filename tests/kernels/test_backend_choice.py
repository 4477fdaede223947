"""The choice of back end and of its stages, for cards that this machine does not have."""

import pytest
from support import compiled

SHIM = """
#define PADDLE_MOE_WITH_SM90
#include "kernels/common/backend.h"
#include "kernels/formats/sm80_stages.h"
using namespace paddle_moe;

Gpu card(int capability, int sm80_code, int kilobytes) {
  return {nullptr, capability, 100, 0, capability, false, kilobytes * 1024, sm80_code};
}
extern "C" int pick(int capability, int sm80_code, bool suits) {
  const Gpu gpu = card(capability, sm80_code, 99);
  return check_backend_setting(gpu).ok() ? int(pick_backend(gpu, {suits, suits})) : -1;
}
extern "C" int residency(int card_kilobytes, int most_blocks, int stage_kilobytes) {
  const int limit = usable_shared_bytes(card(90, 80, card_kilobytes));
  const auto found = sm80::Residency::of(most_blocks, limit, stage_kilobytes * 1024, 4);
  return 10 * found.blocks + found.stages;
}
"""
REFUSED, PORTABLE, SM80, SM90 = -1, 1, 3, 4


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return compiled(SHIM, tmp_path_factory.mktemp("backend"))


@pytest.mark.parametrize(
    ("setting", "card", "sm80_code", "expected"),
    [
        ("auto", 75, 0, PORTABLE),
        ("auto", 80, 80, SM80),
        ("auto", 89, 89, SM80),
        ("auto", 90, 80, SM90),
        ("auto", 120, 80, SM80),
        ("auto", 120, 0, PORTABLE),
        ("portable", 80, 80, PORTABLE),
        ("sm80", 90, 80, SM80),
        ("sm86", 90, 80, SM80),
        ("sm80", 90, 0, REFUSED),
        ("sm90", 90, 80, REFUSED),
    ],
)
def test_back_end(shim, monkeypatch, setting, card, sm80_code, expected):
    monkeypatch.setenv("PADDLE_MOE_BACKEND", setting)
    assert shim.pick(card, sm80_code, True) == expected
    assert shim.pick(card, sm80_code, False) == min(expected, PORTABLE)


@pytest.mark.parametrize(
    ("setting", "card_kilobytes", "most_blocks", "stage_kilobytes", "expected"),
    [
        ("auto", 99, 1, 48, (1, 2)),
        ("auto", 163, 1, 48, (1, 3)),
        ("auto", 227, 1, 48, (1, 4)),
        ("sm80", 227, 1, 48, (1, 3)),
        ("sm80", 99, 1, 48, (1, 2)),
        ("sm86", 227, 1, 48, (1, 2)),
        ("auto", 163, 2, 25, (2, 3)),
        ("auto", 99, 2, 21, (2, 2)),
        ("auto", 99, 2, 25, (1, 3)),
    ],
)
def test_blocks_and_stages(
    shim, monkeypatch, setting, card_kilobytes, most_blocks, stage_kilobytes, expected
):
    monkeypatch.setenv("PADDLE_MOE_BACKEND", setting)
    assert divmod(shim.residency(card_kilobytes, most_blocks, stage_kilobytes), 10) == expected
