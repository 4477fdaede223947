"""Cases for the router's losses, and their gradients."""

import numpy as np
import paddle

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor
from support import normal

WEIGHTS = {"balance": 0.7, "sequence": 1.9, "z": 0.1}


def skewed_case(random, dtype, shape, top_k):
    """Logits, ids and a mask that leaves the first of several sequences empty."""
    logits = normal(random, dtype, *shape) + normal(random, dtype, shape[-1])
    ids = reference.route(logits.reshape(-1, shape[-1]), top_k)[1].reshape(*shape[:-1], top_k)
    mask = random.random(shape[:-1]) < 0.8
    if len(shape) > 2:
        mask[0] = False
    return logits, ids, mask


def loss_and_gradient(logits, ids, mask=None, d_loss=1.0, function=ops.router_loss, **options):
    tensor = to_tensor(logits)
    tensor.stop_gradient = False
    ids, mask = (None if each is None else to_tensor(each) for each in (ids, mask))
    loss = function(tensor, ids, mask=mask, **options)
    loss.backward(paddle.to_tensor(np.array(d_loss, np.float32)))
    return to_numpy(loss), to_numpy(tensor.grad)


def central_differences(function, logits, step=1e-5):
    logits, gradient = logits.astype(np.float64), np.zeros(logits.shape)
    for index in np.ndindex(logits.shape):
        nudge = np.zeros(logits.shape)
        nudge[index] = step
        gradient[index] = (function(logits + nudge) - function(logits - nudge)) / (2 * step)
    return gradient
