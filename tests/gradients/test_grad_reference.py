"""The reference's gradients, against finite differences of the reference."""

import numpy as np
import pytest
from support import ACTIVATIONS, GATED
from support.finetuning import SCALE, with_adapters

from paddle_moe import reference, reference_gradients

STEP = 1e-6


def assert_differences_agree(random, forward, backward, arrays):
    """Compares every entry of each gradient. `backward` takes dy."""

    def result(**changed):
        y = forward(**{**arrays, **changed})
        return y[0] if isinstance(y, tuple) else y

    dy = random.standard_normal(result().shape)
    gradients = backward(dy)
    assert gradients.keys() == arrays.keys()
    for name, array in arrays.items():
        nudges = STEP * np.eye(array.size).reshape(-1, *array.shape)
        changes = [result(**{name: array + n}) - result(**{name: array - n}) for n in nudges]
        slopes = np.reshape([np.vdot(dy, each) / (2 * STEP) for each in changes], array.shape)
        assert slopes.any(), name
        assert gradients[name].shape == array.shape
        np.testing.assert_allclose(gradients[name], slopes, 1e-6, 1e-6, err_msg=name)


def check(random, name, arrays, **fixed):
    assert_differences_agree(
        random,
        lambda **given: getattr(reference, name)(**given, **fixed),
        lambda dy: getattr(reference_gradients, name)(dy, **arrays, **fixed),
        arrays,
    )


def draw(random, **shapes):
    return {name: random.standard_normal(shape) for name, shape in shapes.items()}


def draw_experts(random, activation="swiglu", experts=4):
    columns = 4 if activation in GATED else 2
    stacks = {"w_in": (3, columns), "w_out": (2, 3), "b_in": (columns,), "b_out": (1, 3)}
    return draw(random, **{name: (experts, *shape) for name, shape in stacks.items()})


IDS = np.array([[0, 3], [3, -1], [1, 1], [4, 0], [3, 0]])  # expert 2 is empty
MASK = np.array([True, True, False, True, True])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_experts(random, activation):
    arrays = draw(random, x=(5, 3), weights=(5, 2)) | draw_experts(random, activation)
    if activation == "clamped_swiglu":
        arrays["b_in"][0] = [12, 0, 12, -12]
    check(random, "fused_experts", arrays, expert_ids=IDS, activation=activation)


def draw_adapters(random, sides=("in", "out")):
    """For `draw_experts`. The two ranks differ."""
    shapes = {"in": [(4, 3, 2), (4, 2, 4)], "out": [(4, 2, 1), (4, 1, 3)]}
    return {
        f"lora_{side}_{half}": 0.5 * random.standard_normal(shape)
        for side in sides
        for half, shape in zip("ab", shapes[side], strict=True)
    }


@pytest.mark.parametrize("sides", [("in", "out"), ("in",), ("out",)], ids="+".join)
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_adapters(random, sides, weight_on_input):
    arrays = draw(random, x=(5, 3), weights=(5, 2)) | draw_experts(random)
    arrays |= draw_adapters(random, sides)
    fixed = {"expert_ids": IDS, "weight_on_input": weight_on_input}
    assert_differences_agree(
        random,
        lambda **given: with_adapters(reference.fused_experts)(**given, **fixed),
        lambda dy: with_adapters(reference_gradients.fused_experts)(dy, **arrays, **fixed),
        arrays,
    )


def test_adapters_act_as_if_merged(random):
    arrays = draw(random, x=(5, 3), weights=(5, 2)) | draw_experts(random) | {"expert_ids": IDS}
    in_a, in_b, out_a, out_b = adapters = draw_adapters(random).values()
    y = reference.fused_experts(**arrays, lora=(*adapters, 0.3))
    arrays["w_in"] += 0.3 * in_a @ in_b
    arrays["w_out"] += 0.3 * out_a @ out_b
    np.testing.assert_allclose(y, reference.fused_experts(**arrays), 1e-12)
    with pytest.raises(ValueError, match="both out_a and out_b, or neither"):
        reference.fused_experts(**arrays, lora=(in_a, in_b, out_a, None, 0.3))


def test_capacity_keeps_each_experts_first_pairs():
    kept = reference.within_capacity(IDS, 4, 0.8)
    assert kept.tolist() == [[0, 3], [3, -1], [1, 1], [4, 0], [-1, -1]]
    assert (reference.within_capacity(IDS, 4, 0.81) == IDS).all()


@pytest.mark.parametrize("extras", [{}, {"gate": (1, 3), "add_to": (5, 3)}], ids=["plain", "gated"])
def test_shared_expert(random, extras):
    check(random, "shared_expert", draw(random, x=(5, 3), w_in=(3, 4), w_out=(2, 3), **extras))


@pytest.mark.parametrize("activation", [None, "geglu"])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("name", "x"), [("grouped_gemm", (7, 3)), ("masked_grouped_gemm", (3, 4, 3))]
)
def test_grouped_gemms(random, name, x, trans_b, activation):
    arrays = draw(random, x=x, w=(3, 4, 3) if trans_b else (3, 3, 4), bias=(3, 4))
    check(random, name, arrays, counts=np.array([2, 0, 3]), trans_b=trans_b, activation=activation)


