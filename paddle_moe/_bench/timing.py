"""Median microseconds of one call: from CUDA-graph replays on a GPU, by the clock on the CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import paddle

from .. import _gpu
from . import driver
from .cases import Calls

_WARM_UPS = 2
_REPLAYS = 15
_CPU_SECONDS = 1.0
# A driver queues about a thousand launches, and makes the host wait after that.
_QUEUED_CALLS = 32
_HOST_BATCHES = 31
# A GPU that has just been busy runs at lower clocks, which would favour whoever is timed first.
_REST_SECONDS = 0.1


def _call_all(calls: Calls) -> None:
    for call in calls:
        call()


def _replay_time(replay: Callable[[], None], stream: int) -> float:
    spans = [(driver.Event(), driver.Event()) for _ in range(_WARM_UPS + _REPLAYS)]
    time.sleep(_REST_SECONDS)
    for start, end in spans:
        start.record(stream)
        replay()
        end.record(stream)
    return statistics.median(end.microseconds_since(start) for start, end in spans[_WARM_UPS:])


def time_paddle_gpu(calls: Calls) -> float:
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
        return _replay_time(graph.replay, driver.paddle_stream()) / len(calls)
    finally:
        graph.reset()


def time_torch_gpu(calls: Calls) -> float:
    import torch

    with torch.no_grad():
        _call_all(calls)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            _call_all(calls)
    elapsed = _replay_time(graph.replay, torch.cuda.current_stream().cuda_stream)
    del graph
    torch.cuda.empty_cache()
    return elapsed / len(calls)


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


def time_cpu(calls: Calls) -> float:
    _call_all(calls)
    times: list[float] = []
    while len(times) < 3 or (len(times) < _REPLAYS and sum(times) < _CPU_SECONDS):
        start = time.perf_counter()
        _call_all(calls)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / len(calls)
