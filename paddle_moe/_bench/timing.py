"""Microseconds of one call: from CUDA-graph replays on a GPU, by the clock on the CPU."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import paddle

from .. import _gpu
from . import driver
from .cases import Calls

Label = TypeVar("Label", bound=Hashable)

_WARM_UPS = 2
_REPLAYS = 15
_CPU_SECONDS = 1.0
# A driver queues about a thousand launches, and makes the host wait after that.
_QUEUED_CALLS = 32
_HOST_BATCHES = 31
# A GPU that has just been busy runs at lower clocks, which would favour whoever is timed first.
_REST_SECONDS = 0.1
# To choose between configurations, each runs for about this long, and at least this often.
_TRIAL_MICROSECONDS = 10_000
_LEAST_TURNS = 3


class Stopwatch(NamedTuple):
    """The same method for our calls and a peer's, which on a GPU are torch's."""

    on_gpu: bool
    sustained: float | None = None  # seconds of continuous load

    def ours(self, calls: Calls) -> float:
        return (time_paddle_gpu if self.on_gpu else time_cpu)(calls, self.sustained)

    def peer(self, calls: Calls) -> float:
        return (time_torch_gpu if self.on_gpu else time_cpu)(calls, self.sustained)

    def quickest(self, configurations: Mapping[Label, Calls]) -> Label:
        if len(configurations) == 1:
            return next(iter(configurations))
        if self.on_gpu:
            return quickest_on_gpu(configurations)
        return min(configurations, key=lambda label: time_cpu(configurations[label], None))


def _call_all(calls: Calls) -> None:
    for call in calls:
        call()


def _queue(replay: Callable[[], None], stream: int, count: int = 1) -> Callable[[], float]:
    """Does not wait for the GPU. The function that it returns does, and gives the mean time."""
    start, end = driver.Event(), driver.Event()
    start.record(stream)
    for _ in range(count):
        replay()
    end.record(stream)
    return lambda: end.microseconds_since(start) / count


def _replay_time(replay: Callable[[], None], stream: int, sustained: float | None) -> float:
    time.sleep(_REST_SECONDS)
    spans = [_queue(replay, stream) for _ in range(_WARM_UPS + _REPLAYS)]
    burst = statistics.median(span() for span in spans[_WARM_UPS:])
    if sustained is None:
        return burst
    # The first half lets the card's clocks settle, and the second follows it without a gap.
    half = math.ceil(1e6 * sustained / 2 / burst)
    _, second = (_queue(replay, stream, half) for _ in range(2))
    return second()


def time_paddle_gpu(calls: Calls, sustained: float | None) -> float:
    from paddle.device.cuda.graphs import CUDAGraph

    _call_all(calls)
    paddle.device.synchronize()
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        try:
            _call_all(calls)
        finally:  # An unfinished capture would make every later case fail.
            graph.capture_end()
        return _replay_time(graph.replay, driver.paddle_stream(), sustained) / len(calls)
    finally:
        graph.reset()


def _torch_graph(calls: Calls, pool: Any = None) -> Any:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph, pool=pool):
        _call_all(calls)
    return graph


def time_torch_gpu(calls: Calls, sustained: float | None) -> float:
    import torch

    with torch.no_grad():
        _call_all(calls)
    graph, stream = _torch_graph(calls), torch.cuda.current_stream().cuda_stream
    return _replay_time(graph.replay, stream, sustained) / len(calls)


def quickest_on_gpu(configurations: Mapping[Label, Calls]) -> Label:
    """Of torch's calls. They take turns, so that a falling clock rate favours none of them."""
    import torch

    with torch.no_grad():
        _call_all([calls[0] for calls in configurations.values()])  # They may have to compile.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream().cuda_stream
    graphs = {label: _torch_graph(calls, pool) for label, calls in configurations.items()}
    return _take_turns({label: partial(_queue, g.replay, stream) for label, g in graphs.items()})


def _take_turns(starters: Mapping[Label, Callable[[], Callable[[], float]]]) -> Label:
    best = dict.fromkeys(starters, math.inf)
    for turn in range(1, _REPLAYS + 1):
        for label, span in [(label, start()) for label, start in starters.items()]:
            best[label] = min(best[label], span())
        if turn >= _LEAST_TURNS and turn * min(best.values()) >= _TRIAL_MICROSECONDS:
            break
    return min(best, key=best.__getitem__)


@paddle.no_grad()
def time_host(calls: Calls) -> float:
    """The wall-clock time of an eager call that does not wait for the GPU."""
    batch = [calls[i % len(calls)] for i in range(_QUEUED_CALLS)]
    times: list[float] = []
    deadline = time.perf_counter() + _CPU_SECONDS
    while len(times) < 3 or (len(times) < _HOST_BATCHES and time.perf_counter() < deadline):
        start = time.perf_counter()
        _call_all(batch)
        times.append(time.perf_counter() - start)
        if _gpu.is_default_device():
            paddle.device.synchronize()
    return 1e6 * statistics.median(times) / len(batch)


def time_cpu(calls: Calls, sustained: float | None) -> float:
    _call_all(calls)
    if sustained is not None:
        _, second = (_repeat(calls, sustained / 2) for _ in range(2))
        return 1e6 * second / len(calls)
    times: list[float] = []
    while len(times) < 3 or (len(times) < _REPLAYS and sum(times) < _CPU_SECONDS):
        start = time.perf_counter()
        _call_all(calls)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / len(calls)


def _repeat(calls: Calls, seconds: float) -> float:
    """The mean seconds of a round of the calls."""
    start, elapsed, rounds = time.perf_counter(), 0.0, 0
    while elapsed < seconds or not rounds:
        _call_all(calls)
        elapsed, rounds = time.perf_counter() - start, rounds + 1
    return elapsed / rounds
