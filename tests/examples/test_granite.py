"""The Granite example against transformers, on the real model."""

import gc
import importlib.util
from pathlib import Path

import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

QUESTION = "Why is the sky blue?"
STEPS = 20


@pytest.fixture(scope="module")
def granite():
    path = Path(__file__).parents[2] / "examples" / "granite.py"
    spec = importlib.util.spec_from_file_location("granite", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def folder(granite):
    try:
        return granite.find_model(granite.MODEL)
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):  # the Hub answered, so it can be reached
            raise
        pytest.skip(f"{granite.MODEL} is not cached, and the Hub cannot be reached: {error}")


def run_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = inputs["input_ids"][0].tolist()
    answer = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False)[0, len(prompt) :]
    return prompt, answer.tolist(), tokenizer.decode(answer)


def test_greedy_tokens_equal_those_of_transformers(granite, folder, monkeypatch, capsys):
    prompt, answer, text = run_transformers(folder)
    assert len(answer) == STEPS
    gc.collect()  # One float32 model in memory at a time.

    seen = {}
    generate = granite.Granite.generate

    def recorded(model, tokens, steps):
        seen.update(prompt=tokens, answer=list(generate(model, tokens, steps)))
        return seen["answer"]

    monkeypatch.setattr(granite.Granite, "generate", recorded)
    arguments = [QUESTION, "--steps", str(STEPS), "--model", str(folder)]
    monkeypatch.setattr("sys.argv", ["granite.py", *arguments])
    capsys.readouterr()
    granite.main()
    assert seen == {"prompt": prompt, "answer": answer}
    assert capsys.readouterr().out == text + "\n"
