"""The grouped GEMM with many rows: sorted copies, clusters of blocks and overlapping launches."""

import paddle
import pytest
from support import assert_same_bits
from support.back_ends import is_hopper
from support.backward import upload
from support.catalogue import draw, like
from support.launches import GEMM, launches, takes

# The experts get from one short tile to many whole ones, and start at any row.
UNEVEN = {"tokens": 1531, "hidden": 392, "experts": 6, "top_k": 2, "skew": 1.5, "bias": True}
# With H and I of 768 or more, and an even number of tiles along N, blocks work in clusters.
CLUSTERED = {**UNEVEN, "hidden": 776}


@pytest.mark.parametrize("inner", [200, 384, 2056, 4096])
@pytest.mark.parametrize("format", ["", "_fp8"])
def test_uneven_experts(device, random, format, inner):
    if device == "cpu" and inner > 384:
        pytest.skip("only a GPU sorts the rows of wide experts")
    case = draw(f"fused_experts{format}", random, **UNEVEN, inner=inner)
    with takes(device, GEMM):
        y = case.check(device)
    for _ in range(3):
        assert_same_bits(case.forward(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fused_experts", "fused_experts_fp8", "shared_expert_fp8"])
def test_an_expert_with_several_bands_of_tiles(device, random, name):
    sizes = {"tokens": 5203, "hidden": 264, "inner": 136, "experts": 3, "top_k": 2}
    draw(name, random, **sizes, one_expert=True, dropped=0.01).check(device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fused_experts", "fused_experts_fp8", "layer", "shared_expert"])
def test_clusters(device, random, name):
    case = draw(name, random, **CLUSTERED, inner=1016)
    y = case.check(device)
    for _ in range(10):
        assert_same_bits(case.forward(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [129, 144, 257, 275, 288, 403])
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize(("hidden", "inner"), [(264, 200), (776, 1536)], ids=["gathered", "sorted"])
def test_fp8_folds_a_few_rows_into_whole_tiles(device, random, tokens, activation, hidden, inner):
    """Every expert gets every token, so the later ones start at any row."""
    sizes = {"tokens": tokens, "hidden": hidden, "inner": inner, "experts": 3, "top_k": 3}
    case = draw("fused_experts_fp8", random, **sizes, activation=activation, bias=True, dropped=0)
    with takes(device, GEMM):
        case.check(device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fused_experts", "fused_experts_fp8", "layer"])
@pytest.mark.parametrize("hidden", [1088, 1096], ids=["whole-lines", "shared-lines"])
@pytest.mark.parametrize(("tokens", "top_k"), [(1531, 2), (331, 11), (97, 11)])
def test_discarding_outputs_from_l2_loses_none(device, random, name, hidden, tokens, top_k):
    """The grouped GEMM has over 6 MB of outputs, and decode has too many parts to zero them."""
    case = draw(name, random, tokens=tokens, hidden=hidden, inner=72, experts=12, top_k=top_k)
    y = case.check(device)
    for _ in range(10):
        assert_same_bits(case.forward(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [1016, 4096])
def test_gradients_in_clusters(device, random, inner):
    """A training epilogue takes more stages for more rows, so a cluster must have the same rows."""
    case = draw("fused_experts", random, **CLUSTERED | {"tokens": 701}, inner=inner)
    case.check_gradients(like(random, case.check(device)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer", "layer_fp8"])
def test_a_layer_allocates_nothing_between_its_overlapping_gemms(device, random, name):
    """Scratch that another thread has freed may still be in use when a launch starts early."""
    if not is_hopper(device):
        pytest.skip("only the Hopper kernels start early")
    case = draw(name, random, **UNEVEN, inner=200)
    y = case.check(device)
    given = upload(case.arguments)[0]
    memory = paddle.device.cuda.memory_allocated
    with paddle.no_grad(), launches(lambda kernel: (kernel, memory())) as notes:
        case.function(**given)
    end = 1 + max(i for i, (kernel, _) in enumerate(notes) if kernel == GEMM)
    names, allocated = zip(*notes[end - 4 : end], strict=True)
    assert names == (GEMM,) * 4 and len(set(allocated)) == 1
    for _ in range(20):
        assert_same_bits(case.forward(), y)
