"""Checks each case against the reference, times it, and reports."""

from __future__ import annotations

import argparse
import contextlib
import gc
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import paddle
from tqdm import tqdm

from .. import __version__, _gpu, load_ops
from .._dtypes import FLOATS
from .._formats import FORMATS
from ..ops._arguments import positive_int
from . import exchange, memory, peers, row_ops, timing
from .cases import Trial
from .data import Source
from .formats import FLAGS, relative_gemm_rate, row_rounding
from .gemms import ExpertChoiceWorkload, MaskedGemmWorkload, RouterWorkload
from .models import MODELS, find_model, note_on_unapplied
from .race import Race, Standings
from .report import CEILINGS, Ceilings, Result, line, reason, table
from .token_choice import ExpertsWorkload, LayerWorkload, RouteExpertsWorkload
from .training import TrainWorkload


class Workload(Protocol):
    def trial(self, tokens: int) -> Trial: ...


_WORKLOADS: dict[str, Callable[..., Workload]] = {
    "experts": ExpertsWorkload,
    "route-experts": RouteExpertsWorkload,
    "layer": LayerWorkload,
    "train": TrainWorkload,
    "router": RouterWorkload,
    "expert-choice": ExpertChoiceWorkload,
    "masked-gemm": MaskedGemmWorkload,
    **{op: partial(row_ops.RowWorkload, op) for op in row_ops.OPS},
    **{op: partial(exchange.ExchangeWorkload, op) for op in exchange.OPS},
}
_WITH_OUTSIDE_PEERS = ("experts", "route-experts")
_WITH_LAYER = ("layer", "train")
_WITH_EXPERTS = (*_WITH_OUTSIDE_PEERS, *_WITH_LAYER)
_WITH_ROUTER = (*_WITH_LAYER, "router")
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
_GRADIENT_TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}
# The reference rounds rows to 8 bits as the op does, but a few elements land on the next number,
# which is up to an eighth away.
_QUANTIZED_ROWS_TOLERANCE = 4e-2
_MOST_SECONDS = 3600
# To add a gradient to a float32 sum, it is read, and the sum is read and written.
_SUM_BYTES = 8

_Case = tuple[str, str, str | None, int]  # the op, the model, the format and the tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"H,I,E,K, a checkpoint's folder or config.json, or one of: {', '.join(MODELS)}",
    )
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
    add("--dtype", choices=FLOATS, help="default: bfloat16; on a CPU float32, if --format allows")
    add("--router-dtype", choices=FLOATS, help="of the router's weight: float32, or --dtype's")
    add("--shared-expert", type=int, metavar="WIDTH", help="give layer and train a shared expert")
    add(
        "--format",
        nargs="+",
        choices=FLAGS,
        default=["none"],
        help="how the weights of experts, layer and train are quantised (default: none)",
    )
    beside = parser.add_argument_group("options that are timed beside the same case without them")
    beside.add_argument(
        "--lora", type=int, metavar="RANK", help="give layer and train adapters on frozen matrices"
    )
    beside.add_argument(
        "--main-grad", action="store_true", help="train adds each gradient to a float32 main_grad"
    )
    beside.add_argument(
        "--batch-invariant", action="store_true", help="for experts, layer and train"
    )
    add("--host-time", action="store_true", help="also time the host's part of an eager layer call")
    add("--skew", type=float, default=0.0, help="0.4 loads experts as unevenly as a trained router")
    add(
        "--sustained",
        type=float,
        metavar="SECONDS",
        help="run ours and each peer for this long without a rest, and time the second half",
    )
    add("--device", choices=["cpu", "gpu"], help="default: Paddle's")
    add("--no-peers", action="store_true", help="leave out the built-in peers")
    add(
        "--only-peers",
        nargs="+",
        metavar="NAME",
        help="run only these built-in peers, such as vllm, flashinfer, deepgemm, marlin or torch",
    )
    add(
        "--adapters",
        type=Path,
        metavar="FILE",
        help="the built-in peers, which a wheel lacks (default: a checkout's benchmarks/peers.py)",
    )
    add(
        "--peer",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="also time this beside experts: FUNCTION(x, routings, w_in, w_out, format) yields, for"
        " each of its configurations, a list with a call for each routing. A routing is"
        " (weights, expert ids), or (logits, K) for route-experts",
    )
    add("--ceilings", nargs=2, type=float, metavar=("TFLOPS", "TBPS"), help="for another card")
    add("--json", type=Path, metavar="FILE", help="also write the results to this new file")


