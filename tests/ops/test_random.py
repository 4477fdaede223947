"""Random configurations against the reference. `--configurations=N` repeats number N alone."""

import os
import traceback
from dataclasses import dataclass

import numpy as np
import pytest
from support import ACTIVATIONS
from support.back_ends import gpu_back_ends, select
from support.backward import SMOOTH_ACTIVATIONS, assert_gradients_close
from support.catalogue import NAMES, TRAINABLE, Setting, as_rows, assert_right, draw, like

# They share one `device` fixture, which takes longer than a small configuration.
PER_TEST = 10
OP_SHARES = np.array([4 if name.startswith(("fused_experts", "layer")) else 1 for name in NAMES])
OP_SHARES *= [2 if name in TRAINABLE else 1 for name in NAMES]
EDGE_TOKENS = [0, 1, 2, 16, 17, 64, 65, 127, 128, 129, 192, 193, 256, 257]
# Bounds on the reference's time: for the elements of all rows, and of one stack of matrices.
MOST_ROW_ELEMENTS, MOST_WEIGHTS = 500_000, 250_000


@dataclass
class Configuration:
    name: str
    setting: Setting
    gradients: bool
    nan_rows: bool


def configuration(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def spread(least, most):
        return int(np.exp(random.uniform(np.log(least), np.log(most + 1))))

    name = NAMES[random.choice(len(NAMES), p=OP_SHARES / OP_SHARES.sum())]
    gradients = name in TRAINABLE and random.random() < 0.5
    # In a few features, tokens or experts rounding does not average out, and no tolerance holds.
    narrowest = 64 if name.endswith("fp8") else 32
    step = pick(8, 8, 8, 1)  # Hopper's kernels take multiples of 8
    hidden, inner = (spread(narrowest, pick(300, 300, 600)) // step * step for _ in range(2))
    experts = spread(4 if gradients else 1, max(4, MOST_WEIGHTS // (hidden * inner)))
    one_expert = random.random() < 0.12
    top_k = 1 if one_expert else spread(1, min(experts, pick(8, 8, 40)))
    tokens = pick(pick(*EDGE_TOKENS), spread(1, 128), spread(129, 1500), spread(129, 1500))
    tokens = max(min(tokens, MOST_ROW_ELEMENTS // (top_k * (hidden + inner))), 32 * gradients)
    setting = Setting(
        dtype=pick("bfloat16", "bfloat16", "float16", "float16", "float32"),
        tokens=tokens,
        hidden=hidden,
        inner=inner,
        experts=experts,
        top_k=top_k,
        activation=pick(*(SMOOTH_ACTIVATIONS if gradients else ACTIVATIONS)),
        bias=pick(False, True),
        skew=pick(0, 0.5, 1, 2),
        one_expert=one_expert,
        dropped=pick(0, 0.2) if gradients else pick(0, 0, 0, 0.1, 0.2, 0.5, 0.9, 1),
        variant=pick(False, True),
        sibling=int(random.integers(15)),
    )
    return Configuration(name, setting, gradients, nan_rows=random.random() < 0.25)


def check(drawn, random, back_ends, monkeypatch):
    """One reference serves all back ends."""
    case = draw(drawn.name, random, drawn.setting)
    name, first = next(iter(case.batch().items()))
    sick = drawn.nan_rows & (random.random(drawn.setting.tokens) < 0.1)
    spoilt = first.copy()
    as_rows(spoilt)[sick] = np.nan
    expected, expected_gradients = case.expected(), None
    for back_end in back_ends:
        select(back_end, monkeypatch)
        y = case.forward(**{name: spoilt})
        assert y.shape == expected[0].shape
        assert_right(back_end, as_rows(y)[~sick], [as_rows(each)[~sick] for each in expected])
        if drawn.gradients:
            if expected_gradients is None:
                dy = like(random, y)
                expected_gradients = case.reference_gradients(dy, **case.arguments)
            assert_gradients_close(case.backward(dy), expected_gradients, case.dtype)


def pytest_generate_tests(metafunc):
    if "numbers" in metafunc.fixturenames:
        first, _, last = metafunc.config.getoption("configurations").partition("-")
        numbers = range(int(first), int(last or first) + 1)
        runs = [numbers[i : i + PER_TEST] for i in range(0, len(numbers), PER_TEST)]
        metafunc.parametrize("numbers", runs, ids=lambda run: f"{run[0]}-{run[-1]}")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_configurations(device, numbers, monkeypatch, pytestconfig):
    back_ends, failures = ["cpu"] if device == "cpu" else gpu_back_ends(pytestconfig), []
    for number in numbers:
        random = np.random.default_rng(number)
        drawn = configuration(random)
        try:
            check(drawn, random, back_ends, monkeypatch)
        except Exception:
            back_end = os.environ["PADDLE_MOE_BACKEND"]
            failures.append(f"number {number}, on {back_end}: {drawn}\n{traceback.format_exc()}")
    assert not failures, "\n".join(failures)


def test_the_first_2000_reach_every_kind_of_call():
    drawn = [configuration(np.random.default_rng(number)) for number in range(2000)]
    assert {each.name for each in drawn} == set(NAMES)
    assert {each.name for each in drawn if each.gradients} == set(TRAINABLE)
    for name in (name for name in NAMES if name.startswith(("fused_experts", "layer"))):
        mine = [each for each in drawn if each.name == name]
        settings = [each.setting for each in mine]
        aligned = [s for s in settings if s.hidden % 8 == s.inner % 8 == 0]
        on_hopper = [s for s in aligned if s.dtype != "float32" and s.dropped < 0.5]
        assert len(aligned) < len(settings)
        assert any(each.nan_rows for each in mine)
        assert any(s.one_expert for s in on_hopper)
        assert any(0 < s.tokens <= 128 for s in on_hopper)
        assert any(s.tokens * s.top_k / s.experts > 250 for s in on_hopper)
