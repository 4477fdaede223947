"""Checks the ops around the all-to-all in one process, which receives its own message."""

import numpy as np
import paddle

from paddle_moe import ops
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.ops._exchange import pack_tokens, plan_exchange, sum_results, unpack_tokens
from support import assert_rows_close, assert_same_bits, normal

FIRST_EXPERT, FLAGS = 2, 5


def expected_rows(expert_ids, experts, ranks, most):
    """Each row's token, or −1; and the tokens and the pairs for each rank."""
    valid = (expert_ids >= 0) & (expert_ids < experts)
    owners = np.where(valid, np.where(valid, expert_ids, 0) * ranks // experts, -1)
    goes = np.stack([(owners == rank).any(axis=1) for rank in range(ranks)])
    if most:
        tokens = np.full((ranks, most), -1)
        tokens[:, : len(owners)] = np.where(goes, np.arange(len(owners)), -1)
    else:
        tokens = np.concatenate([[-1, *np.flatnonzero(each)] for each in goes])
    return tokens.ravel(), goes.sum(axis=1), np.bincount(owners[valid], minlength=ranks)


def summed(rows, row_tokens, tokens):
    total = np.zeros((tokens + 1, rows.shape[1]))  # The last takes the rows of no token.
    np.add.at(total, row_tokens, rows.astype(np.float64))
    return total[:-1]


def check_exchange(
    random,
    dtype,
    tokens,
    hidden,
    experts,
    top_k,
    ranks,
    most=None,
    fp8=False,
    weights_dtype="float32",
):
    expert_ids = random.integers(-1, experts + 1, (tokens, top_k))
    row_tokens, sent, pairs = expected_rows(expert_ids, experts, ranks, most)
    rows, real = len(row_tokens), row_tokens >= 0
    arrays = normal(random, dtype, tokens, hidden), normal(random, weights_dtype, tokens, top_k)
    x, weights, ids = map(to_tensor, (*arrays, expert_ids))
    x.stop_gradient = weights.stop_gradient = fp8
    like_x = {"hidden_size": hidden, "dtype": dtype}

    plan = plan_exchange(
        ids, num_experts=experts, ranks=ranks, max_tokens_per_rank=most, flags=FLAGS, **like_x
    )
    if not most:
        summary = to_numpy(plan.summary).tolist()
        del summary[4]  # the dtype's code
        assert summary == [tokens, top_k, experts, hidden, FLAGS, *sent, *pairs]
    given = ops.quantize_rows(x) if fp8 else x
    message = pack_tokens(given, ids, weights, plan, experts, rows)
    x_rows, local_ids, row_weights = unpack_tokens(
        message, fp8, top_k=top_k, first_expert=FIRST_EXPERT, **like_x
    )
    for came, went in zip(x_rows, given, strict=True) if fp8 else [(x_rows, x)]:
        assert_same_bits(to_numpy(came)[real], to_numpy(went)[row_tokens[real]])
    assert_same_bits(to_numpy(row_weights)[real], arrays[1].astype(np.float32)[row_tokens[real]])
    padded = np.vstack([np.where(expert_ids < experts, expert_ids, -1), np.full(top_k, -1)])
    assert np.array_equal(to_numpy(local_ids), padded[row_tokens] - FIRST_EXPERT)
    if fp8:
        return

    d_rows = normal(random, dtype, rows, hidden), normal(random, "float32", rows, top_k)
    paddle.autograd.backward([x_rows, row_weights], [*map(to_tensor, d_rows)])
    for leaf, gradient in zip((x, weights), d_rows, strict=True) if tokens else ():
        assert_rows_close(to_numpy(leaf.grad), summed(gradient, row_tokens, tokens))

    results, add_to = to_tensor(d_rows[0]), to_tensor(arrays[0])
    results.stop_gradient = add_to.stop_gradient = False
    y, dy = sum_results(results, plan, add_to), normal(random, dtype, tokens, hidden)
    assert_rows_close(to_numpy(y), summed(d_rows[0], row_tokens, tokens) + arrays[0].astype(float))
    y.backward(to_tensor(dy))
    assert_same_bits(
        to_numpy(results.grad), np.vstack([dy, np.zeros((1, hidden), dy.dtype)])[row_tokens]
    )
    if tokens:
        assert_same_bits(to_numpy(add_to.grad), dy)
