"""Results, as a table and as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Ceilings(NamedTuple):
    tflops: float  # of a large half-precision GEMM, in a burst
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
    kept_bytes: int | None = None  # See cases.Memory for these two.
    peak_bytes: int | None = None
    format: str | None = None  # of the weights, if they are quantised
    host_microseconds: float | None = None
    options: dict[str, Any] = field(default_factory=dict)  # from --lora and the flags like it
    # With options, the time of the same case without them. With `fuse_main_grad`, also that of
    # adding that step's gradients to float32 sums, at the card's rate for a copy.
    default_microseconds: float | None = None
    add_microseconds: float | None = None
    # See race.Standings for these three.
    peer_errors: dict[str, float] = field(default_factory=dict)
    peer_configurations: dict[str, str] = field(default_factory=dict)
    peers_not_timed: dict[str, str] = field(default_factory=dict)


def reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: try a smaller model or fewer tokens"
    return f"{type(error).__name__}: {error}"


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else f"{value:{style}}"


def _megabytes(size: int | None) -> str:
    return _cell(None if size is None else size / 1e6, ".1f")


def _beside(ours: Result, theirs: float | None) -> str:
    return "-" if theirs is None else f"{theirs:.1f} ({theirs / ours.microseconds:.2f}×)"


def _options(result: Result) -> str:
    words = [name if value is True else f"{name}={value}" for name, value in result.options.items()]
    return ",".join(words) or "-"


def _default_and_add(result: Result) -> float | None:
    default, add = result.default_microseconds, result.add_microseconds
    return None if default is None or add is None else default + add


def _columns(results: list[Result]) -> dict[str, list[str]]:
    """A column that is empty for every result is left out."""
    columns = {
        "op": [r.op for r in results],
        "model": [r.model for r in results],
        "format": [r.format or "-" for r in results],
        "options": [_options(r) for r in results],
        "tokens": [str(r.tokens) for r in results],
        "µs": [f"{r.microseconds:.1f}" for r in results],
        "TFLOP/s": [f"{r.tflops:.4g}" for r in results],
        "TB/s": [f"{r.tb_per_s:.3g}" for r in results],
        "of limit": [_cell(r.share_of_limit, ".0%") for r in results],
        "error": [f"{r.error:.1e}" for r in results],
        "host µs": [_cell(r.host_microseconds, ".1f") for r in results],
        "kept MB": [_megabytes(r.kept_bytes) for r in results],
        "peak MB": [_megabytes(r.peak_bytes) for r in results],
        "default µs (÷ ours)": [_beside(r, r.default_microseconds) for r in results],
        "float32 add µs": [_cell(r.add_microseconds, ".1f") for r in results],
        "default + add µs (÷ ours)": [_beside(r, _default_and_add(r)) for r in results],
    }
    cases = [(r.op, r.model, _options(r), r.tokens) for r in results]
    plain = {case: r.microseconds for case, r in zip(cases, results, strict=True) if not r.format}
    columns["unquantised µs (÷ ours)"] = [
        _beside(r, plain.get(case) if r.format else None)
        for case, r in zip(cases, results, strict=True)
    ]
    for name in sorted({name for r in results for name in r.peer_microseconds}):
        columns[f"{name} µs (÷ ours)"] = [
            _beside(r, r.peer_microseconds.get(name)) for r in results
        ]
    return {title: cells for title, cells in columns.items() if set(cells) != {"-"}}


def line(result: Result) -> str:
    return "  ".join(f"{title}={cell}" for title, (cell,) in _columns([result]).items())


def table(results: list[Result]) -> str:
    aligned = []
    for title, cells in _columns(results).items():
        justify = str.ljust if title in ("op", "model", "format", "options") else str.rjust
        width = max(map(len, [title, *cells]))
        aligned.append([justify(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(row) for row in zip(*aligned, strict=True))
