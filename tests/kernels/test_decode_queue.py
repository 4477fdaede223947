"""The decode kernel's queue of tasks, compiled for the CPU."""

import itertools
from collections import Counter, defaultdict, namedtuple

import numpy as np
import pytest
from support import compiled

SHIM = """
#include "kernels/decode/queue.h"
using namespace paddle_moe;
extern "C" int list_tasks(const Partition* cuts, const Batch* batches, int count, int tokens,
                          int batch_rows, Task* out) {
  const Queue queue{cuts, batches, count, tokens, batch_rows};
  int number = 0;
  while ((out[number] = queue.task(number)).stack != kStacks) ++number;
  return queue.task(number + 1000).stack == kStacks ? number : -1;
}
"""
Cut = namedtuple("Cut", "tiles steps splits split_steps split_tiles")
Task = namedtuple(
    "Task", "stack product expert first_row rows tile split first_step end_step counter awaited"
)
ABSENT = Cut((0, 0), (0, 0), (0, 0), (0, 0), 0)
WHOLE = Cut((3, 2), (2, 3), (1, 1), (2, 3), 3)
SPLIT = Cut((9, 4), (8, 5), (3, 3), (3, 2), 4)
TOKENS, BATCH_ROWS = 37, 16
COUNTS = {0: 1, 3: 16, 4: 17, 9: 50}


@pytest.fixture(scope="module")
def list_tasks(tmp_path_factory):
    return compiled(SHIM, tmp_path_factory.mktemp("queue")).list_tasks


@pytest.fixture(
    params=itertools.product([ABSENT, WHOLE, SPLIT], [WHOLE, SPLIT], [COUNTS, {}]),
    ids=lambda case: f"{case[0].splits}-{case[1].splits}-{len(case[2])}",
)
def queue(request, list_tasks):
    """The cuts and the experts' counts of the shared and the routed stack, and their tasks."""
    *cuts, counts = request.param
    batches = [(e, i, n) for e, n in counts.items() for i in range(-(-n // BATCH_ROWS))]
    words = np.array([np.hstack(cut) for cut in cuts], np.int32)
    table, out = np.array(batches, np.int16), np.empty((1000, len(Task._fields)), np.int32)
    size = list_tasks(words.ctypes, table.ctypes, len(batches), TOKENS, BATCH_ROWS, out.ctypes)
    assert size >= 0
    return cuts, [{0: TOKENS}, counts], [Task(*row) for row in out[:size].tolist()]


def test_each_row_meets_each_weight_once(queue):
    cuts, counts, tasks = queue
    done = Counter(
        (task.stack, task.product, task.expert, row, task.tile, step)
        for task in tasks
        for row in range(task.first_row, task.first_row + task.rows)
        for step in range(task.first_step, task.end_step)
    )
    assert done == Counter(
        (stack, product, expert, *place)
        for stack, cut in enumerate(cuts)
        for product in range(2)
        for expert, count in counts[stack].items()
        for place in np.ndindex(count, cut.tiles[product], cut.steps[product])
    )


def test_a_task_waits_for_just_its_input_and_only_for_earlier_tasks(queue):
    cuts, _, tasks = queue
    splits, published = defaultdict(list), defaultdict(list)
    for task in tasks:
        cut, batch = cuts[task.stack], (task.stack, task.expert, task.first_row)
        if task.product:
            tiles = range(cut.tiles[0])[task.split * cut.split_tiles :][: cut.split_tiles]
            assert published[task.stack, task.counter] == [(batch, tile) for tile in tiles]
            assert task.awaited == len(tiles)
        elif task.end_step < cut.steps[0]:
            splits[batch, task.tile].append(task.split)
        else:
            assert splits[batch, task.tile] == list(range(task.split))
            published[task.stack, task.counter].append((batch, task.tile))


def test_tasks_that_share_weights_are_adjacent(queue):
    keys = [(task.stack, task.product, task.expert, task.tile, task.split) for task in queue[2]]
    assert len(list(itertools.groupby(keys))) == len(set(keys))
