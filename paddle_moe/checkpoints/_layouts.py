"""What a block's tensors are called, and which way round its matrices lie."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto


class Order(Enum):
    OUT_IN = auto()  # as torch holds a matrix
    IN_OUT = auto()  # as Paddle does
    INTERLEAVED = auto()  # [in, out], where gate and up alternate


def _weights(module: str, *matrices: str) -> tuple[str, ...]:
    return tuple(f"{module}.{matrix}.weight" for matrix in matrices)


_GATE_UP_DOWN = "gate_proj", "up_proj", "down_proj"
_NUMBERED = "w1", "w3", "w2"


@dataclass(frozen=True)
class Layout:
    """All names are relative to `block`, which is relative to the decoder layer.

    Matrices are listed as gate, up and down. If there are two, the first is all of w_in. A name
    has {} for the expert's number, unless its tensor stacks all experts.
    """

    experts: tuple[str, ...] = _weights("experts.{}", *_GATE_UP_DOWN)
    order: Order = Order.OUT_IN
    block: str = "mlp."
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"
    shared: tuple[str, ...] = _weights("shared_experts", *_GATE_UP_DOWN)
    shared_block: str | None = None  # if the shared expert lies outside `block`
    dense_order: Order = Order.OUT_IN  # of the router and the shared expert

    def landmarks(self) -> set[str]:
        """Modules and tensors that tell one layout from another, quantised or not."""
        names = *(each.format(0) for each in self.experts), self.router, self.selection_bias
        return {self.block + name.removesuffix(".weight") for name in names}


def _with(layouts: tuple[Layout, ...], **changes: object) -> tuple[Layout, ...]:
    return tuple(replace(layout, **changes) for layout in layouts)  # type: ignore[arg-type]


# Each family's are listed as published, then as transformers 5 holds them and, on request, saves.
_STACKED = Layout(("experts.gate_up_proj", "experts.down_proj"))
_TRANSPOSED = replace(_STACKED, order=Order.IN_OUT)
_W1_W3_W2 = Layout(_weights("experts.{}", *_NUMBERED), block="block_sparse_moe.")
_ONE_SHARED = _weights("shared_expert", *_GATE_UP_DOWN)

PLAIN = Layout(), _STACKED
QWEN = _with(PLAIN, shared=_ONE_SHARED)
QWEN_EITHER_WAY = _with((*PLAIN, _TRANSPOSED), shared=_ONE_SHARED)
MIXTRAL = _W1_W3_W2, _STACKED
MINIMAX = _with(MIXTRAL, selection_bias="e_score_correction_bias")
HUNYUAN = _with(PLAIN, router="gate.wg", shared=_weights("shared_mlp", *_GATE_UP_DOWN))
GPT_OSS = (replace(_STACKED, order=Order.INTERLEAVED, router="router"),)
LLAMA4 = _with((_TRANSPOSED, Layout()), block="feed_forward.", router="router", shared=_ONE_SHARED)

_GRANITE_MATRICES = "input_linear.weight", "output_linear.weight"
GRANITE = _with(
    (Layout(_GRANITE_MATRICES, router="router.layer"), replace(_STACKED, router="router")),
    block="block_sparse_moe.",
    shared=_GRANITE_MATRICES,
    shared_block="shared_mlp.",
)
NEMOTRON = _with(
    (
        Layout(_weights("experts.{}", "up_proj", "down_proj")),
        Layout(("experts.up_proj", "experts.down_proj")),
    ),
    block="mixer.",
    shared=_weights("shared_experts", "up_proj", "down_proj"),
)
DEEPSEEK_V4 = (
    replace(
        _W1_W3_W2,
        block="ffn.",
        selection_bias="gate.bias",
        shared=_weights("shared_experts", *_NUMBERED),
    ),
    _STACKED,
)
_ERNIE_PADDLE = Layout(
    _weights("experts.{}", "up_gate_proj", "down_proj"),
    Order.IN_OUT,
    shared=_weights("shared_experts", "up_gate_proj", "down_proj"),
    dense_order=Order.IN_OUT,
)
ERNIE = tuple(
    replace(layout, selection_bias=f"{owner}.e_score_correction_bias")
    for owner in ("moe_statics", "gate.moe_statics")
    for layout in (*PLAIN, _ERNIE_PADDLE)
)
