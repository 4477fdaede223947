"""Processes joined by Gloo or NCCL on one machine, which run a test's function together."""

import contextlib
import functools
import multiprocessing
import os
import random
import socket
import time
import traceback
from multiprocessing.connection import wait
from unittest import mock

import paddle_moe  # isort: skip  (before paddle: see its __init__)
import paddle

from paddle_moe import _gpu
from support import run_python

PATIENCE = 180  # seconds, after which the ranks are taken to wait for each other
LOOPBACK = {
    "PADDLE_DISTRI_BACKEND": "gloo",
    "GLOO_SOCKET_IFNAME": "lo",
    "POD_IP": "127.0.0.1",
    "PADDLE_MOE_THREADS": "1",
}


def free_address():
    """Below the ports that Linux hands out, one of which a connection might take before us."""
    for port in random.SystemRandom().sample(range(15000, 32000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise OSError("found no free port")


def launch(processes, log_folder, *script, **environment):
    """Runs a script and its arguments under `paddle.distributed.launch`."""
    command = ["-m", "paddle.distributed.launch", "--master", free_address(), "--host", "127.0.0.1"]
    command += ["--nproc_per_node", processes, "--log_dir", log_folder]
    return run_python(*command, *script, **LOOPBACK, **environment)


def own_group(partition):
    """Makes a group of each list of ranks, and returns this process's.

    Paddle's Gloo groups overwrite each other's addresses in a store that they share, so each gets
    a store of its own.
    """
    distributed, addresses = paddle.distributed, []
    distributed.all_gather_object(addresses, free_address())
    (ours,) = (ranks for ranks in partition if distributed.get_rank() in ranks)
    host, port = addresses[ours[0]].split(":")
    store = paddle.base.core.TCPStore(host, int(port), distributed.get_rank() == ours[0], len(ours))
    with mock.patch.object(distributed.collective, "_default_store", store):
        return [distributed.new_group(ranks) for ranks in partition][partition.index(ours)]


def _nccl_variables(rank, size):
    """NCCL refuses two ranks on one card of one host. So with too few cards each rank poses as a
    host of its own, and they talk through sockets."""
    variables = {"PADDLE_DISTRI_BACKEND": "nccl", "FLAGS_selected_gpus": str(rank % _gpu.count())}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if size > _gpu.count():
        variables |= {
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NET_PLUGIN": "none",
        }
    return variables


def _serve(connection, rank, endpoints, library, on_gpus):
    os.environ.update(
        LOOPBACK
        | (_nccl_variables(rank, len(endpoints)) if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        PADDLE_MOE_LIBRARY=library,
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(len(endpoints)),
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_MASTER=endpoints[0],
    )
    paddle.set_device(f"gpu:{rank % _gpu.count()}" if on_gpus else "cpu")
    group = paddle.distributed.init_parallel_env()
    while function := connection.recv():
        try:
            connection.send((function(group), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class Ranks:
    """Calling it runs function(group, ...) on each rank, and returns their results in order."""

    def __init__(self, size, on_gpus=False):
        self.size, self.on_gpus, self._processes, self._connections = size, on_gpus, [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        endpoints = [free_address() for _ in range(self.size)]
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, endpoints, paddle_moe.load_ops(), self.on_gpus
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._connections.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []

    def finish(self):
        """Lets the processes end as a script does, and returns their exit statuses."""
        for connection in self._connections:
            connection.send(None)
        for process in self._processes:
            process.join(PATIENCE)
        statuses = [process.exitcode for process in self._processes]
        self.stop()
        return statuses

    def __call__(self, function, **arguments):
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send(functools.partial(function, **arguments))
            return self._results()
        except BaseException:
            self.stop()  # the others may be waiting for the rank that failed
            raise

    def _results(self):
        results, deadline = {}, time.monotonic() + PATIENCE
        while pending := [each for each in self._connections if each not in results]:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"ranks {[self._connections.index(each) for each in pending]} hang"
            for connection in ready:
                results[connection], failure = connection.recv()
                assert not failure, f"rank {self._connections.index(connection)}: {failure}"
        return [results[connection] for connection in self._connections]