def test_router_gemm(random):
    arrays = draw(random, hidden_states=(2, 5, 3), router_weights=(4, 3), bias=4)
    check(random, "router_gemm", arrays)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route(random, scoring, renormalize):
    selection = {"num_groups": 4, "top_groups": 2, "mask": MASK, **draw(random, selection_bias=8)}
    options = {"top_k": 3, "scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    check(random, "route", draw(random, logits=(5, 8)), **options, **selection)


def test_top_k_gating(random):
    arrays = draw(random, logits=(5, 4))
    assert_differences_agree(
        random,
        lambda logits: reference.top_k_gating(logits, 2, MASK)[1],
        lambda dy: reference_gradients.top_k_gating(dy, arrays["logits"], 2, MASK),
        arrays,
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_scatter_family(random, normalize):
    counts, _, ids, offsets = reference.top_k_gating(random.standard_normal((5, 4)), 2, MASK)
    arrays = draw(random, activations=(5, 3))
    check(random, "moe_scatter", arrays, expert_counts=counts, assignments=ids, offsets=offsets)
    slots = reference.moe_scatter(arrays["activations"], counts, ids, offsets)[2]
    slots[4, 0] = -1
    scores = np.array([[0.5, 0.2], [-0.7, 0.3], [1, 1], [-0.2, 0.9], [0.4, 0.6]])
    arrays = {**draw(random, moe_output=(10, 3)), "scores": scores}
    check(random, "moe_gather", arrays, mapped_slots=slots, normalize_scores=normalize)


def test_masked_family(random):
    arrays, layout = draw(random, x=(5, 3)), {"num_experts": 4, "max_tokens_per_expert": 2}
    check(random, "moe_deepgemm_permute", arrays, topk_idx=IDS, **layout)
    positions = reference.moe_deepgemm_permute(arrays["x"], IDS, **layout)[2]
    fixed = {"topk_idx": IDS, "permute_indices_per_token": positions}
    arrays = draw(random, ffn_out=(4, 2, 3), topk_weights=(5, 2))
    check(random, "moe_deepgemm_depermute", arrays, **fixed)


@pytest.mark.parametrize("capacity", [2, 6])
def test_expert_choice_route(random, capacity):
    mask = np.stack([MASK, MASK[::-1]])
    check(random, "expert_choice_route", draw(random, gate=(2, 5, 4)), capacity=capacity, mask=mask)


@pytest.mark.parametrize(
    "options", [{"capacity": 2, "residual": True}, {"capacity_factor": 1.5, "mask": MASK[None]}]
)
def test_expert_choice(random, options):
    arrays = draw(random, x=(1, 5, 3), gate=(1, 5, 4)) | draw_experts(random)
    check(random, "expert_choice", arrays, **options)


def prefixed(prefix, arrays):
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def part(prefix, state):
    return {key.partition(".")[2]: array for key, array in state.items() if key.startswith(prefix)}


@pytest.mark.parametrize(
    ("capacity_factor", "adapted"), [(None, ()), (0.8, ()), (None, ("in", "out"))], ids=str
)
def test_moe_layer(random, capacity_factor, adapted):
    routing = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "mask": MASK}
    x, bias = random.standard_normal((5, 3)), random.standard_normal(4)
    state = {
        **prefixed("router", draw(random, weight=(4, 3), bias=4)),
        **prefixed("experts", draw_experts(random) | draw_adapters(random, adapted)),
        **prefixed("shared_expert", draw(random, w_in=(3, 4), w_out=(2, 3), gate=(1, 3))),
    }

    def forward(x, **state):
        logits = reference.router_gemm(x, state["router.weight"], bias=state["router.bias"])
        weights, ids = reference.route(logits, 2, selection_bias=bias, **routing)
        experts = part("experts", state) | {"capacity_factor": capacity_factor}
        y = with_adapters(reference.fused_experts)(x, ids, weights, **experts)
        return reference.shared_expert(x, **part("shared_expert", state), add_to=y)

    def backward(dy):
        whole = {**state, "router.selection_bias": bias}
        return reference_gradients.moe_layer(
            dy, x, whole, 2, capacity_factor=capacity_factor, lora_scale=SCALE, **routing
        )

    assert_differences_agree(random, forward, backward, {"x": x, **state})


def test_expert_choice_layer(random):
    x = random.standard_normal((2, 5, 3))
    state = prefixed("router", draw(random, weight=(4, 3)))
    state |= prefixed("experts", draw_experts(random))

    def forward(x, **state):
        gate = reference.router_gemm(x, state["router.weight"])
        return reference.expert_choice(x, gate, **part("experts", state), capacity_factor=1.5)

    assert_differences_agree(
        random,
        forward,
        lambda dy: reference_gradients.expert_choice_layer(dy, x, state, 1.5),
        {"x": x, **state},
    )


def test_fused_ec_moe_layer(random):
    inputs = draw(random, x=(1, 16, 3), gate=(1, 16, 2))
    state = draw(
        random,
        bmm_weight0=(2, 3, 2),
        bmm_weight1=(2, 2, 3),
        bmm_bias0=(2, 1, 2),
        bmm_bias1=(2, 1, 3),
    )
    assert_differences_agree(
        random,
        lambda **given: reference.expert_choice(*given.values(), activation="gelu", residual=True),
        lambda dy: reference_gradients.fused_ec_moe_layer(dy, *inputs.values(), state, "gelu"),
        inputs | state,
    )