def run(arguments: argparse.Namespace) -> None:
    bench = _Bench(arguments)
    if arguments.json:
        arguments.json.touch(exist_ok=False)  # before the wait, and never over earlier results
    results: list[Result] = []
    try:
        load_ops()
        for result in bench.results():  # Each is written at once, in case of a crash.
            results.append(result)
            _say(line(result))
            if arguments.json:
                record = {**bench.describe(), "results": [asdict(each) for each in results]}
                arguments.json.write_text(json.dumps(record, indent=1, default=repr) + "\n")
    finally:
        if results:
            print(f"{bench.title()}\n{table(results)}")
        elif arguments.json:
            arguments.json.unlink()
    if bench.failures:
        raise RuntimeError(f"could not measure {'; '.join(bench.failures)}")


def _say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def _default_dtype(on_gpu: bool, flags: list[str]) -> str:
    formats = [FORMATS[name] for flag in flags if (name := FLAGS[flag])]
    return "bfloat16" if on_gpu or any(each.is_for_bfloat16 for each in formats) else "float32"


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.device == "gpu" and not _gpu.count():
        raise ValueError("--device gpu: Paddle sees no GPU here; see `paddle-moe info`")
    if not math.isfinite(arguments.skew):
        raise ValueError(f"--skew must be finite, got {arguments.skew}")
    if arguments.ceilings and not all(rate > 0 for rate in arguments.ceilings):
        raise ValueError(f"--ceilings must be positive, got {arguments.ceilings}")
    if arguments.sustained is not None and not 0 < arguments.sustained <= _MOST_SECONDS:
        raise ValueError(
            f"--sustained must be above 0 and at most {_MOST_SECONDS}, got {arguments.sustained}"
        )
    if arguments.recompute and "train" not in arguments.op:
        raise ValueError("--recompute changes only a training step: add --op train")
    if arguments.host_time and "layer" not in arguments.op:
        raise ValueError("--host-time measures only a layer: add --op layer")
    if arguments.adapters and arguments.no_peers:
        raise ValueError("--no-peers leaves out the peers of --adapters: give only one of them")
    if arguments.only_peers and arguments.no_peers:
        raise ValueError("--no-peers leaves out the peers of --only-peers: give only one of them")
    if arguments.peer and not set(_WITH_OUTSIDE_PEERS) & set(arguments.op):
        raise ValueError("--peer is timed only beside the experts: add --op experts")
    if set(arguments.format) != {"none"}:
        _check_ops(arguments, _WITH_EXPERTS, "--format applies to --op experts, layer and train")
    if arguments.lora is not None:
        positive_int("--lora", arguments.lora)
        _check_ops(arguments, _WITH_LAYER, "--lora applies to --op layer and train")
    if arguments.main_grad:
        _check_ops(arguments, ("train",), "--main-grad applies to --op train")
    if arguments.batch_invariant:
        rule = "--batch-invariant applies to --op experts, layer and train"
        _check_ops(arguments, _WITH_EXPERTS, rule)
    if arguments.router_dtype:
        _check_ops(
            arguments, _WITH_ROUTER, "--router-dtype applies to --op layer, train and router"
        )
    if arguments.shared_expert is not None:
        positive_int("--shared-expert", arguments.shared_expert)
        _check_ops(arguments, _WITH_LAYER, "--shared-expert applies to --op layer and train")


def _check_ops(arguments: argparse.Namespace, allowed: tuple[str, ...], rule: str) -> None:
    for op in arguments.op:
        if op not in allowed:
            raise ValueError(f"{rule}, not to {op}")


