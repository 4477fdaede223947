"""12,000 replays of CUDA graphs with changing routing, beside a second stream of our own ops.

Every replay's results are compared with the eager ones, bit for bit.
"""

import faulthandler
import gc
import os
from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from support import Graph, assert_same_bits, forget_failed_launches, normal, random_layer
from support.backward import forward_and_backward

from paddle_moe._dtypes import to_numpy, to_tensor

BURST = 5  # replays that run back to back before the host looks
WARM_UP_BURSTS = 4
PATIENCE = 30  # seconds, for a step that takes milliseconds
# For each batch, how much its tokens have in common, which skews the routing, and the share that
# is not padding.
BATCHES = [(0, 1), (0.3, 1), (1, 0.9), (30, 1), (0, 0.5), (0.5, 0.02), (0, 0), (0.1, 1)]


@dataclass
class Scenario:
    replays: int
    tokens: int
    sizes: tuple  # H, I, E and K
    format: str | None = None
    training: bool = False


# With many tokens, each GEMM has several tiles for each of an H100's 132 SMs.
SCENARIOS = {
    "decode_one_token": Scenario(2000, 1, (264, 520, 16, 4)),
    "decode": Scenario(2000, 128, (264, 264, 96, 8)),
    "decode_fp8": Scenario(1500, 33, (264, 264, 48, 8), "fp8"),
    "decode_int4": Scenario(1000, 16, (264, 264, 48, 8), "int4"),
    "decode_mxfp4": Scenario(1000, 16, (264, 264, 48, 8), "mxfp4"),
    "decode_bf12": Scenario(600, 16, (264, 264, 48, 8), "bf12"),
    "prefill": Scenario(1500, 4096, (264, 264, 96, 8)),
    "prefill_fp8": Scenario(800, 4096, (264, 264, 48, 8), "fp8"),
    "prefill_int8": Scenario(400, 4096, (264, 264, 48, 8), "int8"),
    "prefill_bf12": Scenario(400, 4096, (264, 264, 48, 8), "bf12"),
    "training": Scenario(600, 4096, (136, 136, 80, 16), training=True),
    "training_wide": Scenario(200, 1024, (72, 4104, 6, 3), training=True),
}


@pytest.fixture
def watchdog(capfd):
    """Call it at each step. A hung kernel cannot be interrupted, so it ends the process."""
    with capfd.disabled():  # a captured traceback would be lost
        stderr = os.dup(2)
    yield lambda: faulthandler.dump_traceback_later(PATIENCE, exit=True, file=stderr)
    faulthandler.cancel_dump_traceback_later()
    os.close(stderr)


def batches(random, tokens, hidden):
    for common, real in BATCHES:
        x = normal(random, "float32", tokens, hidden) + common * normal(random, "float32", hidden)
        dy = normal(random, "bfloat16", tokens, hidden)
        yield (x / np.hypot(1, common)).astype(dy.dtype), random.random(tokens) < real, dy


def step_of(random, scenario):
    """A function from x, the mask and dy to a list of tensors."""
    options = {"bias": True, "shared_intermediate_size": 72, "shared_gate": True}
    layer, _ = random_layer(random, scenario.sizes, dtype="bfloat16", **options)
    layer = layer.quantize(scenario.format) if scenario.format else layer

    def train(x, mask, dy):
        return list(forward_and_backward(layer, dy, {"x": x, "mask": mask}, {"x": x}).values())

    def infer(x, mask, _):
        with paddle.no_grad():
            return [layer(x, mask)]

    return train if scenario.training else infer


class Neighbour:
    """Keeps a second stream at work on a prefill and a decode, which both want every SM."""

    def __init__(self, random):
        self.step = step_of(random, Scenario(0, 0, (136, 2568, 8, 8)))
        self.inputs = [to_tensor(normal(random, "bfloat16", tokens, 136)) for tokens in (4096, 65)]
        self.expected = [to_numpy(y) for y in self.run()]
        self.stream = paddle.device.Stream()

    def run(self):
        return [self.step(x, None, None)[0] for x in self.inputs]

    def feed(self, runs):
        """A run takes the GPU about as long as a replay takes the host."""
        with paddle.device.stream_guard(self.stream):
            for _ in range(runs):
                self.results = self.run()

    def finish(self):
        self.stream.synchronize()
        for y, expected in zip(self.results, self.expected, strict=True):
            assert_same_bits(to_numpy(y), expected)
        del self.results


def copy_all(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, False)


def memory_in_use():
    gc.collect()
    paddle.device.synchronize()
    cuda = paddle.device.cuda
    used = {"allocated": cuda.memory_allocated(), "reserved": cuda.memory_reserved()}
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the driver counts other processes too
        forget_failed_launches()
        free = paddle.base.core.gpu_memory_available()
        used["driver"] = cuda.get_device_properties().total_memory - free
    return used


def test_there_are_twelve_thousand():
    assert sum(each.replays // BURST * BURST for each in SCENARIOS.values()) == 12_000


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_replays(device, random, scenario, watchdog):
    if device == "portable":
        pytest.skip("the portable kernels have no counters and no waits")
    watchdog()
    step, neighbour = step_of(random, scenario), Neighbour(random)
    arrays = list(batches(random, scenario.tokens, scenario.sizes[0]))
    inputs = [[to_tensor(array) for array in batch] for batch in arrays]
    eager = [[to_numpy(result) for result in step(*batch)] for batch in inputs]
    assert all(np.isfinite(each.astype(np.float32)).all() for results in eager for each in results)
    snapshots = [[to_tensor(result) for result in eager[0]] for _ in range(BURST)]

    def burst(graph, number):
        """Returns whether the second stream was still busy once a replay was under way."""
        watchdog()
        chosen, overlapped = random.permutation(len(inputs))[:BURST], False
        neighbour.feed(2)
        for batch, snapshot in zip(chosen, snapshots, strict=True):
            copy_all(graph.inputs, inputs[batch])
            neighbour.feed(1)
            graph.graph.replay()
            overlapped |= not neighbour.stream.query()
            copy_all(snapshot, graph.output)
        paddle.device.synchronize()
        neighbour.finish()
        for batch, snapshot in zip(chosen, snapshots, strict=True):
            for index, (tensor, expected) in enumerate(zip(snapshot, eager[batch], strict=True)):
                changed = to_numpy(tensor).view(np.uint16) != expected.view(np.uint16)
                assert not changed.any(), (
                    f"burst {number} of batches {chosen}: result {index} of batch {batch} differs "
                    f"in {changed.sum()} places, from {np.argwhere(changed)[:4].tolist()}"
                )
        return overlapped

    with Graph(step, *arrays[0]) as graph:
        for number in range(-WARM_UP_BURSTS, 0):
            burst(graph, number)
        before = memory_in_use()
        overlaps = [burst(graph, number) for number in range(scenario.replays // BURST)]
        after = memory_in_use()
    assert any(overlaps)
    assert all(after[name] <= before[name] for name in before), f"from {before} to {after}"
