"""The forward pass of ERNIE-4.5's block, whose own is written around GPU-only dispatch kernels."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ... import ops
from ._refusals import UnsupportedError


def check(block: Layer) -> None:
    if block.world_size > 1:
        _check_parallel(block)
    options = {
        "moe_group_experts": block.group_experts,
        "multimodel_experts": block.multimodal_experts or block.gate.use_multimodel_experts,
        "moe_use_token_type_bias": block.gate.use_token_type_bias,
        "enable_reverse_token_drop": block.enable_reverse_token_drop,
        "output_postprocess": block.output_postprocess,
    }
    for option, value in options.items():
        if value:
            raise UnsupportedError(f"{option} is not supported")


def _check_parallel(block: Layer) -> None:
    if block.is_mp_moe:
        raise UnsupportedError("its moe_group is the tensor-parallel group")
    if block.gate.global_aux_loss:
        raise UnsupportedError("global_aux_loss is not supported under expert parallelism")
    if min(block.gate.cap) < block.num_experts:
        raise UnsupportedError(
            f"moe_capacity {block.gate.cap} can drop tokens, which is not supported under expert "
            f"parallelism. Set each of its values to at least {block.num_experts}"
        )


def forward(
    self: Layer,  # the block: to_static knows a method by this name
    input: Tensor,
    token_type_ids: Tensor | None = None,
    use_dense_expert: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y, the routing weights [T, K], the router's loss [1] and its logits [T, E]."""
    if token_type_ids is not None:
        raise ValueError("a patched ERNIE block takes only text: token_type_ids must be None")
    x = input.reshape([-1, input.shape[-1]])
    logits, capacity, zero = self.gate(x, transform_weight=False)
    weights, expert_ids = _route(self, logits, capacity)
    loss = _add_router_losses(self, zero, logits, expert_ids)
    if self.use_correction_bias:
        _count_usage(self.moe_statics, expert_ids)
    if capacity < x.shape[0]:
        weights, expert_ids = _drop_overflow(self, weights, expert_ids, capacity)
    y = self.experts(x, expert_ids, weights)
    if self.shared_experts is not None:
        y = y + self.shared_experts(x)
    return y.reshape(input.shape), weights.astype(x.dtype), loss, logits


def _route(block: Layer, logits: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    bias = None
    if block.use_correction_bias:
        bias = block.moe_statics.e_score_correction_bias.detach()[0].astype("float32")
    drops = capacity < logits.shape[0]  # then only the choices that are kept share the weight
    renormalize = bool(block.gate.norm_gate_logits) and not drops
    return ops.route(logits, block.k, block.config.scoring_func, renormalize, bias)


def _add_router_losses(block: Layer, loss: Tensor, logits: Tensor, expert_ids: Tensor) -> Tensor:
    """`loss` already needs a gradient, which the decoder gives it even if the router is frozen."""
    config = block.config
    balance, z = config.router_aux_loss_coef or 0.0, config.router_z_loss_coef or 0.0
    if balance and block.use_correction_bias:  # it counts the choices as they are without the bias
        expert_ids = ops.route(logits.detach(), block.k, config.scoring_func)[1]
    if balance and block.world_size > 1:
        loss, balance = loss + balance * _group_balance_loss(block, logits, expert_ids), 0.0
    if balance or z:
        scoring = config.scoring_func
        loss = loss + ops.router_loss(logits, expert_ids, balance=balance, z=z, scoring=scoring)
    if config.moe_orthogonal_loss_lambda:
        orthogonal = block.gate._cal_orthogonal_loss(0, False)
        loss = loss + config.moe_orthogonal_loss_lambda * orthogonal
    return loss


def _group_balance_loss(block: Layer, logits: Tensor, expert_ids: Tensor) -> Tensor:
    """Weighs this rank's mean probabilities by the whole group's choices."""
    counts = ops.count_load_(paddle.zeros([block.num_experts], "int64"), expert_ids)
    paddle.distributed.all_reduce(counts, group=block.group)
    pairs = counts.astype("float32")
    scores = block.gate.act(logits.astype("float32"))
    probabilities = (scores / scores.sum(-1, keepdim=True)).mean(0)
    loss = block.num_experts * block.k * (probabilities * pairs / pairs.sum()).sum()
    # PaddleFormers divides the gradient by the number of ranks, but not the value.
    share = loss / block.world_size
    return share + (loss - share).detach()


def _count_usage(statics: Layer, expert_ids: Tensor) -> None:
    if statics.expert_usage.dtype != paddle.int64:  # `model.to(dtype=)` casts even counts
        statics.expert_usage = statics.expert_usage.astype("int64")
    # Not into its row directly: to_static refuses to write to a view.
    counts = ops.count_load_(paddle.zeros(statics.expert_usage.shape[1:], "int64"), expert_ids)
    paddle.assign(statics.expert_usage + counts, statics.expert_usage)


def _drop_overflow(
    block: Layer, weights: Tensor, expert_ids: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    """An expert takes all first choices before any second one, unlike with `capacity_factor`."""
    tokens, top_k = expert_ids.shape
    queue = expert_ids.t().reshape([-1, 1]).astype("int64")
    arrivals = (queue == paddle.arange(block.num_experts)).astype("int32").cumsum(0)
    places = paddle.take_along_axis(arrivals, queue, 1, broadcast=False)
    kept = places.reshape([top_k, tokens]).t() <= capacity
    weights = paddle.where(kept, weights, paddle.zeros_like(weights))
    if block.gate.norm_gate_logits:
        weights = weights / weights.sum(-1, keepdim=True).clip(min=1e-12)
    return weights, paddle.where(kept, expert_ids, paddle.full_like(expert_ids, -1))