def _variants(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """The workloads' options: none, and then those that are to be compared with that."""
    flags = {
        "lora_rank": arguments.lora,
        "fuse_main_grad": arguments.main_grad,
        "batch_invariant": arguments.batch_invariant,
    }
    options = {name: value for name, value in flags.items() if value}
    return [{}, options] if options else [{}]


def _built_in_peers(arguments: argparse.Namespace) -> peers.Adapters | None:
    if arguments.no_peers:
        return None
    if file := arguments.adapters or peers.adapters_in_checkout():
        adapters = peers.Adapters(file, arguments.only_peers)
        adapters.check_choice(arguments.op, [FLAGS[name] for name in arguments.format])
        return adapters
    if arguments.only_peers:
        raise ValueError("--only-peers needs --adapters FILE: a wheel lacks benchmarks/peers.py")
    _say(peers.NOT_INSTALLED)
    return None


class _Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        _check_options(arguments)
        if arguments.device:
            paddle.set_device(arguments.device)
        self.arguments = arguments
        self.on_gpu = _gpu.is_default_device()
        self.device = paddle.device.cuda.get_device_name() if self.on_gpu else "CPU"
        self.dtype = arguments.dtype or _default_dtype(self.on_gpu, arguments.format)
        self.router_dtype = arguments.router_dtype or self.dtype
        if self.router_dtype not in ("float32", self.dtype):
            raise ValueError(
                f"--router-dtype must be float32 or the same as --dtype, which is {self.dtype}, "
                f"got {self.router_dtype}"
            )
        self.models = {
            name: find_model(name, self.dtype, arguments.shared_expert or 0)
            for name in arguments.models or ["granite-1b"]
        }
        tokens = arguments.tokens or ([1, 16, 128, 1024, 8192] if self.on_gpu else [1, 512])
        self.tokens = [positive_int("--tokens", each) for each in tokens]
        known = None if self.dtype == "float32" else CEILINGS.get(self.device)
        given = arguments.ceilings
        self.ceilings = Ceilings(given[0], given[1], given[1]) if given else known
        self.formats = [FLAGS[name] for name in arguments.format]
        self.variants = _variants(arguments)
        self.outside = [peers.import_outside(text) for text in arguments.peer]
        self.adapters = _built_in_peers(arguments)
        self.stopwatch = timing.Stopwatch(self.on_gpu, arguments.sustained)
        self.standings: dict[_Case, Standings] = {}
        self.defaults: dict[_Case, tuple[float, int]] = {}  # the time, and the trained weights
        self.said: set[str] = set()
        self.failures: list[str] = []

    def title(self) -> str:
        parts = [self.device, self.dtype]
        if self.router_dtype != self.dtype:
            parts.append(f"a {self.router_dtype} router")
        if self.arguments.shared_expert:
            parts.append(f"a shared expert of width {self.arguments.shared_expert}")
        if self.arguments.sustained:
            parts.append(f"sustained for {self.arguments.sustained:g} s")
        notes = [note_on_unapplied(*each) for each in self.models.items() if each[1].unapplied]
        return "\n".join([*notes, ", ".join([*parts, f"Paddle {paddle.__version__}"])])

    def describe(self) -> dict[str, object]:
        return {
            "paddle_moe": __version__,
            "paddle": paddle.__version__,
            "device": self.device,
            "dtype": self.dtype,
            "router_dtype": self.router_dtype,
            "shared_expert": self.arguments.shared_expert,
            "skew": self.arguments.skew,
            "recompute": self.arguments.recompute,
            "sustained_seconds": self.arguments.sustained,
            "unapplied_settings": {n: m.unapplied for n, m in self.models.items() if m.unapplied},
            "ceilings": self.ceilings._asdict() if self.ceilings else None,
        }

    def results(self) -> Iterator[Result]:
        groups = list(itertools.product(self.arguments.op, self.models, self.variants))
        total = len(self.formats) * sum(len(self._token_counts(op)) for op, *_ in groups)
        with tqdm(total=total, delay=2, leave=False, disable=None) as progress:
            for op, model, variant in groups:
                progress.set_description(f"{op} {model}", refresh=False)
                with self._surviving(f"{op} on {model}"):
                    for result in self._model_results(op, model, variant):
                        progress.update()
                        yield result
                gc.collect()
                self._free_memory()

    def _model_results(self, op: str, model: str, variant: dict[str, Any]) -> Iterator[Result]:
        router = {"router_dtype": self.arguments.router_dtype}
        layer = {**router, "shared_width": self.arguments.shared_expert or 0}
        options: dict[str, dict[str, Any]] = {
            "router": router,
            "layer": layer,
            "train": {**layer, "recompute": self.arguments.recompute},
            **{name: {"outside": self.outside} for name in _WITH_OUTSIDE_PEERS},
        }
        given = self.models[model].shape, Source(self.dtype), self.arguments.skew
        workload: Any = _WORKLOADS[op](*given, **options.get(op, {}), **variant)
        for format in self.formats:
            name = f"{op} on {model}" + (f" in {format}" if format else "")
            name += f" with {', '.join(variant)}" if variant else ""
            with self._surviving(name):
                if op in _WITH_EXPERTS:
                    workload.use_format(format)
                    self._free_memory()
                for tokens in self._token_counts(op):
                    with self._surviving(f"{name} at {tokens} tokens"):
                        yield self._measure(
                            (op, model, format, tokens), variant, workload.trial(tokens)
                        )

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """A case that fails is reported, and the others still run."""
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            _say(f"{name}: {reason(error)}")

    def _free_memory(self) -> None:
        """Neither Paddle's allocator nor a peer's can use what the other has cached."""
        if self.on_gpu:
            paddle.device.cuda.empty_cache()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()

    def _token_counts(self, op: str) -> list[int]:
        return self.tokens[-1:] if op == "train" and not self.arguments.tokens else self.tokens

    def _measure(self, case: _Case, variant: dict[str, Any], trial: Trial) -> Result:
        op, model, format, tokens = case
        if not trial.error <= self._tolerance(op, format):
            raise RuntimeError(f"the result is off the reference by {trial.error:.1e}")
        elapsed = self.stopwatch.ours(trial.calls)
        tflops, tb_per_s = trial.flops / elapsed / 1e6, trial.bytes / elapsed / 1e6
        share = None
        if most := self.ceilings:
            bandwidth = most.copy_tb_per_s if trial.copies else most.tb_per_s
            # A backward pass, and a GEMM with adapters, multiply dequantised weights.
            rate = 1 if op == "train" or "lora_rank" in variant else relative_gemm_rate(format)
            share = max(tflops / most.tflops / rate, tb_per_s / bandwidth)
        shape, rates = self.models[model].shape._asdict(), (tflops, tb_per_s, share)
        result = Result(op, model, shape, tokens, elapsed, *rates, trial.error, {}, format=format)
        if trial.memory:
            result.kept_bytes, result.peak_bytes = trial.memory
        elif len(self.variants) > 1:
            result.peak_bytes = memory.peak_bytes(trial.calls[0])
        if op == "layer" and self.arguments.host_time:
            result.host_microseconds = timing.time_host(trial.calls)
        if variant:
            result.options = variant
            self._compare_with_default(case, result)
        else:
            self.defaults[case] = elapsed, trial.trained_weights
            self._compare_with_peers(case, trial, result)
        return result

    def _compare_with_default(self, case: _Case, result: Result) -> None:
        if case not in self.defaults:  # It failed, and that has been reported.
            return
        result.default_microseconds, weights = self.defaults[case]
        if self.arguments.main_grad and self.ceilings:
            moved = weights * (np.dtype(FLOATS[self.dtype]).itemsize + _SUM_BYTES)
            result.add_microseconds = moved / self.ceilings.copy_tb_per_s / 1e6

    def _compare_with_peers(self, case: _Case, trial: Trial, result: Result) -> None:
        op, model, format, tokens = case
        # A peer's step trains the matrices, which ours does not if they are quantised.
        if op == "train" and format:
            return
        case = op, model, peers.peers_format(format), tokens
        if case not in self.standings:
            self.standings[case] = self._race(op, peers.peers_format(format), trial)
        standings = self.standings[case]
        result.peer_microseconds, result.peer_errors = standings.microseconds, standings.errors
        result.peer_configurations = standings.configurations
        result.peers_not_timed = standings.not_timed

    def _tolerance(self, op: str, format: str | None) -> float:
        if row_rounding(format) and op != "train":
            return _QUANTIZED_ROWS_TOLERANCE
        dtype = self.router_dtype if op == "router" else self.dtype
        return (_GRADIENT_TOLERANCES if op == "train" else _TOLERANCES)[dtype]

    def _race(self, op: str, format: str | None, trial: Trial) -> Standings:
        race = Race(self.stopwatch, self._tolerance(op, format), self._say_once)
        for entrant in self.adapters.entrants(op, format, trial) if self.adapters else []:
            race.enter(*entrant)
            self._free_memory()  # Each peer has a copy of the weights in its own layout.
        for name, configurations in trial.outside_peers.items():
            race.enter_outside(name, configurations)
            self._free_memory()
        return race.standings

    def _say_once(self, message: str) -> None:
        """A peer that is not installed would otherwise be reported for every case."""
        if message not in self.said:
            self.said.add(message)
            _say(message)
