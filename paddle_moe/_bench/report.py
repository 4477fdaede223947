"""Results, as a table and as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Ceilings(NamedTuple):
    tflops: float  # of a large half-precision product, in a burst
    tb_per_s: float  # streaming weights
    copy_tb_per_s: float  # bytes read plus bytes written


# Attainable rates, not the data sheets'. The benchmark does not measure them.
CEILINGS = {
    "NVIDIA H100 80GB HBM3": Ceilings(799, 3.09, 3.03),
    "NVIDIA H200": Ceilings(799, 4.59, 4.27),
}


@dataclass
class Result:
    op: str
    model: str
    shape: dict[str, int]
    tokens: int
    microseconds: float
    tflops: float
    tb_per_s: float
    share_of_limit: float | None  # the time at the ceilings, over the time measured
    error: float
    peer_microseconds: dict[str, float]
    kept_bytes: int | None = None  # these two of a training step: see cases.Memory
    peak_bytes: int | None = None


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"


def table(results: list[Result]) -> str:
    peers = sorted({name for result in results for name in result.peer_microseconds})
    rows = [["op", "model", "tokens", "µs", "TFLOP/s", "TB/s", "of limit", "error"]]
    trains = any(result.kept_bytes is not None for result in results)
    rows[0] += ["kept MB", "peak MB"] if trains else []
    rows[0] += [f"{name} µs (÷ ours)" for name in peers]
    for r in results:
        share = "-" if r.share_of_limit is None else f"{r.share_of_limit:.0%}"
        rates = [f"{r.tflops:.3g}", f"{r.tb_per_s:.3g}", share, f"{r.error:.1e}"]
        rates += [_megabytes(r.kept_bytes), _megabytes(r.peak_bytes)] if trains else []
        theirs = [r.peer_microseconds.get(name) for name in peers]
        beside = ["-" if t is None else f"{t:.1f} ({t / r.microseconds:.2f}×)" for t in theirs]
        rows.append([r.op, r.model, str(r.tokens), f"{r.microseconds:.1f}", *rates, *beside])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < 2 else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
