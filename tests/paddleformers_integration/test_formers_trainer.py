"""PaddleFormers' Trainer, with its checkpoints."""

import paddle
import pytest
from paddle.distributed import fleet
from paddleformers.trainer import Trainer, TrainingArguments
from support import assert_same_state
from tiny_models import (
    batch,
    largest_difference,
    last_block,
    lora_model,
    patched_model,
    snapshot,
    tiny_model,
)

from paddle_moe.integrations.paddleformers import patch

STEPS = 4


@pytest.fixture(scope="module", autouse=True)
def fleet_of_one():
    """Resuming from a flex checkpoint needs Fleet's groups, even in one process."""
    fleet.init(is_collective=True)


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {key: each.numpy() for key, each in batch(index, (12,)).items()}


def train(make_model, folder, format="flex_checkpoint", resume=None, **options):
    """The name guard gives each run the parameter names that a new process would."""
    arguments = TrainingArguments(
        output_dir=str(folder),
        device="cpu",
        max_steps=STEPS,
        save_steps=STEPS // 2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        save_checkpoint_format=format,
        load_checkpoint_format=format,
        save_to_hf=False,
        convert_from_hf=False,
        report_to=["none"],
        disable_tqdm=True,
        **{"amp_master_grad": False, **options},
    )
    with paddle.utils.unique_name.guard():
        trainer = Trainer(model=make_model(), args=arguments, train_dataset=Tokens())
        trainer.train(resume_from_checkpoint=resume and str(resume / f"checkpoint-{STEPS // 2}"))
    return trainer


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_it_trains_as_the_stock_model_does(kind, tmp_path):
    stock = train(lambda: tiny_model(kind), tmp_path / "stock")
    patched = train(lambda: patched_model(kind), tmp_path / "patched")
    assert largest_difference(snapshot(patched.model), snapshot(tiny_model(kind))) > 1e-2
    assert largest_difference(snapshot(patched.model), snapshot(stock.model)) < 1e-4


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint", None])
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss", "ernie4_5_moe"])
def test_a_resumed_run_ends_with_the_same_bits(kind, format, tmp_path):
    whole = train(lambda: patched_model(kind), tmp_path / "whole", format)
    resumed = train(lambda: patched_model(kind, 1), tmp_path / "rest", format, tmp_path / "whole")
    assert_same_state(snapshot(resumed.model), snapshot(whole.model))


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint", None])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_stock_runs_optimiser_state_is_refused(kind, format, tmp_path):
    train(lambda: tiny_model(kind), tmp_path / "stock", format)
    with pytest.raises((ValueError, AssertionError), match="optimiser state|Optimizer set error"):
        train(lambda: patched_model(kind, 1), tmp_path / "rest", format, tmp_path / "stock")


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("from_patched", [False, True])
def test_the_weights_of_a_flex_checkpoint_go_both_ways(kind, from_patched, tmp_path):
    source, target = (patched_model, tiny_model) if from_patched else (tiny_model, patched_model)
    trained, model = train(lambda: source(kind), tmp_path).model, target(kind, 1)
    folder = tmp_path / f"checkpoint-{STEPS}" / "model_state"
    paddle.distributed.load_state_dict(model.sharded_state_dict(), str(folder))
    assert_same_state(snapshot(model), snapshot(trained))


def test_a_run_with_stacked_experts_can_be_resumed_patched(tmp_path):
    """The stock model cannot save a flex checkpoint of its optimiser in this form."""
    kind, format = "qwen3_moe+stacked", "unified_checkpoint"
    stock = train(lambda: tiny_model(kind), tmp_path / "stock", format)
    resumed = train(lambda: patched_model(kind, 1), tmp_path / "rest", format, tmp_path / "stock")
    assert largest_difference(snapshot(resumed.model), snapshot(stock.model)) < 1e-4


def test_a_run_starts_from_hugging_face_weights(tmp_path):
    kind, folder = "gpt_oss", tmp_path / f"checkpoint-{STEPS // 2}"
    tiny_model(kind).save_pretrained(str(folder))
    options = dict(load_from_hf=True, ignore_load_lr_and_optim=True)
    loaded = train(lambda: patched_model(kind, 1), tmp_path / "a", resume=tmp_path, **options)
    direct = train(lambda: patched_model(kind), tmp_path / "b")
    assert_same_state(snapshot(loaded.model), snapshot(direct.model))


@pytest.mark.parametrize(
    "kind, order", [("qwen3_moe", "patch_first"), ("qwen2_moe+stacked", "lora_first")]
)
def test_lora_trains_as_the_stock_one_does(kind, order, tmp_path):
    format = "unified_checkpoint"
    stock = train(lambda: lora_model(kind, "stock"), tmp_path / "stock", format)
    patched = train(lambda: lora_model(kind, order), tmp_path / "patched", format)
    assert largest_difference(snapshot(patched.model), snapshot(lora_model(kind, order))) > 1e-2
    assert largest_difference(snapshot(patched.model), snapshot(stock.model)) < 1e-4


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint", None])
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe+stacked"])
def test_a_resumed_lora_run_ends_with_the_same_bits(kind, format, tmp_path):
    folder = tmp_path / "whole"
    whole = train(lambda: lora_model(kind, "patch_first"), folder, format)
    resumed = train(
        lambda: lora_model(kind, "patch_first", seed=1), tmp_path / "rest", format, folder
    )
    assert_same_state(snapshot(resumed.model), snapshot(whole.model))


@pytest.mark.parametrize("stack", ["w_in", "lora_in_b"])
def test_amp_master_grad_is_filled_by_the_gemms(stack, tmp_path, monkeypatch):
    """A hook of the stack is handed no gradient then, since none is made.

    The trainer insists on `bf16`, but on a CPU that casts nothing.
    """
    # The trainer calls this when it accumulates gradients, and on a CPU it raises.
    monkeypatch.setattr(paddle.device, "synchronize", lambda: None)

    def run(fuse):
        gradients = []

        def make_model():
            kind = "qwen3_moe"
            model = tiny_model(kind) if stack == "w_in" else lora_model(kind, "stock")
            patch(model, fuse_main_grad=fuse)
            getattr(last_block(model).experts, stack).register_hook(
                lambda each: gradients.append(each is not None and each._is_initialized())
            )
            return model

        options = dict(bf16=True, amp_master_grad=True, gradient_accumulation_steps=2)
        return snapshot(train(make_model, tmp_path / str(fuse), **options).model), sum(gradients)

    (fused, fused_gradients), (plain, plain_gradients) = run(True), run(False)
    assert (fused_gradients, plain_gradients) == (0, 2 * STEPS)
    assert largest_difference(fused, plain) < 1e-4
