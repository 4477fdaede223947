"""Sharded checkpoints of tensors of which a rank holds several runs, such as a gated w_in.

Paddle saves one box of a tensor for each rank. So the checkpoint holds the ranks' slices side by
side, and a tag in the key says so. Paddle then cannot take that order for another one.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from .._dtypes import to_numpy, to_tensor
from .._paddle.tensors import empty_on
from ._slices import Cut, spans

# Checkpoints hold this tag, so every later release must read it.
_TAG = re.compile(r"\.axis(\d+)_ranks(\d+)_runs(\d+(?:_\d+)+)(?=\.|$)")


class _Order(NamedTuple):
    """That of a tagged tensor."""

    cut: Cut
    ranks: int

    def indices(self) -> np.ndarray:
        """For each place along the axis, its index in the whole tensor."""
        slices = (spans(self.cut, rank, self.ranks) for rank in range(self.ranks))
        return np.concatenate([np.array(span) for each in slices for span in each])


def tagged(key: str, cut: Cut, axes: int, ranks: int) -> str:
    """The key of a tensor that has `axes` axes. Slices of one run are in order, and need no tag."""
    if len(cut.runs) == 1:
        return key
    return f"{key}.axis{cut.axis % axes}_ranks{ranks}_runs{'_'.join(map(str, cut.runs))}"


def check_sharded_weights() -> None:
    if not hasattr(paddle.distributed, "ShardedWeight"):
        raise NotImplementedError(
            f"sharded checkpoints need Paddle 3.3, but this is {paddle.__version__}"
        )


def load_state_dict(
    state_dict: dict[str, Any],
    path: str | os.PathLike[str],
    *,
    unique_id: int | None = None,
    **options: Any,
) -> None:
    """`paddle.distributed.load_state_dict`, but the size of a tensor group may have changed.

    Either side may also have no tensor group.

    Args:
        state_dict: a model's or an optimiser's `sharded_state_dict`, which is filled in place.
        unique_id, options: Paddle's own.
    """
    check_sharded_weights()
    saved = {_TAG.sub("", key): key for key in _saved_keys(Path(path), unique_id)}
    requests, moves = {}, []
    for key, entry in state_dict.items():
        source = saved.get(_TAG.sub("", key), key)
        if source == key:
            requests[key] = entry
            continue
        requests[source], axis, places = _request(key, entry, source)
        moves.append((entry.local_tensor, requests[source].local_tensor, axis, places))
    paddle.distributed.load_state_dict(requests, os.fspath(path), unique_id=unique_id, **options)
    for target, loaded, axis, places in moves:
        target.detach().copy_(to_tensor(to_numpy(loaded).take(places, axis), target.place), True)


def _saved_keys(folder: Path, unique_id: int | None) -> list[str]:
    """Without an id, Paddle loads the newest checkpoint. It reports a missing one itself."""
    files = {int(each.stem): each for each in folder.glob("*.metadata") if each.stem.isdigit()}
    file = files.get(max(files, default=0) if unique_id is None else unique_id)
    return [] if file is None else list(paddle.load(str(file)).state_dict_metadata)


def _order_of(key: str) -> _Order | None:
    if not (found := _TAG.search(key)):
        return None
    axis, ranks, runs = found.groups()
    return _Order(Cut(int(axis), tuple(map(int, runs.split("_")))), int(ranks))


def _request(key: str, entry: Any, source: str) -> tuple[Any, int, np.ndarray]:
    """A box of `source` on the host, and the axis and the places at which it holds `entry`."""
    if not isinstance(entry, paddle.distributed.ShardedWeight) or entry.is_flattened:
        raise ValueError(
            f"{key} was saved as {source}, for another tensor group, so it must be a ShardedWeight "
            "that is not flattened"
        )
    shape, offset = list(entry.local_shape), list(entry.global_offset)
    axis, places = 0, np.arange(1)
    if shape != [1]:  # An optimiser's powers of beta are single numbers under the same tag.
        axis, places = _saved_places(key, entry, source)
        offset[axis] = int(places.min())
        places -= offset[axis]
        shape[axis] = int(places.max()) + 1
    dtype = str(entry.local_tensor.dtype).rpartition(".")[2]
    box = empty_on(paddle.CPUPlace(), shape, dtype)
    request = source, box, tuple(shape), entry.global_shape, tuple(offset)
    return paddle.distributed.ShardedWeight(*request), axis, places


def _saved_places(key: str, entry: Any, source: str) -> tuple[int, np.ndarray]:
    ours, theirs = _order_of(key), _order_of(source)
    (axis, runs), *others = {each.cut for each in (ours, theirs) if each}
    if others or entry.global_shape[axis : axis + 1] != (sum(runs),):
        raise ValueError(
            f"{key} of shape {list(entry.global_shape)} has another width than the checkpoint's "
            f"{source}"
        )
    places = entry.global_offset[axis] + np.arange(entry.local_shape[axis])
    places = ours.indices()[places] if ours else places
    return axis, np.argsort(theirs.indices())[places] if theirs else places
