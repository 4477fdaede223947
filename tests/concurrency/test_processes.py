"""The CPU back end beside other threads, across a fork, and when the program ends."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from support import run_python

from paddle_moe import MoELayer, ops
from paddle_moe._dtypes import to_tensor
from paddle_moe._paddle import custom_op

LAYER = """
import os, signal, sys, threading
import paddle_moe, paddle
signal.alarm(180)  # This ends a process that hangs.
paddle.set_device("cpu")
layer, x = paddle_moe.MoELayer(256, 256, 8, 2), paddle.randn([2048, 256])
call = paddle.no_grad()(layer.__call__)
"""


def output_of(script, **environment):
    result = run_python("-c", script, **environment)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout.split()


FORK = """
with paddle_moe.build._library._lock:  # as when another thread is building the library
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(not paddle_moe.load_ops())
assert os.wait()[1] == 0

expected = call(x).numpy()

def matches_in_a_child(generations):
    if os.fork() == 0:
        signal.alarm(60)
        same = (call(x).numpy() == expected).all()
        os._exit(not (same and (generations == 1 or matches_in_a_child(generations - 1))))
    return os.wait()[1] == 0

class Outputs(paddle.io.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return call(x).numpy()

assert matches_in_a_child(2)
del os.environ["PADDLE_MOE_THREADS"]
print(*((y.numpy() == expected).all() for y in paddle.io.DataLoader(Outputs(), num_workers=2)))
print((call(x).numpy() == expected).all())
"""


def test_forked_children_and_data_loader_workers_get_the_parents_result():
    assert output_of(LAYER + FORK, PADDLE_MOE_THREADS=2) == ["True"] * 3


DAEMONS = """
def serve(tokens, started):
    while True:
        function(tokens)
        started.set()

# One thread is far from the end of its op at exit, and the other soon wants the GIL back.
for tokens in (x, x[:1]):
    started = threading.Event()
    threading.Thread(target=serve, args=(tokens, started), daemon=True).start()
    started.wait()
print("served")
"""


@pytest.mark.parametrize("function", ["call", "layer"], ids=["direct", "dispatched"])
def test_the_program_ends_cleanly_while_daemon_threads_are_inside_ops(function):
    script = f"{LAYER}function = {function}{DAEMONS}"
    assert output_of(script, PADDLE_MOE_THREADS=2) == ["served"]


def test_a_late_thread_ends_before_any_of_paddles_own_ops(monkeypatch):
    """The test above meets so short an op only now and then."""
    layer, x = MoELayer(8, 8, 4, 2), to_tensor(np.ones((3, 8), np.float32))
    monkeypatch.setattr(custom_op, "_exiting_thread", -1)
    monkeypatch.setattr(paddle, "empty", lambda *_: pytest.fail("called during the exit"))
    with pytest.raises(SystemExit):
        layer(x)


# Prints how many threads a call uses: first by default, and then when it is given three.
THREADS = """
def threads():
    return len(os.listdir("/proc/self/task"))

os.environ["PADDLE_MOE_THREADS"] = "1"
call(x)
others = threads() - 1
for setting in ("", "3"):
    os.environ["PADDLE_MOE_THREADS"] = setting
    call(x)
    print(threads() - others)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("setting", "expected"), [(None, "2"), ("1", "1")])
def test_omp_num_threads_limits_the_default_number_of_threads(setting, expected):
    """Paddle itself sets the variable to 1 if it is unset, and that must not count."""
    two_cores = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])"
    assert output_of(two_cores + LAYER + THREADS, OMP_NUM_THREADS=setting) == [expected, "3"]


def in_four_threads(function, times):
    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(function) for _ in range(times)]:
            done.result()


def test_threads_that_count_into_one_load_lose_nothing():
    load, ids = to_tensor(np.zeros(4, np.int64)), to_tensor(np.arange(1 << 20).reshape(-1, 4) % 4)
    in_four_threads(lambda: ops.count_load_(load, ids), 100)
    assert load.tolist() == [100 << 18] * 4


def test_threads_that_step_one_selection_bias_lose_nothing():
    bias, uneven = to_tensor(np.zeros(1024, np.float32)), np.arange(1024) % 2 * 2
    in_four_threads(lambda: ops.balance_bias_(bias, to_tensor(uneven), 1.0), 2000)
    assert bias.tolist() == [2000, -2000] * 512
