"""Programs written against a release keep working: the interface may grow, but not change."""

import pytest
from support import STORED, interface

from paddle_moe import ops
from paddle_moe.build import _command

RECORDS = sorted(STORED.glob("*-interface.txt"))


def breaks():
    found = []
    for line in (line for record in RECORDS for line in record.read_text().splitlines()):
        try:
            interface.check(line)
        except (AssertionError, AttributeError, ImportError, KeyError) as error:
            found.append(f"{line.split()[0]}: {error}")
    return found


def test_every_released_interface_still_holds():
    assert RECORDS
    assert not breaks()


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda scores, *, mask=None: 0, "logits is gone"),
        (lambda mask=None, logits=None: 0, "logits has moved"),
        (lambda *, logits, mask=None: 0, "logits is now keyword-only"),
        (lambda logits, *, mask=False: 0, "the default of mask has changed"),
        (lambda logits, *, mask: 0, "the default of mask has changed"),
        (lambda logits, scale, *, mask=None: 0, "scale is new and required"),
        (lambda logits, scale=1, *, mask=None, mean=True, **options: 0, None),
    ],
    ids=["renamed", "reordered", "narrowed", "default", "no default", "required", "grown"],
)
def test_a_changed_function_is_noticed(monkeypatch, changed, problem):
    monkeypatch.setattr(ops, "z_loss", changed)
    assert breaks() == ([f"paddle_moe.ops.z_loss: {problem}"] if problem else [])


def test_a_lost_name_is_noticed(monkeypatch):
    monkeypatch.delattr(ops, "fused_ec_moe")
    monkeypatch.delattr(ops.QuantizedWeight, "dequantize")
    assert [each.partition(":")[0] for each in breaks()] == [
        "paddle_moe.ops.QuantizedWeight.dequantize",
        "paddle_moe.ops.fused_ec_moe",
        "paddle_moe.ops.moe",
    ]


def test_changed_flags_are_noticed(monkeypatch):
    def add_arguments(parser):
        parser.add_argument("--archs", default="90")
        parser.add_argument("--out", required=True)

    monkeypatch.setattr(_command, "add_arguments", add_arguments)
    assert [each.partition(": ")[2] for each in breaks()] == [
        "--out is required",
        "--archs is now {'action': 'Store', 'default': '90'}",
        "--output is gone",
    ]
