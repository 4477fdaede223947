"""Checks each case against the reference, times it, and reports."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Protocol

import paddle
from tqdm import tqdm

from .. import __version__, _gpu, load_ops
from .._dtypes import FLOATS
from ..ops._options import positive_int
from . import row_ops, timing
from .cases import MODELS, Trial, parse_shape
from .data import Source
from .products import ExpertChoiceWorkload, MaskedGemmWorkload, RouterWorkload
from .report import CEILINGS, Ceilings, Result, table
from .token_choice import ExpertsWorkload, LayerWorkload
from .training import TrainWorkload


class Workload(Protocol):
    def trial(self, tokens: int) -> Trial: ...


_WORKLOADS: dict[str, Callable[..., Workload]] = {
    "experts": ExpertsWorkload,
    "layer": LayerWorkload,
    "train": TrainWorkload,
    "router": RouterWorkload,
    "expert-choice": ExpertChoiceWorkload,
    "masked-gemm": MaskedGemmWorkload,
    **{op: partial(row_ops.RowWorkload, op) for op in row_ops.OPS},
}
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
_GRADIENT_TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"H,I,E,K or one of: {', '.join(MODELS)}")
    add(
        "--op",
        nargs="+",
        choices=_WORKLOADS,
        default=["experts"],
        metavar="OP",
        help=f"{', '.join(_WORKLOADS)} (default: experts)",
    )
    add(
        "--tokens",
        nargs="+",
        type=int,
        metavar="T",
        help="default: 1 to 8192, or to 512 on a CPU; to train, only the most",
    )
    add("--recompute", action="store_true", help="train without keeping the pre-activation")
    add("--dtype", choices=FLOATS, help="default: bfloat16, or float32 on a CPU")
    add("--skew", type=float, default=0.0, help="0.4 loads experts as unevenly as a trained router")
    add("--device", choices=["cpu", "gpu"], help="default: Paddle's")
    add("--no-peers", action="store_true", help="time only paddle_moe")
    add("--ceilings", nargs=2, type=float, metavar=("TFLOPS", "TBPS"), help="for another card")
    add("--json", type=Path, metavar="FILE", help="also write the results to this new file")


def run(arguments: argparse.Namespace) -> None:
    bench = _Bench(arguments)
    if arguments.json:
        arguments.json.touch(exist_ok=False)  # before the wait, and never over earlier results
    results: list[Result] = []
    try:
        load_ops()
        results.extend(bench.results())
    finally:  # What was measured outlives an error or an interrupt.
        if results:
            print(f"{bench.device}, {bench.dtype}, Paddle {paddle.__version__}\n{table(results)}")
        if arguments.json and results:
            record = {**bench.describe(), "results": [asdict(result) for result in results]}
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")
        elif arguments.json:
            arguments.json.unlink()


class _Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        if arguments.device == "gpu" and not _gpu.count():
            raise ValueError("--device gpu: Paddle sees no GPU here; see `paddle-moe info`")
        if not math.isfinite(arguments.skew):
            raise ValueError(f"--skew must be finite, got {arguments.skew}")
        if arguments.ceilings and not all(rate > 0 for rate in arguments.ceilings):
            raise ValueError(f"--ceilings must be positive, got {arguments.ceilings}")
        if arguments.recompute and "train" not in arguments.op:
            raise ValueError("--recompute changes only a training step: add --op train")
        if arguments.device:
            paddle.set_device(arguments.device)
        self.arguments = arguments
        self.on_gpu = _gpu.is_default_device()
        self.device = paddle.device.cuda.get_device_name() if self.on_gpu else "CPU"
        self.dtype = arguments.dtype or ("bfloat16" if self.on_gpu else "float32")
        self.shapes = {name: parse_shape(name) for name in arguments.models or ["granite-1b"]}
        tokens = arguments.tokens or ([1, 16, 128, 1024, 8192] if self.on_gpu else [1, 512])
        self.tokens = [positive_int("--tokens", each) for each in tokens]
        known = None if self.dtype == "float32" else CEILINGS.get(self.device)
        given = arguments.ceilings
        self.ceilings = Ceilings(given[0], given[1], given[1]) if given else known

    def describe(self) -> dict[str, object]:
        return {
            "paddle_moe": __version__,
            "paddle": paddle.__version__,
            "device": self.device,
            "dtype": self.dtype,
            "skew": self.arguments.skew,
            "recompute": self.arguments.recompute,
            "ceilings": self.ceilings._asdict() if self.ceilings else None,
        }

    def results(self) -> Iterator[Result]:
        groups = [(op, model) for op in self.arguments.op for model in self.shapes]
        total = sum(len(self._token_counts(op)) for op, _ in groups)
        with tqdm(total=total, delay=2, leave=False) as progress:
            for op, model in groups:
                progress.set_description(f"{op} {model}", refresh=False)
                options = {"recompute": self.arguments.recompute} if op == "train" else {}
                workload = _WORKLOADS[op](
                    self.shapes[model], Source(self.dtype), self.arguments.skew, **options
                )
                for tokens in self._token_counts(op):
                    yield self._measure(op, model, tokens, workload.trial(tokens))
                    progress.update()
                del workload
                if self.on_gpu:
                    paddle.device.cuda.empty_cache()

    def _token_counts(self, op: str) -> list[int]:
        return self.tokens[-1:] if op == "train" and not self.arguments.tokens else self.tokens

    def _measure(self, op: str, model: str, tokens: int, trial: Trial) -> Result:
        if not trial.error <= (_GRADIENT_TOLERANCES if op == "train" else _TOLERANCES)[self.dtype]:
            raise RuntimeError(
                f"{op} on {model} at {tokens} tokens is off the reference by {trial.error:.1e}"
            )
        elapsed = (timing.time_paddle_gpu if self.on_gpu else timing.time_cpu)(trial.calls)
        tflops, tb_per_s = trial.flops / elapsed / 1e6, trial.bytes / elapsed / 1e6
        share = None
        if most := self.ceilings:
            bandwidth = most.copy_tb_per_s if trial.copies else most.tb_per_s
            share = max(tflops / most.tflops, tb_per_s / bandwidth)
        peers = {} if self.arguments.no_peers else dict(self._time_peers(trial))
        shape = self.shapes[model]._asdict()
        rates, memory = (tflops, tb_per_s, share), trial.memory or ()
        return Result(op, model, shape, tokens, elapsed, *rates, trial.error, peers, *memory)

    def _time_peers(self, trial: Trial) -> Iterator[tuple[str, float]]:
        time_calls = timing.time_torch_gpu if self.on_gpu else timing.time_cpu
        for name, prepare in trial.peers.items():
            try:
                yield name, time_calls(prepare())
            except Exception as error:  # A peer's limits are no reason to lose our figures.
                tqdm.write(f"{name} did not run: {type(error).__name__}: {error}", file=sys.stderr)
